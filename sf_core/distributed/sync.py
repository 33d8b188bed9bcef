"""The learner of one rank among several. Before each update they meet, to pool their scores and agree when to end."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

from sf_core.distributed.ranks import Peers
from sf_core.distributed.rendezvous import Venue
from sf_core.errors import PeersLost
from sf_core.learning.batcher import Batch
from sf_core.monitor.time_report import MEETING
from sf_core.process_state import environment_variable
from sf_core.processes.cpus import wake_without_preempting
from sf_core.workers.learner import LearnerComponent
from sf_core.workers.messages import Command, Conclude, Met, Sampled, TellPeers

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class RankComponent(LearnerComponent):
    def __init__(self, venue: Venue, *parts: Any) -> None:
        super().__init__(*parts)
        self._venue = venue
        self._untold: list[Sampled] = []
        self._wants_to_end = self._concluded = False

    def start(self) -> Iterator[str]:
        venue, store = self._venue, self._venue.connect()
        yield from venue.roll_call(store, "learners")  # joining the group waits in silence, and hears no stop
        if interface := os.environ.get(GLOO_INTERFACE) or venue.interface():
            self.cleanup.enter_context(environment_variable(GLOO_INTERFACE, interface))
        # NCCL's watchdog would end the process when a rank is lost, before it could save.
        self.cleanup.enter_context(environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        if self.station.has_own_process:
            wake_without_preempting()  # Gloo's threads spin while they wait for such a lock
        place = venue.rank.index, venue.rank.size, self._recipe.device
        self._ranks = peers = Peers(store, *place, venue.timeout, self.station.is_out_of_time)
        self.cleanup.callback(peers.close)
        yield from super().start()

    def obey(self, command: Command) -> None:
        if isinstance(command, TellPeers):
            self._untold.append(command.sampled)
        self._wants_to_end |= isinstance(command, Conclude)
        super().obey(command)

    @property
    def _peers(self) -> Peers:
        assert isinstance(self._ranks, Peers)
        return self._ranks

    def _restore(self) -> None:
        super()._restore()
        if self._venue.rank.leads:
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
        except PeersLost:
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
        self.station.report(Met(Sampled(sum(steps), [each for each in in_turn if each][::-1]), self._concluded))
