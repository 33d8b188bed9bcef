"""Where event loops run: in a process each, or all in this one. Either way the runner sees the same reports."""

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
from sf_core.processes.messages import Command, Report, Stop, describe_failure
from sf_core.processes.process_id import ProcessId, Role
from sf_core.processes.socket_transport import SocketTransport
from sf_core.processes.transport import Endpoint, Transport
from sf_core.stopping import SecondInterrupt

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SHORTEST_POLL_SECONDS = 0.02  # each wake-up takes a CPU from a worker, so reports are read several at a time
LONGEST_POLL_SECONDS = 1.0  # after a longer gap the whole job may have been suspended, which is nobody's silence

Reports = Iterator[tuple[ProcessId, Report]]  # with the sender of each


class Host(ABC):
    """Runs event loops for the runner, and passes reports and commands between them."""

    processes: list[ProcessId]

    @abstractmethod
    def poll(self) -> Reports:
        """Yield what has been reported, after waiting briefly. A death or a silence comes as `Failed`."""

    @abstractmethod
    def send(self, process: ProcessId, command: Command) -> None: ...

    @abstractmethod
    def stop(self, may_wait: Callable[[ProcessId], bool]) -> Reports:
        """Stop every event loop in good order, for as long as `may_wait` allows each."""

    @abstractmethod
    def close(self) -> None:
        """Leave nothing running."""


class ProcessHost(Host):
    """Runs each event loop in a child process. One that reports nothing for `silence_limit` seconds has hung."""

    def __init__(
        self, event_loops: Sequence[EventLoop], silence_limit: float, transport: Transport | None = None
    ) -> None:
        if not hasattr(socket, "SCM_RIGHTS"):
            raise UsageError("This system cannot pass sockets between processes. Use WSL, or add --serial_mode=True.")
        self._event_loops = {event_loop.id: event_loop for event_loop in event_loops}
        self.processes, self.transport = list(self._event_loops), transport or SocketTransport()
        self._silence_limit = silence_limit
        self._children: dict[ProcessId, ChildHandle] = {}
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
        # A learner is read first and heard last, so that the reports of the rollouts that it learned from come before.
        polled = []
        for process in sorted(self._children, key=lambda process: process.role is not Role.LEARNER):
            polled.append((process, self._children[process].poll(passed, self._silence_limit)))
            if self._children[process].gone:
                self._children.pop(process).discard()
        for process, reports in sorted(polled, key=lambda pair: pair[0].role is Role.LEARNER):
            yield from ((process, report) for report in reports)

    def send(self, process: ProcessId, command: Command) -> None:
        if process in self._children:
            self._children[process].channel.send(command)

    def replace(self, process: ProcessId) -> None:
        """Start a failed process again. The transport must be able to reconnect it."""
        if process in self._children:
            self._children[process].let_it_close()
            self._children.pop(process).discard()
        self._event_loops[process].restarts += 1
        self._start(self._event_loops[process])

    def stop(self, may_wait: Callable[[ProcessId], bool]) -> Reports:
        for process in self._children:
            self.send(process, Stop())
        while self._children:
            yield from self.poll()
            for process in [process for process in self._children if not may_wait(process)]:
                log.warning("Killed the %s, which did not stop in time.", process)
                self._children.pop(process).discard()

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].discard()
        self._event_loops.clear()  # a traceback or a callback may keep this host, which must not keep the shared memory
        self.transport.close()

    def _start(self, event_loop: EventLoop) -> None:
        running = {str(process): child for process, child in self._children.items()}
        child = ChildHandle(event_loop, self.transport.endpoint(event_loop.name, event_loop.peers))
        self._children[event_loop.id] = child
        for peer in sorted(event_loop.peers & running.keys()):
            self.transport.connect(event_loop.name, child.channel, peer, running[peer].channel)


class SerialHost(Host):
    """Runs the one event loop of serial mode in the runner's own thread, whenever it is polled."""

    def __init__(self, event_loop: EventLoop) -> None:
        self.processes = [event_loop.id]
        self._event_loop = event_loop
        self._reports: list[Report] = []
        event_loop.attach(self._reports.append, Endpoint())
        self._turns = event_loop.run()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._forget_event_loop)
        self._cleanup.enter_context(restoring_global_generators())
        self._cleanup.enter_context(limited_to(event_loop.threads))
        self._cleanup.callback(event_loop.close)

    def poll(self) -> Reports:
        self._guarded(self._work_until_a_report)
        return self._take_reports()

    def send(self, process: ProcessId, command: Command) -> None:
        if hasattr(self, "_event_loop"):
            self._guarded(lambda: self._event_loop.handle_command(command))

    def stop(self, may_wait: Callable[[ProcessId], bool]) -> Reports:
        self._guarded(self._event_loop.save_work)
        self._guarded(self.close)
        return self._take_reports()

    def close(self) -> None:
        self._cleanup.close()

    def _forget_event_loop(self) -> None:
        """Drop the event loop, since a traceback or a callback may keep this host, and so the shared memory."""
        self._turns.close()
        del self._event_loop

    def _work_until_a_report(self) -> None:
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
            yield self.processes[0], self._reports.pop(0)


def open_host(
    event_loops: Sequence[EventLoop], serial: bool, silence_limit: float, transport: Transport | None = None
) -> Host:
    return SerialHost(event_loops[0]) if serial else ProcessHost(event_loops, silence_limit, transport)
