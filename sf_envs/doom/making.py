"""From a scenario's name or file, and the flags, to its env."""

import math
from dataclasses import replace
from pathlib import Path

from sf_core import UsageError
from sf_envs.doom.env import DoomEnv, DoomGameEnv
from sf_envs.doom.match import DoomMatch
from sf_envs.doom.scenario_files import read_scenario
from sf_envs.doom.scenarios import FRAMES_PER_MINUTE, MATCH_FRAMES, SCENARIOS, Scenario, match_shaping
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.shaping import changed_scheme
from sf_envs.doom.variables import variable_named
from sf_envs.doom.wads import find_wad


def scenario_named(name: str, options: DoomOptions) -> Scenario:
    """Return a built-in scenario, or the one in a .cfg file, which is a match if the flags ask for other players."""
    has_others = options.num_bots > 0 or options.num_agents > 1
    if name not in SCENARIOS:
        scenario = read_scenario(Path(name).expanduser())
        return replace(scenario, bots=0) if has_others else scenario
    if has_others and not SCENARIOS[name].is_match:
        raise UsageError(f"--num_agents and --num_bots are for the matches, and {name} is not one. Leave them out.")
    return SCENARIOS[name]


def make_env(scenario: Scenario, options: DoomOptions, render_mode: str | None = None) -> DoomGameEnv:
    """Make a DoomEnv for one agent, or a DoomMatch for several."""
    if scenario.is_match and options.record_to:
        raise UsageError("--record_to cannot record a match, since ViZDoom would replay another. Use --save_video.")
    scenario = _with_flags(scenario, options)
    return (DoomMatch if scenario.agents > 1 else DoomEnv)(scenario, options, render_mode)


def _with_flags(scenario: Scenario, options: DoomOptions) -> Scenario:
    """Return the scenario as the flags change it, with the paths of its WADs."""
    if scenario.is_match:
        agents = options.num_agents if options.num_agents > 0 else scenario.agents
        scenario = replace(
            scenario,
            agents=agents,
            bots=options.num_bots if options.num_bots >= 0 else scenario.bots,
            timeout=scenario.timeout or MATCH_FRAMES,
            shaping=match_shaping(agents),
        )
    variables = (*scenario.variables, *map(variable_named, options.game_variables or ()))
    return replace(
        scenario,
        wad=scenario.wad and str(find_wad(scenario.wad, options.wad_dir)),
        game=str(find_wad(scenario.game, options.wad_dir)),
        maps=options.doom_map or scenario.maps,
        skills=options.doom_skill or scenario.skills,
        timeout=math.ceil(options.timelimit * FRAMES_PER_MINUTE) if options.timelimit else scenario.timeout,
        shaping=changed_scheme(scenario.shaping, options.reward_shaping or {}),
        senses=tuple(dict.fromkeys((*scenario.senses, *(options.senses or ())))),
        variables=tuple(dict.fromkeys(variables)),
    )
