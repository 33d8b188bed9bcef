"""The learner's side of evaluation during training: it publishes snapshots, and saves the one that scores best."""

from dataclasses import dataclass

from sf_core.experiment.checkpoint_format import Checkpoint
from sf_core.experiment.limits import leaves_of
from sf_core.processes.messages import Report
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.messages import ForLearner
from sf_core.workers.snapshots import Snapshots

# The evaluator takes the newest snapshot, and the news of that takes a moment, in which a small model makes many more.
FEWEST_KEPT, MOST_KEPT, KEPT_BYTES = 4, 256, 48_000_000


@dataclass(frozen=True)
class EvaluationDue(Report):
    """A learner has published a snapshot for its evaluator."""

    policy: int
    env_steps: int


@dataclass(frozen=True)
class KeepSnapshot(ForLearner):
    """The evaluator has begun to play this snapshot."""

    env_steps: int


@dataclass(frozen=True)
class SaveSnapshotIfBest(ForLearner):
    """Write this snapshot as a checkpoint, if its score is the best so far."""

    env_steps: int
    score: float


class SnapshotPublisher(LearnerListener):
    """Publishes a learner's weights each time that an evaluation is due, and at the last frame.

    Training goes on while a snapshot is played, so its whole checkpoint is kept in memory until its score arrives.
    """

    def __init__(self, learner: LearnerWorker, snapshots: Snapshots, due_at_start: bool) -> None:
        self._learner, self._snapshots, self._due_at_start = learner, snapshots, due_at_start
        self._unscored: dict[int, Checkpoint] = {}
        self._being_played = -1

    def on_restore(self) -> None:
        if self._due_at_start:
            self._publish()

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        learner, env_steps = self._learner, self._learner.algorithm.env_steps
        if self._snapshots.due(env_steps_before, env_steps) or env_steps >= learner.setup.env_step_budget:
            with learner.timed("publishing weights"):
                self._publish()
            learner.event_loop.report(EvaluationDue(learner.setup.policy, env_steps))

    def on_command(self, command: ForLearner) -> None:
        learner = self._learner
        match command:
            case KeepSnapshot(_, env_steps):
                self._being_played = env_steps
                self._unscored = {frames: each for frames, each in self._unscored.items() if frames >= env_steps}
            case SaveSnapshotIfBest(_, env_steps, score) if snapshot := self._unscored.pop(env_steps, None):
                learner.checkpointer.save_snapshot_if_best(learner.algorithm, snapshot, score)

    def _publish(self) -> None:
        algorithm = self._learner.algorithm
        self._unscored[algorithm.env_steps] = packed = self._learner.checkpointer.pack(algorithm)
        fitting = KEPT_BYTES // sum(getattr(each, "nbytes", 0) for each in leaves_of(packed))
        kept = {self._being_played, *list(self._unscored)[-min(max(fitting, FEWEST_KEPT), MOST_KEPT) :]}
        self._unscored = {env_steps: each for env_steps, each in self._unscored.items() if env_steps in kept}
        self._snapshots.weights.publish(algorithm.model, algorithm.env_steps)
