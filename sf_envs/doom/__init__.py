"""ViZDoom's scenarios."""

from typing import TYPE_CHECKING

from sf_core import EnvFamily
from sf_envs.doom.scenarios import SCENARIOS
from sf_envs.doom.settings import DEFAULTS, LONG_HORIZON, SAMPLE_FACTORY, DoomOptions, fast_defaults

if TYPE_CHECKING:
    import gymnasium as gym


def make_doom_env(name: str, options: DoomOptions, render_mode: str | None = None) -> "gym.Env":
    """Make a scenario's env: a DoomEnv for one agent, or a DoomMatch for several."""
    from sf_envs.doom.env import DoomEnv  # Every command loads the family, but only Doom runs pay for the engine.
    from sf_envs.doom.match import DoomMatch

    scenario = SCENARIOS[name]
    agents = options.num_agents if options.num_agents > 0 else scenario.agents
    return DoomMatch(scenario, options, agents, render_mode) if agents > 1 else DoomEnv(scenario, options, render_mode)


FAMILY = EnvFamily(
    names=tuple(SCENARIOS),
    make=make_doom_env,
    options=DoomOptions,
    defaults=DEFAULTS,
    env_defaults={name: LONG_HORIZON for name, scenario in SCENARIOS.items() if scenario.needs_long_horizon},
    presets={"fast": fast_defaults, "sample_factory": SAMPLE_FACTORY},
    encoder_names={"obs": "basic_encoder", "measurements": "measurements_head"},
)
