"""ViZDoom's scenarios for one agent."""

from typing import TYPE_CHECKING

from sf_core import EnvFamily
from sf_envs.doom.scenarios import SCENARIOS
from sf_envs.doom.settings import DEFAULTS, FAST, SAMPLE_FACTORY, DoomOptions

if TYPE_CHECKING:
    import gymnasium as gym


def make_doom_env(name: str, options: DoomOptions, render_mode: str | None = None) -> "gym.Env":
    from sf_envs.doom.env import DoomEnv  # every command loads the family; only Doom runs pay for the engine

    return DoomEnv(SCENARIOS[name], options, render_mode)


FAMILY = EnvFamily(
    names=tuple(SCENARIOS),
    make=make_doom_env,
    options=DoomOptions,
    defaults=DEFAULTS,
    presets={"fast": FAST, "sample_factory": SAMPLE_FACTORY},
    encoder_names={"obs": "basic_encoder", "measurements": "measurements_head"},
)
