"""Gathering the episodes of each agent into the result of a game."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sf_core.envs.adapters import FinishedEpisodes
from sf_core.envs.episodes import Episode, mean_episode


class Scoreboard:
    """Holds each agent's finished episodes until its game ends."""

    def __init__(self) -> None:
        self._episodes: dict[int, list[Episode]] = defaultdict(list)  # by batch index

    def note(self, finished: FinishedEpisodes) -> None:
        """Store the episodes that ended in a step."""
        for index, episode in finished:
            self._episodes[index].append(episode)

    def close(self, indices: Iterable[int], players: Sequence[int]) -> dict[int, Episode]:
        """Remove the episodes at these batch indices and return each player's mean. `players` is by batch index."""
        played: dict[int, list[Episode]] = defaultdict(list)
        for index in indices:
            played[players[index]] += self._episodes.pop(index, [])
        return {player: mean_episode(episodes) for player, episodes in played.items() if episodes}
