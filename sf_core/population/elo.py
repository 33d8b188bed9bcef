"""Elo ratings, which show progress where the rewards of a game add up to zero."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sf_core.algo.population import rating_change
from sf_core.population.self_play import OpponentAdded
from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId
from sf_core.sampling.matchmaker import PlayerResult
from sf_core.training.listener import RunnerListener, Send
from sf_core.training.progress import Progress
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.messages import ForLearner, GameResults, Updated


@dataclass(frozen=True)
class SetRating(ForLearner):
    """Store this rating in the policy's next checkpoints."""

    rating: float


class Ratings(RunnerListener):
    """Rates each policy by its games. A past version keeps the rating that it was frozen with, and anchors the rest."""

    def __init__(self, progress: Sequence[Progress], kinds: Sequence[int], send: Send) -> None:
        self._progress, self._kinds, self._send = progress, kinds, send
        self._past: dict[tuple[int, int | None], float] = {}  # by policy and frames

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case OpponentAdded(policy, env_steps, rating):
                self._past[policy, env_steps] = rating
            case GameResults(games):
                for game in games:
                    self._record(game)
        return False

    def on_update(self, report: Updated) -> None:
        if (progress := self._progress[report.policy]).has_competed:
            self._send(SetRating(report.policy, progress.rating))

    def _record(self, game: list[PlayerResult]) -> None:
        """Update the ratings. Each pair of players counts as a game of its own."""
        changes = [
            (one.policy, rating_change(self._of(one), self._of(other), one.objective - other.objective))
            for one, other in itertools.permutations(game, 2)
            if one.frozen_at is None and self._kinds[one.policy] == self._kinds[other.policy]
        ]
        for policy, change in changes:
            self._progress[policy].rating += change / (len(game) - 1)
            self._progress[policy].has_competed = True

    def _of(self, player: PlayerResult) -> float:
        return self._past.get((player.policy, player.frozen_at), self._progress[player.policy].rating)


class RatingRecorder(LearnerListener):
    """Passes a policy's rating to its checkpoints."""

    def __init__(self, learner: LearnerWorker) -> None:
        self._checkpointer = learner.checkpointer

    def on_command(self, command: ForLearner) -> None:
        if isinstance(command, SetRating):
            self._checkpointer.rating = command.rating
