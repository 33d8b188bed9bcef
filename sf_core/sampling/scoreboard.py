"""Gathering the episodes of each agent into the result of a game."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sf_core.envs.adapters import Finished
from sf_core.envs.episodes import Episode, mean_episode


class Scoreboard:
    def __init__(self) -> None:
        self._episodes: dict[int, list[Episode]] = defaultdict(list)  # by slot

    def note(self, finished: Finished) -> None:
        for index, episode in finished:
            self._episodes[index].append(episode)

    def close(self, indices: Iterable[int], players: Sequence[int]) -> dict[int, Episode]:
        """The mean episode of each player that had one. `players` are those of every slot."""
        played: dict[int, list[Episode]] = defaultdict(list)
        for index in indices:
            played[players[index]] += self._episodes.pop(index, [])
        return {player: mean_episode(episodes) for player, episodes in played.items() if episodes}
