"""Keeping the ranks in step. Before each update their learners pool the scores and agree on whether to stop."""

import io
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from sf_core.distributed.ranks import DistributedRanks
from sf_core.distributed.rendezvous import StoreAddress
from sf_core.envs.episodes import Episode
from sf_core.process_state import environment_variable
from sf_core.processes.cpus import wake_without_preempting
from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId
from sf_core.processes.timing import SYNCING
from sf_core.training.listener import RunnerListener, Send
from sf_core.training.progress import Progress
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.messages import ForLearner, Sampled, Updated

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class ShareStats(ForLearner):
    """Tell the other ranks what this one has sampled for one update."""

    sampled: Sampled


@dataclass(frozen=True)
class RequestStop(ForLearner):
    """End the run on every rank, at the same update."""


@dataclass(frozen=True)
class RanksSynced(Report):
    """What all ranks have sampled for the updates that each has now told of."""

    sampled: Sampled
    stopping: bool  # whether any has asked to end the run


class RankListener(RunnerListener):
    """The runner's side: it counts episodes only once they are pooled, and stops only when all ranks do."""

    def __init__(self, progress: Progress, send: Send) -> None:
        self._progress, self._send, self._stopping = progress, send, False
        self._unshared: list[Sampled] = []

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case Sampled():
                self._unshared.append(report)
                return True
            case RanksSynced(sampled, stopping):
                self._progress.record_sampling(sampled)
                self._stopping = stopping
                self._progress.stop_requested |= stopping
        return False

    def on_update(self, report: Updated) -> None:
        own, self._unshared = self._unshared, []
        sampled = Sampled(sum(each.steps for each in own), [episode for each in own for episode in each.episodes])
        self._send(ShareStats(0, sampled))

    def can_stop(self) -> bool:
        if self._stopping or self._progress.step_budget_spent:  # all ranks count the same frames
            return True
        self._send(RequestStop(0))
        return False


class ScorePool:
    """Joins the ranks' samples update by update, so that a rank whose report is late still has its share of a score."""

    def __init__(self, ranks: int) -> None:
        self._waiting: list[deque[Sampled]] = [deque() for _ in range(ranks)]

    def add(self, rank: int, updates: Iterable[Sampled]) -> None:
        self._waiting[rank] += updates

    def take(self) -> Sampled:
        """Return what was sampled for the updates that every rank has told of."""
        steps, episodes = 0, list[Episode]()
        while all(self._waiting):
            update = [own.popleft() for own in self._waiting]
            steps += sum(own.steps for own in update)
            # Interleaved from the newest back, so that a window of recent episodes holds some of every rank's.
            rows = itertools.zip_longest(*(reversed(own.episodes) for own in update))
            episodes += reversed([episode for row in rows for episode in row if episode])
        return Sampled(steps, episodes)


class RankLearner(LearnerListener):
    """The learner's side: it joins the process group, starts from rank 0's state and exchanges the scores."""

    def __init__(self, learner: LearnerWorker, store_address: StoreAddress) -> None:
        self._learner, self._address = learner, store_address
        self._unshared: list[Sampled] = []
        self._pool = ScorePool(store_address.rank.size)
        self._wants_to_stop = self._stopping = False

    def on_start(self) -> Iterator[str]:
        learner, address, store = self._learner, self._address, self._address.connect()
        yield from address.barrier(store, "learners")  # joining the group waits in silence, and hears no stop
        if interface := os.environ.get(GLOO_INTERFACE) or address.interface():
            learner.cleanup.enter_context(environment_variable(GLOO_INTERFACE, interface))
        # NCCL's watchdog would end the process when a rank is lost, before it could save.
        learner.cleanup.enter_context(environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        if learner.event_loop.has_own_process:
            wake_without_preempting()  # Gloo's threads spin while they wait for such a lock
        place = address.rank.index, address.rank.size, learner.setup.model.device
        self._ranks = learner.ranks = DistributedRanks(
            store, *place, address.timeout, learner.event_loop.is_out_of_time
        )
        learner.cleanup.callback(self._ranks.close)

    def on_restore(self) -> None:
        """Send rank 0's state to the others, which have no run folder."""
        algorithm, checkpointer = self._learner.algorithm, self._learner.checkpointer
        if self._address.rank.is_main:
            torch.save(checkpointer.pack(algorithm), packed := io.BytesIO())
            self._ranks.broadcast(packed.getvalue())
        else:
            checkpoint = torch.load(io.BytesIO(self._ranks.broadcast(b"")), weights_only=True)
            checkpointer.set_hyperparameters(algorithm, checkpoint["tuning"])
            checkpointer.resume(algorithm, checkpoint)

    def on_command(self, command: ForLearner) -> None:
        if isinstance(command, ShareStats):
            self._unshared.append(command.sampled)
        self._wants_to_stop |= isinstance(command, RequestStop)

    def before_update(self) -> bool:
        if not self._stopping:
            with self._learner.timed(SYNCING):
                self._synchronize()
        return not self._stopping

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        with self._learner.timed(SYNCING):
            realigned = self._ranks.align(self._learner.algorithm.model)
        if stats is not None:
            stats["ranks_realigned"] = float(realigned)

    def _synchronize(self) -> None:
        own, self._unshared = [(each.steps, each.episodes) for each in self._unshared], []
        shared, wishes = zip(*self._ranks.exchange([own, self._wants_to_stop]), strict=True)
        for rank, updates in enumerate(shared):
            self._pool.add(rank, (Sampled(steps, episodes) for steps, episodes in updates))
        self._stopping = any(wishes)
        self._learner.event_loop.report(RanksSynced(self._pool.take(), self._stopping))
