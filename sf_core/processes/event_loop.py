"""The event loop that runs one process's workers, their base class, and timing their work."""

import math
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from sf_core.errors import RunError, UsageError
from sf_core.processes.machine import release_freed_memory
from sf_core.processes.messages import Command, Connect, Connected, Finished, Heartbeat, ProcessId, Reporter, Stop
from sf_core.processes.sockets import Channel, Endpoint
from sf_core.sampling.shared_arrays import SharedArrays

# The activities that the search for a bottleneck knows. Workers time others too.
STARTING = "starting"
WAITING = "waiting"
YIELDING = "lending its CPU to the learner"
STEPPING = "stepping envs"
ACTING = "choosing actions"
LEARNING = "learning"
SYNCING = "waiting for the other ranks"

HEARTBEAT_SECONDS = 0.5
IDLE_SECONDS = 0.05
TURN_SECONDS = 0.001  # Looking for signals is a system call, which would slow the steps of a fast env.
FINISHING_SECONDS = 2.0  # Long work may go on for this long after a stop.


class Stopwatch:
    """Adds up wall time by activity: `with stopwatch("activity")`. Every step uses it, so it is no generator."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running: list[tuple[str, float]] = []

    def __call__(self, activity: str) -> "Stopwatch":
        self._running.append((activity, time.perf_counter()))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        activity, started = self._running.pop()
        self.seconds[activity] += time.perf_counter() - started


class Timer:
    """Calls `action` from `tick`, once every `interval` seconds. With an interval of 0 or less, it never does."""

    def __init__(self, interval: float, action: Callable[[], None]) -> None:
        self._interval = interval
        self._action = action
        self._fired_at = time.monotonic()

    def tick(self) -> None:
        if 0 < self._interval <= (now := time.monotonic()) - self._fired_at:
            self._fired_at = now
            self._action()


class EventLoop:
    """Passes signals and commands to its workers, and lets each work in turn.

    Workers on one loop call each other's handlers directly. The runner keeps each loop as it was wired, so a process
    that dies is replaced by starting its loop again.
    """

    def __init__(self, id: ProcessId, threads: int = 1, cpus: tuple[int, ...] | None = None, niceness: int = 0) -> None:
        self.id = id
        self.name = str(id)
        self.threads = threads
        self.cpus = cpus
        self.niceness = niceness
        self.workers: list[Worker] = []
        self.peers: set[str] = set()  # It exchanges signals with these other loops.
        self.restarts = 0  # Workers vary their seeds by this, so that a replacement does not replay a fault.
        self.timed = Stopwatch()
        self._shared = SharedArrays({"busy_env": ((1,), np.int64)})
        self._handlers: list[Callable[..., None]] = []
        self._commands: deque[Command] = deque()
        self._has_work = True  # A worker may have some from the start.
        self._next_heartbeat = 0.0
        self._stopped_at = math.inf

    @property
    def busy_env(self) -> np.ndarray:
        """The index of the env that is being called, [1]. It is shared, so the runner can name one that hung."""
        return self._shared["busy_env"]

    @property
    def has_own_process(self) -> bool:
        return self._runner is not None

    @property
    def stopping(self) -> bool:
        return self._stopped_at < math.inf

    def register(self, handler: Callable[..., None]) -> int:
        """Add a signal's handler, and return its address."""
        self._handlers.append(handler)
        return len(self._handlers) - 1

    def attach(self, report: Reporter, endpoint: Endpoint, runner: Channel | None = None) -> None:
        """Give it its connections, in the process where it will run. `report` sends a message to the runner."""
        self.report = report
        self._endpoint = endpoint
        self._runner = runner

    def run(self) -> Generator[None, None, None]:
        """Start the workers and run them, yielding between turns for as long as the caller goes on."""
        with self.timed(STARTING):
            for worker in self.workers:
                for progress in worker.start():
                    self.report(Heartbeat(progress))
                    self._endpoint.poll(0)
                    self._follow_commands()
                    yield

        release_freed_memory()
        while True:
            self.beat_if_due()
            if self._has_work or self._commands:
                self._endpoint.poll(0)
            else:
                with self.timed(WAITING):
                    self._endpoint.poll(IDLE_SECONDS)
            self._follow_commands()
            yield
            self._work()

    def deliver(self, peer: str, address: int, arguments: tuple[int, ...]) -> None:
        """Send a signal to a handler of this loop or of another."""
        if peer == self.name:
            self._handlers[address](*arguments)
            self._has_work = True
        else:
            self._endpoint.send(peer, address, arguments)

    def on_signal(self, address: int, arguments: tuple[int, ...]) -> None:
        self._handlers[address](*arguments)

    def read_commands(self) -> None:
        """Queue the runner's commands for the next turn. A stop, or the runner's death, counts at once."""
        assert self._runner is not None
        commands = self._runner.receive()
        self._commands += commands
        if self._runner.ended or Stop() in commands:
            self.stop()

    def beat_if_due(self) -> bool:
        """Send a heartbeat if one is due, and return whether it was."""
        if due := (now := time.monotonic()) >= self._next_heartbeat:
            self.report(Heartbeat(None, dict(self.timed.seconds)))
            self._next_heartbeat = now + HEARTBEAT_SECONDS
        return due

    def is_out_of_time(self) -> bool:
        """Whether long work must end, because of a stop. Such work calls this often, which keeps up the heartbeat."""
        if self.beat_if_due() and self.has_own_process:
            self._endpoint.flush()
            # Signals are not read, since a queue that blocked in mid-update would cost the last save.
            self.read_commands()
        return time.monotonic() - self._stopped_at > FINISHING_SECONDS

    def stop(self) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())

    def handle_command(self, command: Command) -> None:
        for worker in self.workers:
            worker.handle_command(command)

    def save_work(self) -> None:
        try:
            for worker in self.workers:
                worker.save_work()
        except (RunError, UsageError):
            raise
        except Exception as error:  # Unlike other faults while stopping, this one loses work.
            raise RunError(f"The last save failed:\n{''.join(traceback.format_exception(error)).rstrip()}") from error

    def close(self) -> None:
        with ExitStack() as closing:  # One worker's failure must not keep another's simulators running.
            closing.callback(self._endpoint.close)
            closing.callback(self.report, Finished(dict(self.timed.seconds)))
            for worker in self.workers:
                closing.callback(worker.close)

    def _work(self) -> None:
        """Let the workers work in turn, until they have nothing to do or it is time to look for signals."""
        until = time.monotonic() + TURN_SECONDS if self.has_own_process else -math.inf  # Serial runs must repeat.
        while True:
            self._has_work = False
            for worker in self.workers:
                if worker.work():
                    self._has_work = True
            if not self._has_work or self._commands or self.stopping or time.monotonic() > until:
                return

    def _follow_commands(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Connect):
                self._reconnect(command.peer)
            else:
                self.handle_command(command)

    def _reconnect(self, peer: str) -> None:
        self._endpoint.reconnect(peer)
        for worker in self.workers:
            worker.on_connected({signal for signal, (receiver, _) in worker.receivers.items() if receiver == peer})
        self.report(Connected())


class Loop(Protocol):
    """What a worker uses of its `EventLoop`, where each member is described."""

    name: str
    restarts: int
    peers: set[str]
    workers: list["Worker"]
    timed: Stopwatch
    report: Reporter

    @property
    def busy_env(self) -> np.ndarray: ...

    @property
    def has_own_process(self) -> bool: ...

    def register(self, handler: Callable[..., None]) -> int: ...

    def deliver(self, peer: str, address: int, arguments: tuple[int, ...]) -> None: ...

    def is_out_of_time(self) -> bool: ...


class Worker:
    """One part of the system, run by an event loop. It is built and connected in the runner, and started where it runs.

    A signal's handler only notes that there is work, and `work` does it.
    """

    def __init__(self, event_loop: Loop) -> None:
        self.event_loop = event_loop
        self.timed = event_loop.timed
        # It maps a signal to the receiver's event loop, and its address there.
        self.receivers: dict[str, tuple[str, int]] = {}
        self.cleanup = ExitStack()  # `close` undoes whatever is put on this.
        event_loop.workers.append(self)

    def connect(self, signal: str, receiver: "Worker", handler: Callable[..., None]) -> None:
        """Have `emit(signal, ...)` call `handler`, a method of `receiver`, whichever process that runs in."""
        self.receivers[signal] = receiver.event_loop.name, receiver.event_loop.register(handler)
        if receiver.event_loop is not self.event_loop:
            self.event_loop.peers.add(receiver.event_loop.name)
            receiver.event_loop.peers.add(self.event_loop.name)

    def emit(self, signal: str, *arguments: int) -> None:
        self.event_loop.deliver(*self.receivers[signal], arguments)

    def start(self) -> Iterator[str]:
        """Acquire resources, yielding a line of progress before each slow part."""
        yield from ()

    def on_connected(self, signals: Collection[str]) -> None:
        """Repeat what is still awaited. These signals now reach a new process, which has heard no earlier one."""

    def work(self) -> bool:
        """Do a bounded piece of what is pending. Returns whether more can be done without a new signal."""
        return False

    def handle_command(self, command: Command) -> None:
        """Carry out a command from the runner, if it is meant for this worker."""

    def save_work(self) -> None:
        """Save what must be kept. It is called when the event loop stops, even after a failure."""

    def close(self) -> None:
        """Release resources, however far `start` came."""
        self.cleanup.close()
