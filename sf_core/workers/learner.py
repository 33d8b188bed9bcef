"""The component that batches, learns, publishes weights and writes checkpoints."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch

from sf_core.algo.ranks import ALONE, Ranks
from sf_core.distributed.ranks import digest_of
from sf_core.experiment.checkpointer import Checkpointer, try_to
from sf_core.learning.batcher import Batch, Batcher
from sf_core.learning.buffer_tracker import BufferTracker
from sf_core.learning.multi_agent_batcher import MultiAgentBatcher
from sf_core.learning.ppo import PPO, NonFiniteUpdate, PPOConfig
from sf_core.learning.screening import Screening
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import working_on
from sf_core.monitor.time_report import LEARNING
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.worker import Worker
from sf_core.training.job import ModelFactory
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.messages import (
    Command,
    Digested,
    ExportWeights,
    Failed,
    ForLearner,
    Save,
    SaveIfBest,
    SetHyperparameters,
    SetRating,
    Updated,
    WeightsExported,
)
from sf_core.workers.snapshots import OpponentPool, Snapshots

log = logging.getLogger(__name__)


class Outlets(NamedTuple):
    acting: SharedWeights
    evaluation: Snapshots | None
    pool: Snapshots | None


class LearnerWorker(Worker):
    """It holds every slot at first, so sampling begins only when there are weights, and pauses when it falls behind."""

    def __init__(
        self,
        event_loop: EventLoop,
        factory: ModelFactory,
        config: PPOConfig,
        checkpointer: Checkpointer,
        tracker: BufferTracker,
        outlets: Outlets,
        balance: CpuBalance,
        releases_early: bool,  # before the update, so that sampling goes on with whichever weights are the newest
        kind: int,
        seed: int,
    ) -> None:
        super().__init__(event_loop)
        self._factory, self._config, self._checkpointer, self._seed = factory, config, checkpointer, seed
        self._tracker, self._releases_early, self._policy, self._kind = tracker, releases_early, config.policy_id, kind
        self._whole = False  # whether the learner's state is fit to save: built, and not part-way through an update
        (self._weights, self._snapshots, self._pool), self._balance = outlets, balance
        self._seconds_per_step = 0.0
        self._skipped = 0
        self._ranks: Ranks = ALONE

    def start(self) -> Iterator[str]:
        yield "building the model"
        device = self._factory.device
        self.cleanup.enter_context(working_on(device, deterministic=self._tracker.in_order))
        torch.manual_seed(self._seed)
        model = self._factory.build()
        model.initialize()
        self._learner = PPO(model, self._config, device, self._seed, self._ranks)
        self._restore()
        overlap = self._config.cuda.overlap_copies and device.type == "cuda"
        sizes = self._tracker.buffers, self._config.batching.trajectories, device, overlap
        self._batcher = (
            MultiAgentBatcher(*sizes, self._policy, self._kind) if self._tracker.buffers.mixed else Batcher(*sizes)
        )
        self._batcher.screen = Screening(model, self._config.loss)
        self._weights.publish(model, self._learner.train_step)
        if self._pool:
            self._past = OpponentPool(
                self._pool, self._policy, self._learner, self._checkpointer, self.event_loop.report
            )
            self._past.fill(self._factory.build())
        self._whole = True
        self._release(self._tracker.first_order())

    def on_connected(self, signals: Collection[str]) -> None:
        for buffer in self._tracker.outstanding():
            if self._signal_for(buffer) in signals:
                self.emit(self._signal_for(buffer), buffer)

    def on_buffer_full(self, buffer: int) -> None:
        for ready in self._tracker.receive(buffer):
            self._batcher.add(ready)

    def work(self) -> bool:
        finished = self._is_finished()
        if not self._batcher.ready or (finished and self._tracker.buffers.policies == 1):  # others would need the slots
            return False
        with self.timed("batching"):
            batch, freed = self._batcher.take()
        if self._releases_early:
            self._release(freed)
        steps_before = self._learner.env_steps
        stats = None if batch is None or finished else self._learn(batch)
        with self.timed("publishing weights"):
            if freed or not self._tracker.in_order:  # otherwise nobody will play it, and it would push out one in use
                self._weights.publish(self._learner.model, self._learner.train_step)
            to_be_evaluated = self._snapshot_if_due(steps_before)
            if self._pool:
                self._past.freeze_if_due(steps_before)
        if stats is not None:
            self.event_loop.report(Updated(self._learner.env_steps, stats, to_be_evaluated, self._policy))
        if not self._releases_early:
            self._release(freed)
        return self._batcher.ready

    def handle_command(self, command: Command) -> None:
        if not (self._whole and isinstance(command, ForLearner) and command.policy == self._policy):
            return
        checkpointer, learner = self._checkpointer, self._learner
        with self.timed("saving"):
            match command:
                case Save(_, "latest"):
                    try_to(lambda: checkpointer.save_latest(learner))
                case Save(_, "milestone"):
                    try_to(lambda: checkpointer.save_milestone(learner))
                case SaveIfBest(_, score):
                    try_to(lambda: checkpointer.save_if_best(learner, score))
                case SetRating(_, rating):
                    checkpointer.rating = rating
                case ExportWeights(_, recipient):
                    self.event_loop.report(
                        WeightsExported(recipient, try_to(lambda: checkpointer.export_weights(learner, recipient)))
                    )
                case SetHyperparameters(_, hyperparameters, inherits):
                    if inherits:
                        self._import_weights()
                    checkpointer.set_hyperparameters(learner, hyperparameters)

    def save_work(self) -> None:
        if self._whole:
            with self.timed("saving"):
                self._checkpointer.save_latest(self._learner)
            if self._tracker.buffers.policies == 1 and (self._tracker.in_order or self._ranks.size > 1):
                self.event_loop.report(Digested(digest_of(self._learner.model)))

    def _restore(self) -> None:
        self._checkpointer.restore(self._learner)

    def _is_finished(self) -> bool:
        return self._learner.env_steps >= self._config.env_step_budget

    def _learn(self, batch: Batch) -> dict[str, float] | None:
        version_before, began = self._learner.train_step, time.thread_time()
        self._whole = False
        try:
            with self.timed(LEARNING), self._balance.updating(self._seconds_per_step):
                stats = self._learner.learn(batch, self._batcher.prepare_next, self.event_loop.is_out_of_time)
        except NonFiniteUpdate as fault:
            stats = None
            self.event_loop.report(Failed(f"skipped a step, because {fault}", "recovered"))
        else:
            if stats is None:
                self._warn_of_skip()
            else:
                self._seconds_per_step = (time.thread_time() - began) / (self._learner.train_step - version_before)
        self._whole = True
        return stats

    def _import_weights(self) -> None:
        assert isinstance(self._batcher, MultiAgentBatcher)
        self._whole = False
        self._checkpointer.import_weights(self._learner)
        self._whole = True
        self._batcher.discard_older_than(self._learner.train_step)
        self._weights.publish(self._learner.model, self._learner.train_step)

    def _release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._tracker.release(buffer, self._learner.train_step)
            self.emit(self._signal_for(buffer), buffer)

    def _signal_for(self, buffer: int) -> str:
        return f"buffer_free:{self._tracker.buffers.group_of(buffer)}"

    def _snapshot_if_due(self, steps_before: int) -> bool:
        snapshots, steps = self._snapshots, self._learner.env_steps
        if snapshots is None or not snapshots.due(steps_before, steps):
            return False
        snapshots.weights.publish(self._learner.model, steps)
        return True

    def _warn_of_skip(self) -> None:
        self._skipped += 1
        if self._skipped.bit_count() == 1:  # ever more rarely
            log.warning(
                "Batches skipped so far, because every sample was too old or from a broken episode: %d. "
                "Raise --max_policy_lag, or use --async_rl=False.",
                self._skipped,
            )
