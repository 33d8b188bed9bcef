"""Elo ratings, which show progress where the rewards of a game add up to zero."""

import itertools
from collections.abc import Sequence

from sf_core.algo.population import rating_change
from sf_core.sampling.matchmaker import PlayerResult
from sf_core.training.progress import Progress
from sf_core.workers.messages import OpponentAdded


class Ratings:
    """A past version keeps the rating that it was frozen with, and so anchors the later ones."""

    def __init__(self, progress: Sequence[Progress], kinds: Sequence[int]) -> None:
        self._progress, self._kinds, self._past = progress, kinds, dict[tuple[int, int | None], float]()

    def note_frozen(self, report: OpponentAdded) -> None:
        self._past[report.policy, report.env_steps] = report.rating

    def record(self, game: list[PlayerResult]) -> None:
        """Each pair counts as a game of its own."""
        changes = [
            (one.policy, rating_change(self._of(one), self._of(other), one.objective - other.objective))
            for one, other in itertools.permutations(game, 2)
            if one.frozen_at is None and self._kinds[one.policy] == self._kinds[other.policy]
        ]
        for policy, change in changes:
            self._progress[policy].rating += change / (len(game) - 1)
            self._progress[policy].has_competed = True

    def _of(self, standing: PlayerResult) -> float:
        return self._past.get((standing.policy, standing.frozen_at), self._progress[standing.policy].rating)
