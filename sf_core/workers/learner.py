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
from sf_core.learning.buffer_tracker import Loans
from sf_core.learning.multi_agent_batcher import Sorter
from sf_core.learning.ppo import Learner, LearnerConfig, NonFiniteUpdate
from sf_core.learning.screening import Screening
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import working_on
from sf_core.monitor.time_report import LEARNING
from sf_core.processes.event_loop import Station
from sf_core.processes.worker import Component
from sf_core.training.job import ModelRecipe
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.messages import (
    Bequeath,
    Bequeathed,
    Command,
    Digested,
    Failed,
    ForLearner,
    Rate,
    Save,
    SaveIfBest,
    Tune,
    Updated,
)
from sf_core.workers.snapshots import PastVersions, Snapshots

log = logging.getLogger(__name__)


class Outlets(NamedTuple):
    acting: SharedWeights
    evaluation: Snapshots | None
    pool: Snapshots | None


class LearnerComponent(Component):
    """It holds every slot at first, so sampling begins only when there are weights, and pauses when it falls behind."""

    def __init__(
        self,
        station: Station,
        recipe: ModelRecipe,
        config: LearnerConfig,
        checkpointer: Checkpointer,
        loans: Loans,
        outlets: Outlets,
        balance: CpuBalance,
        lends_early: bool,  # before the update, so that sampling goes on with whichever weights are the newest
        kind: int,
        seed: int,
    ) -> None:
        super().__init__(station)
        self._recipe, self._config, self._checkpointer, self._seed = recipe, config, checkpointer, seed
        self._loans, self._lends_early, self._policy, self._kind = loans, lends_early, config.policy_id, kind
        self._whole = False  # whether the learner's state is fit to save: built, and not part-way through an update
        (self._weights, self._snapshots, self._pool), self._balance = outlets, balance
        self._seconds_per_step = 0.0
        self._skipped = 0
        self._ranks: Ranks = ALONE

    def start(self) -> Iterator[str]:
        yield "building the model"
        device = self._recipe.device
        self.cleanup.enter_context(working_on(device, repeatable=self._loans.in_order))
        torch.manual_seed(self._seed)
        model = self._recipe.build()
        model.initialize()
        self._learner = Learner(model, self._config, device, self._seed, self._ranks)
        self._restore()
        overlap = self._config.cuda.overlap_copies and device.type == "cuda"
        sizes = self._loans.slots, self._config.batching.trajectories, device, overlap
        self._batcher = Sorter(*sizes, self._policy, self._kind) if self._loans.slots.mixed else Batcher(*sizes)
        self._batcher.screen = Screening(model, self._config.loss)
        self._weights.publish(model, self._learner.train_step)
        if self._pool:
            self._past = PastVersions(self._pool, self._policy, self._learner, self._checkpointer, self.station.report)
            self._past.fill(self._recipe.build())
        self._whole = True
        self._lend(self._loans.first_order())

    def on_connected(self, signals: Collection[str]) -> None:
        for slot in self._loans.outstanding():
            if self._signal_for(slot) in signals:
                self.send(self._signal_for(slot), slot)

    def on_slot_full(self, slot: int) -> None:
        for ready in self._loans.take_back(slot):
            self._batcher.add(ready)

    def work(self) -> bool:
        finished = self._is_finished()
        if not self._batcher.ready or (finished and self._loans.slots.policies == 1):  # others would need the slots
            return False
        with self.timed("batching"):
            batch, freed = self._batcher.take()
        if self._lends_early:
            self._lend(freed)
        steps_before = self._learner.env_steps
        stats = None if batch is None or finished else self._learn(batch)
        with self.timed("publishing weights"):
            if freed or not self._loans.in_order:  # otherwise nobody will play it, and it would push out one in use
                self._weights.publish(self._learner.model, self._learner.train_step)
            to_be_evaluated = self._snapshot_if_due(steps_before)
            if self._pool:
                self._past.freeze_if_due(steps_before)
        if stats is not None:
            self.station.report(Updated(self._learner.env_steps, stats, to_be_evaluated, self._policy))
        if not self._lends_early:
            self._lend(freed)
        return self._batcher.ready

    def obey(self, command: Command) -> None:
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
                case Rate(_, rating):
                    checkpointer.rating = rating
                case Bequeath(_, heir):
                    self.station.report(Bequeathed(heir, try_to(lambda: checkpointer.bequeath(learner, heir))))
                case Tune(_, tuning, inherits):
                    if inherits:
                        self._inherit()
                    checkpointer.retune(learner, tuning)

    def save_work(self) -> None:
        if self._whole:
            with self.timed("saving"):
                self._checkpointer.save_latest(self._learner)
            if self._loans.slots.policies == 1 and (self._loans.in_order or self._ranks.size > 1):
                self.station.report(Digested(digest_of(self._learner.model)))

    def _restore(self) -> None:
        self._checkpointer.restore(self._learner)

    def _is_finished(self) -> bool:
        return self._learner.env_steps >= self._config.env_step_budget

    def _learn(self, batch: Batch) -> dict[str, float] | None:
        version_before, began = self._learner.train_step, time.thread_time()
        self._whole = False
        try:
            with self.timed(LEARNING), self._balance.updating(self._seconds_per_step):
                stats = self._learner.learn(batch, self._batcher.prepare_next, self.station.is_out_of_time)
        except NonFiniteUpdate as fault:
            stats = None
            self.station.report(Failed(f"skipped a step, because {fault}", "mended"))
        else:
            if stats is None:
                self._warn_of_skip()
            else:
                self._seconds_per_step = (time.thread_time() - began) / (self._learner.train_step - version_before)
        self._whole = True
        return stats

    def _inherit(self) -> None:
        assert isinstance(self._batcher, Sorter)
        self._whole = False
        self._checkpointer.inherit(self._learner)
        self._whole = True
        self._batcher.start_afresh(self._learner.train_step)
        self._weights.publish(self._learner.model, self._learner.train_step)

    def _lend(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._loans.lend(slot, self._learner.train_step)
            self.send(self._signal_for(slot), slot)

    def _signal_for(self, slot: int) -> str:
        return f"slot_free:{self._loans.slots.group_of(slot)}"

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
