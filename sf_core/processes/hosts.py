"""Where event loops run: in a child process each, or all in this one. Either way the runner sees the same reports."""

import contextlib
import logging
import os
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

from sf_core.envs.batch import NO_ENV
from sf_core.envs.seeds import restoring_global_generators
from sf_core.errors import UsageError
from sf_core.models.devices import limited_to
from sf_core.processes.child import kill_with_descendants, serve
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.messages import (
    Command,
    Connected,
    Failed,
    Finished,
    Heartbeat,
    ProcessId,
    Report,
    Role,
    Stop,
    describe_failure,
)
from sf_core.processes.sockets import Channel, Endpoint, SocketTransport, Transport
from sf_core.processes.spawning import HAS_FORK_SERVER, UNKNOWN_STATUS, start_process
from sf_core.sampling.shared_arrays import Descriptor
from sf_core.stopping import SecondInterrupt

log = logging.getLogger(__name__)


CLOSING_SECONDS = 1.0  # A process that has reported its failure gets this long to close its envs.
STACK_SECONDS = 0.3
STARTING_FACTOR = 10  # A silence may be this many times as long at the start, since a simulator can take minutes.
MOST_LAST_READS = 100  # What a dead process left unread fits in far fewer reads.

POLL_SECONDS = 0.1
SHORTEST_POLL_SECONDS = 0.02  # Each wake-up takes a CPU from a worker, so reports are read several at a time.
POLLING_SHARE = 0.02  # Yet short work is not held up for longer than this share of its time.
LONGEST_POLL_SECONDS = 1.0  # After a longer gap the whole job may have been suspended, which is nobody's silence.

Reports = Iterator[tuple[ProcessId, Report]]  # Each report comes with its sender.


class ChildHandle:
    """Starts a process that runs `event_loop`, and watches it."""

    def __init__(self, event_loop: EventLoop, endpoint: Endpoint) -> None:
        self.gone = False
        self.has_started = False
        self._event_loop = event_loop
        self._silent_for = 0.0
        self._failed = False
        self._finished = False
        event_loop.busy_env[0] = NO_ENV  # It is cleared here, since the process may die before it could do so itself.
        # A stack is written a word at a time, which would soon fill a socket and hold up a crashing process.
        (ours, theirs) = socket.socketpair()
        (self._stacks, their_stacks) = os.pipe()
        self.channel = Channel(ours)
        try:
            self._process = start_process(
                event_loop.name, serve, event_loop, endpoint, Descriptor(theirs.fileno()), Descriptor(their_stacks)
            )
        except BaseException:
            self._close_ends()
            raise
        finally:
            theirs.close()
            os.close(their_stacks)
        self._pid = self._process.pid
        log.debug("Started the %s as process %s", event_loop.name, self._pid)

    def poll(self, seconds_passed: float, silence_limit: float) -> list[Report]:
        """Return its new reports, with one `Failed` for whatever ends it, be that an error, a death or a silence."""
        # This is read first, so that all that the process said has arrived.
        exited = self._process.poll() not in (None, UNKNOWN_STATUS)
        self.channel.flush()
        reports = self.channel.receive()
        for _ in range(MOST_LAST_READS if exited else 0):
            reports += self.channel.receive()
        self._silent_for = 0.0 if reports else self._silent_for + seconds_passed
        self._finished |= any(isinstance(report, Finished) for report in reports)
        self.has_started |= any(isinstance(report, Heartbeat) and report.starting is None for report in reports)
        silence_limit *= 1 if self.has_started else STARTING_FACTOR
        if exited or self.channel.ended:
            self.gone = True
            if not self._finished:
                reports.append(Failed(self._describe_exit()))
        elif self._silent_for > silence_limit:
            self.gone = True
            reports.append(Failed(self._describe_silence(silence_limit)))

        kept = []
        for report in reports:
            if isinstance(report, Connected):
                self.channel.close_delivered()
            fatal = isinstance(report, Failed) and report.kind != "recovered"
            if not (fatal and self._failed):
                kept.append(report)
            self._failed |= fatal
        return kept

    def let_it_close(self) -> None:
        """Give a process that has reported its failure a moment to exit by itself."""
        self._process.poll(0 if self.gone else CLOSING_SECONDS)

    def discard(self) -> None:
        """Kill it and all that it started, and release its descriptors."""
        self._process.send_signal(signal.SIGKILL)
        kill_with_descendants(self._pid)  # Simulators outlive the process that started them.
        self._process.poll(1.0)
        self._process.close()
        self._close_ends()

    def _close_ends(self) -> None:
        self.channel.close()
        os.close(self._stacks)

    def _describe_exit(self) -> str:
        code = self._process.poll(1.0)
        if code is None or code == UNKNOWN_STATUS:
            return f"died{self._where()}.{self._stack()}"
        if code >= 0:
            return f"exited with status {code}{self._where()}."
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        hint = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
        return f"was killed by {name}{self._where()}.{hint}{self._stack()}"

    def _describe_silence(self, limit: float) -> str:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
            os.kill(self._pid, signal.SIGCONT)  # A stopped process could not answer.
        if wait([self._stacks], STACK_SECONDS):
            time.sleep(0.05)  # It writes a word at a time.
        return (
            f"sent no heartbeat for {limit:g} s{self._where()}. "
            f"If it was only slow, raise --heartbeat_reporting_interval.{self._stack()}"
        )

    def _where(self) -> str:
        return "" if (env := self._event_loop.busy_env[0]) == NO_ENV else f", in env {env}"

    def _stack(self) -> str:
        text = os.read(self._stacks, 1 << 16).decode(errors="replace") if wait([self._stacks], 0) else ""
        return "\n" + text.partition("Extension modules:")[0].strip() if text else ""


class Host(ABC):
    """Runs event loops for the runner, and passes reports and commands between them."""

    processes: list[ProcessId]

    @abstractmethod
    def poll(self) -> Reports:
        """Yield what has been reported, after waiting briefly. A death or a silence comes as `Failed`."""

    @abstractmethod
    def send(self, process: ProcessId, command: Command) -> None: ...

    @abstractmethod
    def stop(self, seconds: float) -> Reports:
        """Stop every event loop in good order. Each gets `seconds`, but a learner that has started gets no limit."""

    @abstractmethod
    def close(self) -> None:
        """Leave nothing running."""


class ProcessHost(Host):
    """Runs each event loop in a child process. One that reports nothing for `silence_limit` seconds has hung."""

    def __init__(
        self, event_loops: Sequence[EventLoop], silence_limit: float, transport: Transport | None = None
    ) -> None:
        if not HAS_FORK_SERVER:
            raise UsageError(
                "This system cannot fork, or pass sockets between processes. Use WSL, or add --serial_mode=True."
            )
        self._event_loops = {event_loop.id: event_loop for event_loop in event_loops}
        self.processes = list(self._event_loops)
        self.transport = transport or SocketTransport()
        self._silence_limit = silence_limit
        self._children: dict[ProcessId, ChildHandle] = {}
        try:
            for event_loop in event_loops:
                self._start(event_loop)
        except BaseException:
            self.close()
            raise
        self._began = self._polled_at = time.monotonic()

    def poll(self) -> Reports:
        shortest = min(SHORTEST_POLL_SECONDS, POLLING_SHARE * (self._polled_at - self._began))
        time.sleep(max(0.0, self._polled_at + shortest - time.monotonic()))
        wait([child.channel.fileno() for child in self._children.values()], POLL_SECONDS)
        before = self._polled_at
        self._polled_at = time.monotonic()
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

    def stop(self, seconds: float) -> Reports:
        deadline = time.monotonic() + seconds
        for process in self._children:
            self.send(process, Stop())
        while self._children:
            yield from self.poll()
            for process, child in list(self._children.items()):
                if time.monotonic() > deadline and not (process.role is Role.LEARNER and child.has_started):
                    log.warning("Killed the %s, which did not stop in time.", process)
                    self._children.pop(process).discard()

    def close(self) -> None:
        while self._children:
            self._children.popitem()[1].discard()
        # A traceback or a callback may keep this host, which must not keep the shared memory.
        self._event_loops.clear()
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

    def stop(self, seconds: float) -> Reports:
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
        except BaseException as error:  # The user's code may call sys.exit.
            self._reports.append(describe_failure(error))

    def _take_reports(self) -> Reports:
        while self._reports:
            yield self.processes[0], self._reports.pop(0)


def open_host(
    event_loops: Sequence[EventLoop], serial: bool, silence_limit: float, transport: Transport | None = None
) -> Host:
    return SerialHost(event_loops[0]) if serial else ProcessHost(event_loops, silence_limit, transport)
