"""The maps and skills that a scenario's episodes are drawn from."""

from typing import Any, NamedTuple

import numpy as np

from sf_core import UsageError
from sf_core.config.flags import flags_of
from sf_envs.doom.maps import Maps
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.settings import DoomOptions

MOST_LISTED = 12


class Level(NamedTuple):
    """A map at a skill, from 1 to 5."""

    map: str
    skill: int


class Levels:
    """Draws each episode's level. A name that is listed twice is drawn twice as often."""

    def __init__(self, scenario: Scenario) -> None:
        self._is_match = scenario.is_match
        # The base game has maps of the same names, which are never what the author of a WAD means.
        own = Maps(scenario.wad or scenario.game)
        self._available = own if own.names else Maps(scenario.game)
        self.set_maps(scenario.maps or self._available.names[:1])
        self.set_skills(scenario.skills)

    @property
    def first(self) -> Level:
        return Level(self._maps[0], self._skills[0])

    @property
    def has_several(self) -> bool:
        return len(set(self._maps)) > 1 or len(set(self._skills)) > 1

    def set_maps(self, maps: Any) -> None:
        """Take one map's name or several, and refuse any that cannot be played."""
        names = [name.lower() for name in _parsed("doom_map", maps)]
        wad = self._available.path.name
        known = self._available.names
        for name in names:
            if name not in known:
                listed = " ".join(known[:MOST_LISTED]) + (" ..." if len(known) > MOST_LISTED else ".")
                raise UsageError(f"{wad} has no map {name!r:.60}. Choose --doom_map from: {listed}")
            if not self._is_match and self._available.lacks_a_start(name):
                raise UsageError(
                    f"{name} in {wad} has no start for a lone player. For a deathmatch, add --num_bots or --num_agents."
                )
        self._maps = names

    def set_skills(self, skills: Any) -> None:
        self._skills = _parsed("doom_skill", skills)

    def draw(self, random: np.random.Generator) -> Level:
        return Level(self._maps[random.integers(len(self._maps))], self._skills[random.integers(len(self._skills))])


def _parsed(flag: str, values: Any) -> list[Any]:
    """Check a callback's values as if the flag had given them."""
    if not (parsed := flags_of(DoomOptions)[flag].parse(list(values) if isinstance(values, range) else values)):
        raise UsageError(f"--{flag} has no value to draw. Give at least one.")
    return list(parsed)
