"""Self-play's pool of frozen opponents, and Elo ratings, which show progress where rewards add up to zero."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sf_core.learning.algorithm import UpdateStats
from sf_core.population.rules import rating_change, thinned
from sf_core.processes.messages import ProcessId, Report
from sf_core.sampling.matchmaker import PlayerResult
from sf_core.storage.checkpoints import CheckpointStore, open_checkpoint
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.workers.learner import LearnerListener, LearnerWorker, Snapshots
from sf_core.workers.messages import ForLearner, GameResults, Updated

RATING_KEY = "rating"  # A checkpoint stores the rating under this key.
RATING_TAG = "self_play/rating"


@dataclass(frozen=True)
class OpponentAdded(Report):
    """A version has joined a policy's pool."""

    policy: int
    env_steps: int
    rating: float


class OpponentPool(LearnerListener):
    """Freezes a learner's weights from time to time. It keeps the pool alike in memory, on disk and in the ratings."""

    def __init__(self, learner: LearnerWorker, pool: Snapshots) -> None:
        self._learner = learner
        self._pool = pool

    @property
    def _store(self) -> CheckpointStore:
        checkpointer = self._learner.checkpointer
        return checkpointer.store_in(checkpointer.folder.pool)

    def on_restore(self) -> None:
        """Load the pool of a resumed run, or start one with the current weights."""
        checkpointer = self._learner.checkpointer
        weights = self._pool.weights
        spare = self._learner.setup.model.build()
        files = {file.env_steps: file for file in self._store.files()} if checkpointer.start.checkpoint else {}
        for env_steps in thinned(files, len(weights.versions())):
            checkpoint = open_checkpoint(files[env_steps].path)
            checkpointer.format.restore_model(checkpoint, spare)
            weights.publish(spare, env_steps)
            self._report(env_steps, float(checkpoint.get(RATING_KEY, checkpointer.feature_state[RATING_KEY])))
        if not files:
            self._freeze()

    def after_update(self, env_steps_before: int, stats: UpdateStats | None) -> None:
        if self._pool.due(env_steps_before, self._learner.algorithm.env_steps):
            with self._learner.timed("publishing weights"):
                self._freeze()

    def _freeze(self) -> None:
        algorithm = self._learner.algorithm
        checkpointer = self._learner.checkpointer
        weights = self._pool.weights
        held = weights.versions()
        kept = thinned([algorithm.env_steps, *(version for version in held if version >= 0)], len(held))
        self._report(algorithm.env_steps, float(checkpointer.feature_state[RATING_KEY]))
        unused = next(copy for copy, version in enumerate(held) if version not in kept)
        weights.publish(algorithm.model, algorithm.env_steps, unused)
        self._store.save_and_keep(checkpointer.pack(algorithm), kept)

    def _report(self, env_steps: int, rating: float) -> None:
        self._learner.event_loop.report(OpponentAdded(self._learner.setup.policy, env_steps, rating))


@dataclass(frozen=True)
class SetRating(ForLearner):
    """Store this rating in the policy's next checkpoints."""

    rating: float


class Ratings(RunnerListener):
    """Rates each policy by its games. A past version keeps the rating that it was frozen with, and anchors the rest."""

    def __init__(self, job: Job, progress: Sequence[Progress], send: Send) -> None:
        self._progress = progress
        self._kinds = job.mapping.kinds
        self._send = send
        self._ratings = [float(policy.start.feature_state[RATING_KEY]) for policy in job.policies]
        self._past: dict[tuple[int, int | None], float] = {}  # The keys are a policy and its frames.
        self._rated: set[int] = set()  # These policies have played a rated game.

    def copy(self, donor: int, recipient: int) -> None:
        """Give a policy the rating of the one whose weights it takes."""
        self._ratings[recipient] = self._ratings[donor]

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case OpponentAdded(policy, env_steps, rating):
                self._past[policy, env_steps] = rating
            case GameResults(games):
                for game in games:
                    self._record(game)
        return False

    def on_update(self, report: Updated) -> None:
        if report.policy in self._rated:
            rating = self._ratings[report.policy]
            self._progress[report.policy].feature_scalars[RATING_TAG] = rating
            self._send(SetRating(report.policy, rating))

    def _record(self, game: list[PlayerResult]) -> None:
        """Update the ratings. Each pair of players counts as a game of its own."""
        changes = [
            (one.policy, rating_change(self._of(one), self._of(other), one.objective - other.objective))
            for one, other in itertools.permutations(game, 2)
            if one.frozen_at is None and self._kinds[one.policy] == self._kinds[other.policy]
        ]
        for policy, change in changes:
            self._ratings[policy] += change / (len(game) - 1)
            self._rated.add(policy)

    def _of(self, player: PlayerResult) -> float:
        return self._past.get((player.policy, player.frozen_at), self._ratings[player.policy])


class RatingRecorder(LearnerListener):
    """Passes a policy's rating to its checkpoints."""

    def __init__(self, learner: LearnerWorker) -> None:
        self._checkpointer = learner.checkpointer

    def on_command(self, command: ForLearner) -> None:
        if isinstance(command, SetRating):
            self._checkpointer.feature_state[RATING_KEY] = command.rating
