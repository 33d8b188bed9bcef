"""Self-play: each policy's pool of frozen past versions, which the matchmaker draws opponents from."""

from dataclasses import dataclass

from sf_core.algo.population import thinned
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.processes.messages import Report
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.snapshots import Snapshots


@dataclass(frozen=True)
class OpponentAdded(Report):
    """A version has joined a policy's pool."""

    policy: int
    env_steps: int
    rating: float


class OpponentPool(LearnerListener):
    """Freezes a learner's weights from time to time. It keeps the pool alike in memory, on disk and in the ratings."""

    def __init__(self, learner: LearnerWorker, pool: Snapshots) -> None:
        self._learner, self._pool = learner, pool

    @property
    def _store(self) -> CheckpointStore:
        checkpointer = self._learner.checkpointer
        return checkpointer.store_in(checkpointer.folder.pool)

    def on_restore(self) -> None:
        """Load the pool of a resumed run, or start one with the current weights."""
        checkpointer, weights, spare = self._learner.checkpointer, self._pool.weights, self._learner.setup.model.build()
        files = {file.env_steps: file for file in self._store.files()} if checkpointer.start.checkpoint else {}
        for env_steps in thinned(files, len(weights.versions())):
            checkpoint = open_checkpoint(files[env_steps].path)
            checkpointer.format.restore_model(checkpoint, spare)
            weights.publish(spare, env_steps)
            self._report(env_steps, float(checkpoint.get("rating", checkpointer.rating)))
        if not files:
            self._freeze()

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        if self._pool.due(env_steps_before, self._learner.algorithm.env_steps):
            with self._learner.timed("publishing weights"):
                self._freeze()

    def _freeze(self) -> None:
        algorithm, checkpointer, weights = self._learner.algorithm, self._learner.checkpointer, self._pool.weights
        held = weights.versions()
        kept = thinned([algorithm.env_steps, *(version for version in held if version >= 0)], len(held))
        self._report(algorithm.env_steps, checkpointer.rating)
        unused = next(copy for copy, version in enumerate(held) if version not in kept)
        weights.publish(algorithm.model, algorithm.env_steps, unused)
        self._store.save_and_keep(checkpointer.pack(algorithm), kept)

    def _report(self, env_steps: int, rating: float) -> None:
        self._learner.event_loop.report(OpponentAdded(self._learner.setup.policy, env_steps, rating))
