"""Saving and restoring a learner's state, with the counters that belong to it."""

import io
import logging
import math
from collections.abc import Callable, Collection, Iterator

import torch

from sf_core.algo.population import Hyperparameters, thinned
from sf_core.config.sections import SavingConfig
from sf_core.errors import RunError
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoint_format import NO_BEST, Checkpoint, CheckpointFormat
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.starting_point import StartingPoint
from sf_core.learning.ppo import PPO
from sf_core.models.actor_critic import ActorCritic

log = logging.getLogger(__name__)

BEST_MARGIN = 0.001  # smaller gains are not worth a write


class Checkpointer:
    """Writes nothing for a learner that has learned nothing since it started, nor on any rank but the first."""

    def __init__(
        self, folder: RunFolder, format: CheckpointFormat, saving: SavingConfig, start: StartingPoint, writes: bool
    ) -> None:
        self.hyperparameters, self.rating = (
            start.hyperparameters,
            start.rating,
        )  # the runner's to decide, and kept with the weights
        self._folder, self._format, self._saving, self._start, self._writes = folder, format, saving, start, writes
        self._store, self._pool = CheckpointStore(folder.checkpoints), CheckpointStore(folder.pool)
        self._best = NO_BEST
        self._first_step = self._saved_step = 0

    def restore(self, learner: PPO) -> None:
        learner.set_hyperparameters(self.hyperparameters)
        if self._start.checkpoint:
            self._resume(learner, open_checkpoint(self._start.checkpoint))
        elif self._start.warm_start:
            self._format.restore_model(open_checkpoint(self._start.warm_start), learner.model)
            self._saved_step = -1
            self.save_latest(learner)  # so that a resume, however soon, does not begin with random weights

    def to_bytes(self, learner: PPO) -> bytes:
        """For the other ranks, which have no run folder."""
        torch.save(self._pack(learner), packed := io.BytesIO())
        return packed.getvalue()

    def take_over(self, learner: PPO, packed: bytes) -> None:
        checkpoint = torch.load(io.BytesIO(packed), weights_only=True)
        self.set_hyperparameters(learner, checkpoint["tuning"])
        self._resume(learner, checkpoint)

    def _resume(self, learner: PPO, checkpoint: Checkpoint) -> None:
        self._format.restore_model(checkpoint, learner.model)
        self._format.restore_optimizer(checkpoint, learner.model, learner.optimizer)
        learner.train_step = self._first_step = self._saved_step = checkpoint["train_step"]
        learner.env_steps = checkpoint["env_steps"]
        if self._start.keeps_lr and "curr_lr" in checkpoint:
            learner.set_lr(float(checkpoint["curr_lr"]))
        if self._start.keeps_best:
            self._best = float(checkpoint.get("best_performance", NO_BEST))

    def save_latest(self, learner: PPO) -> None:
        if self._writes and learner.train_step > self._saved_step:
            path = self._store.save_latest(self._pack(learner), self._saving.keep_checkpoints)
            self._saved_step = learner.train_step
            log.info("Saved %s", path)

    def save_milestone(self, learner: PPO) -> None:
        if self._writes and learner.train_step > self._first_step:
            log.info("Saved %s", self._store.save_milestone(self._pack(learner)))

    def save_if_best(self, learner: PPO, score: float) -> None:
        due = learner.train_step > self._first_step and learner.env_steps >= self._saving.save_best_after
        if self._writes and due and self._best + BEST_MARGIN < score < math.inf:
            checkpoint = self._pack(learner) | {"best_performance": score}
            log.debug("Saved %s", self._store.save_best(checkpoint, self._saving.save_best_metric))
            self._best = score
            self._saved_step = min(self._saved_step, learner.train_step - 1)  # the latest must learn of the new best

    def freeze(self, learner: PPO, kept: Collection[int]) -> None:
        self._pool.save_among(self._pack(learner), kept)

    def load_pool(self, into: ActorCritic, keep: int) -> Iterator[tuple[int, float]]:
        """Loads each past version in turn, and yields its frames and its rating."""
        files = {file.env_steps: file for file in self._pool.files()} if self._start.checkpoint else {}
        for file in map(files.__getitem__, thinned(files, keep)):
            checkpoint = open_checkpoint(file.path)
            self._format.restore_model(checkpoint, into)
            yield file.env_steps, float(checkpoint.get("rating", self.rating))

    def export_weights(self, learner: PPO, recipient: int) -> None:
        self._store.write(self._pack(learner), self._folder.of_policy(recipient).exported_weights)

    def import_weights(self, learner: PPO) -> None:
        """The learner keeps its own counters, and moves on by one version."""
        checkpoint = open_checkpoint(self._folder.exported_weights)
        self._folder.exported_weights.unlink()
        self._format.restore_model(checkpoint, learner.model)
        self._format.restore_optimizer(checkpoint, learner.model, learner.optimizer)
        learner.set_lr(float(checkpoint["curr_lr"]))
        learner.train_step += 1

    def set_hyperparameters(self, learner: PPO, hyperparameters: Hyperparameters) -> None:
        self.hyperparameters = hyperparameters
        learner.set_hyperparameters(hyperparameters)
        self._saved_step = min(self._saved_step, learner.train_step - 1)

    def _pack(self, learner: PPO) -> Checkpoint:
        packed = self._format.pack(learner.model, learner.optimizer, learner.train_step, learner.env_steps, self._best)
        return packed | {"tuning": self.hyperparameters, "rating": self.rating}


def try_to(write: Callable[[], None]) -> bool:
    try:
        write()
    except RunError as error:  # to stop now would lose what a later save can still keep
        log.warning("%s Training goes on.", error)
        return False
    return True
