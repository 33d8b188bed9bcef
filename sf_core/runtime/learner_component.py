"""The component that batches, learns, publishes weights and writes checkpoints."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from signal_slot.signal_slot import EventLoop

from sf_core.experiment.checkpointer import Checkpointer
from sf_core.learning.batcher import Batcher
from sf_core.learning.learner import Learner, LearnerConfig
from sf_core.learning.weights import SharedWeights
from sf_core.runtime.balance import CpuBalance
from sf_core.runtime.job import ModelRecipe
from sf_core.runtime.messages import Command, Save, SaveIfBest, Updated
from sf_core.runtime.station import Component
from sf_core.runtime.time_report import LEARNING
from sf_core.sampling.trajectories import TrajectorySlots

log = logging.getLogger(__name__)


class Snapshots(NamedTuple):
    """Where weights go to be evaluated, each time that `every` more frames are learned from."""

    weights: SharedWeights
    every: int


class LearnerComponent(Component):
    """It holds every slot at first, so sampling begins only when there are weights, and pauses when it falls behind."""

    _state_lock = threading.Lock()  # never held across a queue call; on the class, since instances are pickled

    def __init__(
        self,
        loop: EventLoop,
        recipe: ModelRecipe,
        config: LearnerConfig,
        checkpointer: Checkpointer,
        slots: TrajectorySlots,
        weights: SharedWeights,
        snapshots: Snapshots | None,
        balance: CpuBalance,
        synchronous: bool,
        seed: int,
    ) -> None:
        super().__init__(loop, "learner")
        self._recipe, self._config, self._checkpointer, self._seed = recipe, config, checkpointer, seed
        self._slots, self._weights, self._synchronous = slots, weights, synchronous
        self._whole = False  # whether the learner's state is fit to save: built, and not part-way through an update
        self._snapshots, self._balance = snapshots, balance
        self._seconds_per_step = 0.0
        self._skipped = 0
        self._version_when_freed: dict[int, int] = {}

    def start(self) -> Iterator[str]:
        yield "building the model"
        torch.manual_seed(self._seed)
        model = self._recipe.build()
        model.initialize()
        self._learner = Learner(model, self._config, self._recipe.device, self._seed)
        self._checkpointer.restore(self._learner)
        device = self._recipe.device
        overlap = self._config.cuda.overlap_copies and device.type == "cuda"
        self._batcher = Batcher(self._slots, self._config.batching.trajectories, device, overlap)
        self._weights.publish(model, self._learner.train_step)
        self._whole = True
        self._free(range(len(self._slots)))

    def on_slot_full(self, slot: int) -> None:
        oldest, published = self._slots[slot].policy_versions.min(), self._version_when_freed[slot]
        if oldest < published:
            raise RuntimeError(
                f"New weights are not reaching the actors: they played version {oldest} after version {published} "
                "was published. Memory is not being shared between processes; --serial_mode=True does without."
            )
        self._batcher.add(slot)

    def work(self) -> bool:
        if not self._batcher.ready or self._learner.env_steps >= self._config.env_step_budget:
            return False
        with self.timed("batching"):
            batch, freed = self._batcher.take()
        if not self._synchronous:
            self._free(freed)
        steps_before, version_before, began = self._learner.env_steps, self._learner.train_step, time.thread_time()
        with self.timed(LEARNING), self._state_lock, self._balance.updating(self._seconds_per_step):
            self._whole = False
            stats = self._learner.learn(batch, self._batcher.prepare_next)
            self._whole = True
        if stats is None:
            self._warn_of_skip()
        else:
            self._seconds_per_step = (time.thread_time() - began) / (self._learner.train_step - version_before)
            with self.timed("publishing weights"):
                self._weights.publish(self._learner.model, self._learner.train_step)
                to_be_evaluated = self._snapshot_if_due(steps_before)
            self.report(Updated(self._learner.env_steps, stats, to_be_evaluated))
        if self._synchronous:
            self._free(freed)
        return self._batcher.ready

    def obey(self, command: Command) -> None:
        with self._state_lock, self.timed("saving"):
            if not self._whole:
                return
            match command:
                case Save("latest"):
                    self._checkpointer.save_latest(self._learner)
                case Save("milestone"):
                    self._checkpointer.save_milestone(self._learner)
                case SaveIfBest(score):
                    self._checkpointer.save_if_best(self._learner, score)

    def save_work(self) -> None:
        self.obey(Save("latest"))

    def _free(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._version_when_freed[slot] = self._learner.train_step
            self.send(f"slot_free:{self._slots.group_of(slot)}", slot)

    def _snapshot_if_due(self, steps_before: int) -> bool:
        snapshots, steps = self._snapshots, self._learner.env_steps
        if snapshots is None or steps // snapshots.every == steps_before // snapshots.every:
            return False
        snapshots.weights.publish(self._learner.model, steps)
        return True

    def _warn_of_skip(self) -> None:
        self._skipped += 1
        if self._skipped.bit_count() == 1:  # ever more rarely
            log.warning(
                "Batches skipped so far, because every sample was too old: %d. Raise --max_policy_lag, "
                "or use --async_rl=False.",
                self._skipped,
            )
