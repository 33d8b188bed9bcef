"""Where a policy's training starts from, and saving and restoring its algorithm's state."""

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sf_core.config.sections import Config, SavingConfig
from sf_core.errors import UsageError
from sf_core.files import remove_partial_files
from sf_core.learning.algorithm import Algorithm
from sf_core.models.actor_critic import ActorCritic
from sf_core.storage.checkpoint_format import FIRST_FEATURE_STATE, NO_BEST, Checkpoint, CheckpointFormat
from sf_core.storage.checkpoints import CheckpointStore, find_agent, open_checkpoint
from sf_core.storage.folder import RUN_ID_KEY, START_AFRESH, RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """The weights and counters that a learner begins with. The default is a new model.

    Attributes:
        checkpoint: The checkpoint to resume from.
        warm_start: Or else the one whose weights a new run begins with.
        new_layers: The layers that a warm start cannot take from it.
        env_steps: The frames that have been learned from.
        feature_state: What optional features have stored in the checkpoint, by its keys.
        env_calls: What a callback has set on the envs, as `workers/messages.py` describes.
        keeps_lr: Whether an adaptive learning rate goes on, which it does unless the user asks for another.
    """

    checkpoint: Path | None = None
    warm_start: Path | None = None
    new_layers: Sequence[str] = ()
    env_steps: int = 0
    feature_state: Mapping[str, Any] = field(default_factory=FIRST_FEATURE_STATE.copy)
    env_calls: Mapping[str, Any] = field(default_factory=dict)
    keeps_lr: bool = True

    @classmethod
    def resuming(cls, path: Path, checkpoint: Checkpoint, keeps_lr: bool = True) -> "StartingPoint":
        """Return the point at which a checkpoint was written."""
        return cls(
            checkpoint=path,
            env_steps=checkpoint["env_steps"],
            feature_state={key: checkpoint.get(key, first) for key, first in FIRST_FEATURE_STATE.items()},
            env_calls=checkpoint.get("env_calls", {}),
            keeps_lr=keeps_lr,
        )


class Checkpointer:
    """Reads and writes one policy's checkpoints, in its learner's process.

    It writes nothing for a learner that has learned nothing since it started, and nothing at all without `writes`.
    """

    def __init__(
        self,
        folder: RunFolder,
        format: CheckpointFormat,
        saving: SavingConfig,
        start: StartingPoint,
        writes: bool,
        run_id: str,
    ) -> None:
        self._first_folder = folder
        self.format = format
        self.start = start
        self.feature_state = dict(start.feature_state)  # Listeners change it, and every checkpoint stores it.
        self._env_calls = dict(start.env_calls)
        self._saving = saving
        self._writes = writes
        self._run_id = run_id
        self._stores: dict[Path, CheckpointStore] = {}
        self._best = NO_BEST
        self._first_step = 0
        self._saved_step = 0
        self._saved_env_steps = 0

    @property
    def folder(self) -> RunFolder:
        """The policy's folder, which changes if another run takes its name."""
        return self._first_folder.home_of(self._run_id)

    def store_in(self, directory: Path) -> CheckpointStore:
        """Return the same store for a folder each time, since it remembers the files that it has read."""
        return self._stores.setdefault(directory, CheckpointStore(directory))

    @property
    def _store(self) -> CheckpointStore:
        return self.store_in(self.folder.checkpoints)

    def restore(self, algorithm: Algorithm) -> None:
        """Bring a new algorithm to the starting point."""
        if self.start.checkpoint:
            self.resume(algorithm, open_checkpoint(self.start.checkpoint))
            self._best = self._store.best_score()
            algorithm.load_experience(self.folder.checkpoints)
        elif self.start.warm_start:
            self.format.carry_over(open_checkpoint(self.start.warm_start), algorithm.model)
            self._saved_step = -1
            self.save_latest(algorithm)  # Otherwise a very early resume would begin with random weights.

    def resume(self, algorithm: Algorithm, checkpoint: Checkpoint) -> None:
        """Load the weights, the optimiser's state and the counters."""
        self.format.restore_model(checkpoint, algorithm.model)
        self.format.restore_optimizer(checkpoint, algorithm.model, algorithm.optimizer)
        algorithm.train_step = checkpoint["train_step"]
        algorithm.env_steps = checkpoint["env_steps"]
        self._first_step = algorithm.train_step
        self._saved_step = algorithm.train_step
        self._saved_env_steps = algorithm.env_steps
        try:
            if "algorithm" in checkpoint:
                algorithm.load_state_dict(checkpoint["algorithm"])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            raise UsageError(
                "The checkpoint's algorithm state is malformed. Start a new run from it with --warm_start."
            ) from None
        if self.start.keeps_lr and "curr_lr" in checkpoint:
            algorithm.set_lr(float(checkpoint["curr_lr"]))

    def save_latest(self, algorithm: Algorithm) -> None:
        """Save the weights, and then any experience, which is larger and matters less."""
        is_new = algorithm.train_step > self._saved_step or algorithm.env_steps > self._saved_env_steps
        # The files may have been deleted.
        if self._writes and (is_new or (algorithm.env_steps and not self._store.files())):
            store = self._store
            path = store.save_latest(self.pack(algorithm), self._saving.keep_checkpoints)
            remove_partial_files(store.directory, ".npy")
            algorithm.save_experience(store.directory)
            self._saved_step = algorithm.train_step
            self._saved_env_steps = algorithm.env_steps
            log.info("Saved %s", path)

    def save_milestone(self, algorithm: Algorithm) -> None:
        if self._writes and algorithm.train_step > self._first_step:
            log.info("Saved %s", self._store.save_milestone(self.pack(algorithm)))

    def save_if_best(self, algorithm: Algorithm, score: float) -> None:
        """Save the current state as the best, if this mean of training episodes is."""
        due = algorithm.train_step > self._first_step and algorithm.env_steps >= self._saving.save_best_after
        if self._writes and due and score > self._best:
            self._save_best(algorithm, self.pack(algorithm), score)

    def save_snapshot_if_best(self, algorithm: Algorithm, snapshot: Checkpoint, score: float) -> None:
        """Save an earlier state as the best, if its evaluation is. A tie goes to the one that is trained further."""
        if snapshot["env_steps"] >= self._saving.save_best_after and score >= self._best:
            self._save_best(algorithm, snapshot, score)

    def _save_best(self, algorithm: Algorithm, checkpoint: Checkpoint, score: float) -> None:
        if self._writes and score < math.inf:
            checkpoint = checkpoint | {"best_performance": score}
            log.debug("Saved %s", self._store.save_best(checkpoint, self._saving.save_best_metric))
            self._best = score
            self.mark_unsaved(algorithm)  # The latest checkpoint must hold the new best score.

    def mark_unsaved(self, algorithm: Algorithm) -> None:
        """Have the next `save_latest` write, even if the algorithm has learned nothing by then."""
        self._saved_step = min(self._saved_step, algorithm.train_step - 1)

    def note_env_call(self, name: str, arguments: Any) -> None:
        """Have later checkpoints store a call of the envs, as `workers/messages.py` describes."""
        self._env_calls.pop(name, None)
        self._env_calls[name] = arguments

    def pack(self, algorithm: Algorithm) -> Checkpoint:
        """Return the algorithm's state as a checkpoint."""
        packed = self.format.pack(
            algorithm.model, algorithm.optimizer, algorithm.train_step, algorithm.env_steps, self._best
        )
        return {
            **packed,
            **self.feature_state,
            RUN_ID_KEY: self._run_id,
            "env_calls": dict(self._env_calls),
            "algorithm": algorithm.state_dict(),
        }


def find_starting_point(
    config: Config,
    folder: RunFolder,
    format: CheckpointFormat,
    build: Callable[[], ActorCritic],
    changed: Collection[str],
) -> StartingPoint:
    """Find where the folder's policy starts, and refuse weights that do not fit. A resume has `changed` some flags."""
    kind = config.location.load_checkpoint_kind
    folder.check_fit_for_training()
    if config.run.restart_behavior == "resume" and (found := CheckpointStore(folder.checkpoints).find(kind)):
        checkpoint = open_checkpoint(found.path)
        with _advising(START_AFRESH):
            format.restore_model(checkpoint, build())
        keeps_lr = "learning_rate" not in changed and "lr_schedule" not in changed
        return StartingPoint.resuming(found.path, checkpoint, keeps_lr)
    if config.run.warm_start:
        path = _weights_at(Path(config.run.warm_start).expanduser().absolute(), folder.policy, kind)
        checkpoint = open_checkpoint(path)
        with _advising("Or leave out --warm_start."):
            return StartingPoint(warm_start=path, new_layers=format.carry_over(checkpoint, build()))
    return StartingPoint()


def starting_point_for_restart(folder: RunFolder, first: StartingPoint) -> StartingPoint:
    """Return the latest checkpoint that has been written since `first`, or else `first` itself."""
    latest = CheckpointStore(folder.checkpoints).find("latest")
    if latest is None or latest.env_steps <= first.env_steps:
        return first
    return StartingPoint.resuming(latest.path, open_checkpoint(latest.path))


def _weights_at(path: Path, policy: int, kind: str) -> Path:
    """Return the checkpoint at `path`, or that run's for the policy of the same index, if it has one."""
    run = RunFolder(path, policy if RunFolder(path, policy).checkpoints.is_dir() else 0)
    return path if path.is_file() else find_agent(run, kind).path


@contextlib.contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{error} {advice}") from None
