"""ViZDoom's scenarios and the user's own, as an env family and as Gymnasium ids.

Every command loads the family, so the engine is imported only by the functions that need it.
"""

from pathlib import Path
from typing import Any

import gymnasium as gym

from sf_core import EnvFamily, UsageError
from sf_core.config.flags import build_section, check_known_flags, flags_of
from sf_envs.doom.scenarios import SCENARIOS
from sf_envs.doom.settings import DEFAULTS, LONG_HORIZON, SAMPLE_FACTORY, DoomOptions, fast_defaults

SUFFIX = ".cfg"


def make_doom_env(name: str, options: DoomOptions, render_mode: str | None = None) -> gym.Env:
    """Make the env of a built-in scenario, or of a .cfg file."""
    from sf_envs.doom.making import make_env, scenario_named

    return make_env(scenario_named(name, options), options, render_mode)


def make_for_gymnasium(
    scenario: str | Path = "", render_mode: str | None = None, preset: str = "", **flags: Any
) -> gym.Env:
    """Make an env from the keywords of `gymnasium.make`, which are Doom's flags. A preset sets the agent's view."""
    if not scenario:
        raise UsageError("Name a Doom scenario, such as doom_basic, or give the path of a .cfg file.")
    if render_mode == "human":
        return gym.wrappers.HumanRendering(make_for_gymnasium(scenario, "rgb_array", preset, **flags))
    check_known_flags(flags, flags_of(DoomOptions))
    defaults = FAMILY.defaults_under(preset, str(scenario), DoomOptions())
    return make_doom_env(str(scenario), build_section(DoomOptions, defaults | flags), render_mode)


def _files_of(path: Path) -> dict[str, bytes]:
    from sf_envs.doom.scenario_files import scenario_files

    return scenario_files(path)


FAMILY = EnvFamily(
    names=tuple(SCENARIOS),
    make=make_doom_env,
    options=DoomOptions,
    defaults=DEFAULTS,
    env_defaults={
        **{name: LONG_HORIZON for name, scenario in SCENARIOS.items() if scenario.needs_long_horizon},
        SUFFIX: LONG_HORIZON,
    },
    presets={"fast": fast_defaults, "sample_factory": SAMPLE_FACTORY},
    encoder_names={"obs": "basic_encoder", "measurements": "measurements_head"},
    suffix=SUFFIX,
    files=_files_of,
)

# Gymnasium's checker would refuse the lists that a match between agents gives.
gym.register("doom", f"{__name__}:make_for_gymnasium", disable_env_checker=True)
for _name in SCENARIOS:
    gym.register(_name, f"{__name__}:make_for_gymnasium", disable_env_checker=True, kwargs={"scenario": _name})
