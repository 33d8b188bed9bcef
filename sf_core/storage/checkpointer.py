"""Saving and restoring an algorithm's state, with the counters that belong to it."""

import logging
import math
from pathlib import Path
from typing import Any

from sf_core.config.sections import SavingConfig
from sf_core.errors import UsageError
from sf_core.files import remove_partial_files
from sf_core.learning.algorithm import Algorithm
from sf_core.population.rules import Hyperparameters
from sf_core.storage.checkpoint_format import NO_BEST, Checkpoint, CheckpointFormat
from sf_core.storage.checkpoints import CheckpointStore, open_checkpoint
from sf_core.storage.folder import RUN_ID_KEY, RunFolder
from sf_core.storage.starting_point import StartingPoint

log = logging.getLogger(__name__)

BEST_MARGIN = 0.001  # smaller gains are not worth a write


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
        self._first_folder, self.format, self.start = folder, format, start
        # The runner decides these three, and they are stored with the weights.
        self.hyperparameters, self.rating, self._env_calls = start.hyperparameters, start.rating, dict(start.env_calls)
        self._saving, self._writes, self._run_id = saving, writes, run_id
        self._stores: dict[Path, CheckpointStore] = {}
        self._best = NO_BEST
        self._first_step = self._saved_step = self._saved_env_steps = 0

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
        algorithm.set_hyperparameters(self.hyperparameters)
        if self.start.checkpoint:
            self.resume(algorithm, open_checkpoint(self.start.checkpoint))
            self._best = self._store.best_score()
            algorithm.load_experience(self.folder.checkpoints)
        elif self.start.warm_start:
            self.format.restore_model(open_checkpoint(self.start.warm_start), algorithm.model)
            self._saved_step = -1
            self.save_latest(algorithm)  # so that a resume, however soon, does not begin with random weights

    def resume(self, algorithm: Algorithm, checkpoint: Checkpoint) -> None:
        """Load the weights, the optimiser's state and the counters."""
        self.format.restore_model(checkpoint, algorithm.model)
        self.format.restore_optimizer(checkpoint, algorithm.model, algorithm.optimizer)
        algorithm.train_step = self._first_step = self._saved_step = checkpoint["train_step"]
        algorithm.env_steps = self._saved_env_steps = checkpoint["env_steps"]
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
        if self._writes and (is_new or (algorithm.env_steps and not self._store.files())):  # they may have been deleted
            store = self._store
            path = store.save_latest(self.pack(algorithm), self._saving.keep_checkpoints)
            remove_partial_files(store.directory, ".npy")
            algorithm.save_experience(store.directory)
            self._saved_step, self._saved_env_steps = algorithm.train_step, algorithm.env_steps
            log.info("Saved %s", path)

    def save_milestone(self, algorithm: Algorithm) -> None:
        if self._writes and algorithm.train_step > self._first_step:
            log.info("Saved %s", self._store.save_milestone(self.pack(algorithm)))

    def save_if_best(self, algorithm: Algorithm, score: float) -> None:
        """Save the current state as the best, if this mean of training episodes is."""
        due = algorithm.train_step > self._first_step and algorithm.env_steps >= self._saving.save_best_after
        if self._writes and due and score > self._best + BEST_MARGIN:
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
            self._saved_step = min(self._saved_step, algorithm.train_step - 1)  # the latest must hold the new best

    def set_hyperparameters(self, algorithm: Algorithm, hyperparameters: Hyperparameters) -> None:
        """Change the algorithm's hyperparameters, and have the next checkpoint store them."""
        self.hyperparameters = hyperparameters
        algorithm.set_hyperparameters(hyperparameters)
        self._saved_step = min(self._saved_step, algorithm.train_step - 1)

    def note_env_call(self, name: str, arguments: Any) -> None:
        """Have later checkpoints store a call of the envs, as `env_calls.py` describes."""
        self._env_calls.pop(name, None)
        self._env_calls[name] = arguments

    def pack(self, algorithm: Algorithm) -> Checkpoint:
        """Return the algorithm's state as a checkpoint."""
        counters = algorithm.train_step, algorithm.env_steps, self._best
        packed = self.format.pack(algorithm.model, algorithm.optimizer, *counters)
        packed |= {RUN_ID_KEY: self._run_id, "env_calls": dict(self._env_calls)}
        return packed | {"tuning": self.hyperparameters, "rating": self.rating, "algorithm": algorithm.state_dict()}
