"""Where stations run: a process each, or all in this one. Either way the runner sees the same reports."""

import contextlib
import logging
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

from sf_core.envs.seeds import restoring_global_generators
from sf_core.errors import UsageError
from sf_core.models.devices import limited_to
from sf_core.processes.child_handle import ChildHandle
from sf_core.processes.event_loop import EventLoop
from sf_core.stopping import SecondInterrupt
from sf_core.workers.messages import Command, Connect, Report, Stop, describe_failure

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SHORTEST_POLL_SECONDS = 0.02  # each wake-up takes a CPU from a worker, so reports are read several at a time
LONGEST_POLL_SECONDS = 1.0  # after a longer gap the whole job may have been suspended, which is nobody's silence

Reports = Iterator[tuple[str, Report]]  # with the name of the station that sent each


class Host(ABC):
    names: list[str]

    @abstractmethod
    def poll(self) -> Reports:
        """What has been reported, after waiting briefly. A death or a silence comes as `Failed`."""

    @abstractmethod
    def send(self, name: str, command: Command) -> None: ...

    @abstractmethod
    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        """Stop every station in good order, for as long as `may_wait` allows each."""

    @abstractmethod
    def close(self) -> None:
        """Leave nothing running."""


class ProcessHost(Host):
    """Each pair of processes has a channel of its own, so one that dies takes nothing from the others."""

    def __init__(self, event_loops: Sequence[EventLoop], silence_limit: float) -> None:
        if not hasattr(socket, "SCM_RIGHTS"):
            raise UsageError("This system cannot pass sockets between processes. Use WSL, or add --serial_mode=True.")
        self._event_loops = {event_loop.name: event_loop for event_loop in event_loops}
        self.names = list(self._event_loops)
        self._silence_limit = silence_limit
        self._children: dict[str, ChildHandle] = {}
        try:
            for event_loop in event_loops:
                self._start(event_loop)
        except BaseException:
            self.close()
            raise
        self._polled_at = time.monotonic()

    def poll(self) -> Reports:
        time.sleep(max(0.0, self._polled_at + SHORTEST_POLL_SECONDS - time.monotonic()))
        wait([child.channel.fileno() for child in self._children.values()], POLL_SECONDS)
        before, self._polled_at = self._polled_at, time.monotonic()
        passed = min(self._polled_at - before, LONGEST_POLL_SECONDS)
        for name, child in list(self._children.items()):
            reports = child.poll(passed, self._silence_limit)
            if child.gone:
                self._children.pop(name).discard()
            yield from ((name, report) for report in reports)

    def send(self, name: str, command: Command) -> None:
        if name in self._children:
            self._children[name].channel.send(command)

    def replace(self, name: str) -> None:
        if name in self._children:
            self._children[name].let_it_close()
            self._children.pop(name).discard()
        self._event_loops[name].restarts += 1
        self._start(self._event_loops[name])

    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        for name in self._children:
            self.send(name, Stop())
        while self._children:
            yield from self.poll()
            for name in [name for name in self._children if not may_wait(name)]:
                log.warning("Killed the %s, which did not stop in time.", name)
                self._children.pop(name).discard()

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].discard()
        self._event_loops.clear()  # a traceback or a callback may keep this host, which must not keep the shared memory

    def _start(self, event_loop: EventLoop) -> None:
        peers = sorted(event_loop.peers & self._children.keys())
        child = self._children[event_loop.name] = ChildHandle(event_loop)
        for peer in peers:
            one, other = socket.socketpair()
            child.channel.send(Connect(peer), one)
            self._children[peer].channel.send(Connect(event_loop.name), other)


class SerialHost(Host):
    def __init__(self, event_loop: EventLoop) -> None:
        self.names = [event_loop.name]
        self._event_loop = event_loop
        self._reports: list[Report] = []
        event_loop.attach(self._reports.append)
        self._turns = event_loop.run()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._forget_event_loop)
        self._cleanup.enter_context(restoring_global_generators())
        self._cleanup.enter_context(limited_to(event_loop.threads))
        self._cleanup.callback(event_loop.close)

    def poll(self) -> Reports:
        self._guarded(self._work_until_there_is_news)
        return self._take_reports()

    def send(self, name: str, command: Command) -> None:
        if hasattr(self, "_event_loop"):
            self._guarded(lambda: self._event_loop.handle_command(command))

    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        self._guarded(self._event_loop.save_work)
        self._guarded(self.close)
        return self._take_reports()

    def close(self) -> None:
        self._cleanup.close()

    def _forget_event_loop(self) -> None:
        """A traceback or a callback may keep this host, which must not keep the shared memory."""
        self._turns.close()
        del self._event_loop

    def _work_until_there_is_news(self) -> None:
        for _ in self._turns:
            if self._reports:
                return

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except SecondInterrupt:
            raise
        except BaseException as error:  # the user's code may call sys.exit
            self._reports.append(describe_failure(error))

    def _take_reports(self) -> Reports:
        while self._reports:
            yield self.names[0], self._reports.pop(0)


def open_host(event_loops: Sequence[EventLoop], serial: bool, silence_limit: float) -> Host:
    return SerialHost(event_loops[0]) if serial else ProcessHost(event_loops, silence_limit)
