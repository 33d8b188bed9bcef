"""What a Doom episode reports when it ends."""

from typing import Any

from sf_envs.doom.engine import Engine
from sf_envs.doom.scenarios import Scenario

MATCH_COUNTERS = {"deaths": "DEATHCOUNT", "damage": "DAMAGECOUNT", "damage_taken": "DAMAGE_TAKEN"}


class Results:
    """One agent's results in an episode, counted from now on."""

    def __init__(self, scenario: Scenario, game: Engine) -> None:
        self._scenario = scenario
        self._game = game
        self._score = 0.0
        self._frags = game.read("FRAGCOUNT")
        self._counted_before = {name: game.read(variable) for name, variable in MATCH_COUNTERS.items()}
        self._kills = 0.0

    def note_step(self, unshaped_reward: float) -> None:
        self._score += unshaped_reward
        if self._scenario.is_match:
            # A suicide takes a frag away, so the kills are the frags that were gained.
            frags = self._game.read("FRAGCOUNT")
            self._kills += max(0.0, frags - self._frags)
            self._frags = frags

    def info(self, has_left_alive: bool, names_level: bool) -> dict[str, Any]:
        """Build the last step's info. With `names_level`, the score is also reported under its map and skill."""
        scenario = self._scenario
        objective, statistics = self._of_the_match() if scenario.is_match else (self._score, {})
        if names_level:
            statistics[f"{self._game.level.map}_skill_{self._game.level.skill}"] = objective
        success = {"is_success": has_left_alive} if scenario.has_goal and not scenario.is_match else {}
        return {"true_objective": objective, "episode_extra_stats": statistics, **success}

    def _of_the_match(self) -> tuple[float, dict[str, float]]:
        """The objective of a lone agent is its frags. Among several it is 1 for more frags than every other player."""
        read = self._game.read
        everyone = [read(f"PLAYER{number}_FRAGCOUNT") for number in range(1, int(read("PLAYER_COUNT")) + 1)]
        statistics = {
            "frags": self._frags,
            "kills": self._kills,
            **{name: read(variable) - self._counted_before[name] for name, variable in MATCH_COUNTERS.items()},
            "place": 1.0 + sum(frags > self._frags for frags in everyone),
        }
        has_won = sum(frags >= self._frags for frags in everyone) == 1
        return float(has_won) if self._scenario.agents > 1 else self._frags, statistics
