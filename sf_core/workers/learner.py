"""The worker that gathers batches, updates the model, publishes its weights and writes checkpoints."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sf_core.config.sections import Config
from sf_core.errors import RankLost
from sf_core.learning.algorithm import Algorithm, AlgorithmContext, NonFiniteUpdate, UpdateStats
from sf_core.learning.batcher import Batch, Batcher, BufferTracker
from sf_core.learning.multi_agent_batcher import MultiAgentBatcher
from sf_core.learning.weights import SharedWeights, digest_of
from sf_core.models.devices import working_on
from sf_core.models.ranks import ALONE, Ranks
from sf_core.processes.event_loop import LEARNING, Loop, Worker
from sf_core.processes.messages import Command, Failed
from sf_core.sampling.rollout_buffers import NOT_YET
from sf_core.storage.checkpointer import Checkpointer
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.messages import (
    Digested,
    ForLearner,
    ModelFactory,
    Save,
    SaveIfBest,
    StoreEnvCall,
    Updated,
)

log = logging.getLogger(__name__)


# Waiting for new weights in the middle of a rollout costs some of a fast env's speed. It pays most at the start, when
# the policy changes fastest, so only this many batches do it.
BATCHES_IN_HALVES = 16


class LearnerListener:
    """Hooks that a `LearnerWorker` calls in its own process, on each of its listeners in turn."""

    def on_start(self) -> Iterator[str]:
        """Prepare, before the model is built. Yield a line of progress before each slow part."""
        yield from ()

    def on_restore(self) -> None:
        """Called once the algorithm holds its first weights, before any actor has them."""

    def before_update(self) -> bool:
        """Return whether the update may go ahead. If not, its batch is dropped."""
        return True

    def after_update(self, env_steps_before: int, stats: UpdateStats | None) -> None:
        """Called before the new weights are published. It may add to `stats`, which is None for a skipped update."""

    def on_command(self, command: ForLearner) -> None:
        """Called with each command for this learner, between two updates."""


class Snapshots(NamedTuple):
    """Where weights go each time that `every` more frames are learned from. Their version is their frame count."""

    weights: SharedWeights
    every: int

    def due(self, steps_before: int, steps: int) -> bool:
        return steps // self.every > steps_before // self.every


@dataclass(frozen=True)
class LearnerSetup:
    """What a learner trains, and how."""

    algorithm: type[Algorithm]
    model: ModelFactory
    config: Config
    context: AlgorithmContext
    kind: int  # This is the kind of agent that the policy plays.
    trajectories_per_batch: int
    releases_early: bool  # If so, it frees a batch's buffers before the update, so that sampling goes on meanwhile.

    @property
    def policy(self) -> int:
        return self.context.policy

    @property
    def env_step_budget(self) -> int:
        return self.config.run.train_for_env_steps


class LearnerWorker(Worker):
    """Trains one policy.

    It holds every rollout buffer at first, so sampling begins only when there are weights. Sampling pauses when the
    learner falls behind, because the rollout workers run out of buffers.
    """

    def __init__(
        self,
        event_loop: Loop,
        setup: LearnerSetup,
        checkpointer: Checkpointer,
        tracker: BufferTracker,
        weights: SharedWeights,
        balance: CpuBalance,
    ) -> None:
        super().__init__(event_loop)
        self.setup = setup
        self.checkpointer = checkpointer
        self.listeners: list[LearnerListener] = []
        self.ranks: Ranks = ALONE  # A listener may replace it in `on_start`.
        self._tracker = tracker
        self._weights = weights
        self._balance = balance
        self._may_save = False  # It is true once the algorithm is built, except while its weights change.
        self._seconds_per_step = 0.0
        self._batches = 0
        self._skipped = 0
        self._taken: list[int] = []  # It has taken these buffers since the last report.

    def start(self) -> Iterator[str]:
        for listener in self.listeners:
            yield from listener.on_start()
        yield "building the model"
        setup = self.setup
        device = setup.context.device
        self.cleanup.enter_context(working_on(device, self._tracker.in_order, setup.model.tf32))
        torch.manual_seed(setup.context.seed)
        model = setup.model.build()
        model.initialize()
        compiler = setup.context.compiler.calling(self.event_loop.is_out_of_time)
        context = replace(setup.context, ranks=self.ranks, compiler=compiler)
        self.algorithm = setup.algorithm(model, setup.config, context)
        self.checkpointer.restore(self.algorithm)
        for listener in self.listeners:
            listener.on_restore()

        buffers = self._tracker.buffers
        overlaps = setup.config.cuda.overlap_copies and device.type == "cuda" and not buffers.device
        self.batcher = (
            MultiAgentBatcher(buffers, setup.trajectories_per_batch, device, overlaps, setup.policy, setup.kind)
            if buffers.mixed
            else Batcher(buffers, setup.trajectories_per_batch, device, overlaps)
        )
        self.algorithm.prepare(self.batcher.empty_batch())
        self.publish_weights()
        self._may_save = True
        self._release(self._tracker.first_order())

    def on_connected(self, signals: Collection[str]) -> None:
        for buffer in self._tracker.outstanding():
            if self._signal_for(buffer) in signals:
                self.emit(self._signal_for(buffer), buffer)

    def on_buffer_full(self, buffer: int) -> None:
        for ready in self._tracker.receive(buffer):
            self.batcher.add(ready)

    def work(self) -> bool:
        """Learn from the next batch, if there is one."""
        finished = self.algorithm.env_steps >= self.setup.env_step_budget
        # Other policies need the buffers back even after this one has finished.
        if not self.batcher.ready or (finished and self._tracker.buffers.policies == 1):
            return False
        with self.timed("batching"):
            batch, freed = self.batcher.take()
        self._batches += 1
        if not finished:
            self._taken += freed
        # In order, a version that nobody will play is not published, since it would push out one that is in use.
        is_early_in_order = self.setup.releases_early and self._tracker.in_order
        in_halves = is_early_in_order and self._batches <= BATCHES_IN_HALVES
        if is_early_in_order and freed:
            self._publish_timed()
        if self.setup.releases_early:
            self._release(freed, first_half=in_halves)
        stats = None if batch is None or finished else self._update(batch)
        if freed or not self._tracker.in_order:
            self._publish_timed()
        if stats is not None:
            self.event_loop.report(Updated(self.algorithm.env_steps, stats, self.setup.policy, tuple(self._taken)))
            self._taken.clear()
        if in_halves:
            for buffer in freed:
                self._tracker.buffers.set_later_version(buffer, self.setup.policy, self.algorithm.train_step)
                self.emit(f"weights_ready:{self._tracker.buffers.group_of(buffer)}")
        if not self.setup.releases_early:
            self._release(freed)
        return self.batcher.ready

    def handle_command(self, command: Command) -> None:
        if isinstance(command, StoreEnvCall) and command.policy == self.setup.policy:
            self.checkpointer.note_env_call(command.name, command.arguments)
        if not (self._may_save and isinstance(command, ForLearner) and command.policy == self.setup.policy):
            return
        with self.timed("saving"):
            match command:
                case Save(_, "latest"):
                    self.checkpointer.save_latest(self.algorithm)
                case Save(_, "milestone"):
                    self.checkpointer.save_milestone(self.algorithm)
                case SaveIfBest(_, score):
                    self.checkpointer.save_if_best(self.algorithm, score)
            for listener in self.listeners:
                listener.on_command(command)

    def save_work(self) -> None:
        if self._may_save:
            with self.timed("saving"):
                self.checkpointer.save_latest(self.algorithm)
            if self._tracker.buffers.policies == 1 and (self._tracker.in_order or self.ranks.size > 1):
                self.event_loop.report(Digested(digest_of(self.algorithm.model)))

    def publish_weights(self) -> None:
        """Make the current weights available to the actors."""
        self._weights.publish(self.algorithm.model, self.algorithm.train_step)

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Mark a block that changes the weights. If it raises, they are half changed, and will not be saved."""
        self._may_save = False
        try:
            yield
        except RankLost:  # This comes between two optimiser steps.
            self._may_save = True
            raise
        self._may_save = True

    def _update(self, batch: Batch) -> UpdateStats | None:
        if not all(listener.before_update() for listener in self.listeners):
            return None
        env_steps_before = self.algorithm.env_steps
        with self.changing_weights():
            stats = self._learn(batch)
        for listener in self.listeners:
            listener.after_update(env_steps_before, stats)
        return stats

    def _learn(self, batch: Batch) -> UpdateStats | None:
        version_before = self.algorithm.train_step
        began = time.thread_time()
        try:
            with self.timed(LEARNING), self._balance.updating(self._seconds_per_step):
                stats = self.algorithm.learn(batch, self.batcher.prepare_next, self.event_loop.is_out_of_time)
        except NonFiniteUpdate as fault:
            self.event_loop.report(Failed(f"skipped a step, because {fault}", "recovered"))
            return None
        if stats is None:
            self._warn_of_skip()
        else:
            self._seconds_per_step = (time.thread_time() - began) / max(1, self.algorithm.train_step - version_before)
        return stats

    def _publish_timed(self) -> None:
        with self.timed("publishing weights"):
            self.publish_weights()

    def _release(self, buffers: Iterable[int], first_half: bool = False) -> None:
        """Give buffers to their rollout workers to be filled. With `first_half`, the rest awaits new weights."""
        for buffer in buffers:
            self._tracker.release(buffer, self.algorithm.train_step)
            if first_half:
                self._tracker.buffers.set_later_version(buffer, self.setup.policy, NOT_YET)
            self.emit(self._signal_for(buffer), buffer)

    def _signal_for(self, buffer: int) -> str:
        return f"buffer_free:{self._tracker.buffers.group_of(buffer)}"

    def _warn_of_skip(self) -> None:
        self._skipped += 1
        if self._skipped.bit_count() == 1:  # The warning comes ever more rarely.
            log.warning(
                "Batches skipped so far, because every sample was too old or from a broken episode: %d. "
                "Raise --max_policy_lag, or use --async_rl=False.",
                self._skipped,
            )
