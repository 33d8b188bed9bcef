"""Elo ratings, which show progress where the rewards of a game add up to zero."""

import itertools

from sf_core.algo.population import rating_change
from sf_core.runtime.job import Job
from sf_core.runtime.messages import Frozen
from sf_core.sampling.matchmaker import Standing


class Ratings:
    """A past version keeps the rating that it was frozen with, and so anchors the later ones."""

    def __init__(self, job: Job) -> None:
        self.current = [policy.checkpointer.rating for policy in job.policies]
        self._kinds, self._past = job.roster.kinds, dict[tuple[int, int | None], float]()

    def note_frozen(self, report: Frozen) -> None:
        self._past[report.policy, report.env_steps] = report.rating

    def record(self, game: list[Standing]) -> set[int]:
        """Each pair counts as a game of its own. Returns the policies that were rated."""
        changes = [
            (one.policy, rating_change(self._of(one), self._of(other), one.objective - other.objective))
            for one, other in itertools.permutations(game, 2)
            if one.frozen_at is None and self._kinds[one.policy] == self._kinds[other.policy]
        ]
        for policy, change in changes:
            self.current[policy] += change / (len(game) - 1)
        return {policy for policy, _ in changes}

    def _of(self, standing: Standing) -> float:
        return self._past.get((standing.policy, standing.frozen_at), self.current[standing.policy])
