"""The learner of one rank among several. Before each update they meet, to pool their scores and agree when to end."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from sf_core.distributed.ranks import DistributedRanks
from sf_core.distributed.rendezvous import StoreAddress
from sf_core.errors import RankLost
from sf_core.learning.batcher import Batch
from sf_core.monitor.time_report import MEETING
from sf_core.process_state import environment_variable
from sf_core.processes.cpus import wake_without_preempting
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.messages import Command, RanksSynced, RequestStop, Sampled, ShareStats

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class RankComponent(LearnerWorker):
    def __init__(self, store_address: StoreAddress, *parts: Any) -> None:
        super().__init__(*parts)
        self._store_address = store_address
        self._untold: list[Sampled] = []
        self._wants_to_end = self._concluded = False

    def start(self) -> Iterator[str]:
        store_address, store = self._store_address, self._store_address.connect()
        yield from store_address.roll_call(store, "learners")  # joining the group waits in silence, and hears no stop
        if interface := os.environ.get(GLOO_INTERFACE) or store_address.interface():
            self.cleanup.enter_context(environment_variable(GLOO_INTERFACE, interface))
        # NCCL's watchdog would end the process when a rank is lost, before it could save.
        self.cleanup.enter_context(environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        if self.event_loop.has_own_process:
            wake_without_preempting()  # Gloo's threads spin while they wait for such a lock
        place = store_address.rank.index, store_address.rank.size, self._factory.device
        self._ranks = peers = DistributedRanks(store, *place, store_address.timeout, self.event_loop.is_out_of_time)
        self.cleanup.callback(peers.close)
        yield from super().start()

    def handle_command(self, command: Command) -> None:
        if isinstance(command, ShareStats):
            self._untold.append(command.sampled)
        self._wants_to_end |= isinstance(command, RequestStop)
        super().handle_command(command)

    @property
    def _peers(self) -> DistributedRanks:
        assert isinstance(self._ranks, DistributedRanks)
        return self._ranks

    def _restore(self) -> None:
        super()._restore()
        if self._store_address.rank.is_main:
            self._peers.broadcast(self._checkpointer.to_bytes(self._learner))
        else:
            self._checkpointer.take_over(self._learner, self._peers.broadcast(b""))

    def _is_finished(self) -> bool:
        return self._concluded or super()._is_finished()

    def _learn(self, batch: Batch) -> dict[str, float] | None:
        with self.timed(MEETING):
            self._meet()
        if self._concluded:
            return None
        try:
            stats = super()._learn(batch)
        except RankLost:
            self._whole = True
            raise
        with self.timed(MEETING):
            realigned = self._peers.align(self._learner.model)
        return stats and stats | {"ranks_realigned": float(realigned)}

    def _meet(self) -> None:
        own, self._untold = self._untold, []
        news = sum(each.steps for each in own), [episode for each in own for episode in each.episodes]
        steps, episodes, wishes = zip(*self._peers.exchange([*news, self._wants_to_end]), strict=True)
        # Dealt in turn from the newest back, so that a window of recent episodes holds some of every rank's.
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*map(reversed, episodes)))
        self._concluded = any(wishes)
        self.event_loop.report(
            RanksSynced(Sampled(sum(steps), [each for each in in_turn if each][::-1]), self._concluded)
        )
