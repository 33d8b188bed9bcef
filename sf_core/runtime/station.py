"""A station is an event loop and the components on it: a process's worth of work, wherever it is run."""

import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from signal_slot.signal_slot import EventLoop, EventLoopObject

from sf_core.errors import EnvFault, UsageError
from sf_core.runtime.cpus import release_freed_memory
from sf_core.runtime.messages import Command, Failed, Finished, Heartbeat, Reporter
from sf_core.runtime.time_report import STARTING, WAITING

HEARTBEAT_SECONDS = 0.5


class Stopwatch:
    """`with stopwatch("activity")` adds up wall time. It is on the path of every step, so it is no generator."""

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


class Component(EventLoopObject):
    """Built and connected in the runner, then started where it runs. Slots only note work; `work` does it."""

    report: Reporter
    timed: Stopwatch

    def __init__(self, loop: EventLoop, name: str) -> None:
        super().__init__(loop, name)
        self.has_news = False  # whether a neighbour has called one of its slots since it last worked
        self._neighbours: dict[str, tuple[Component, str]] = {}

    def link(self, signal: str, receiver: "Component", slot: Callable[..., None]) -> None:
        """A receiver on the same station is called directly: a trip through the queue can cost more than a step."""
        if receiver.event_loop is self.event_loop:
            self._neighbours[signal] = receiver, slot.__name__
        else:
            self.connect(signal, slot)

    def send(self, signal: str, *arguments: int) -> None:
        if signal in self._neighbours:
            receiver, slot = self._neighbours[signal]
            getattr(receiver, slot)(*arguments)
            receiver.has_news = True
        else:
            self.emit(signal, *arguments)

    def start(self) -> Iterator[str]:
        """Acquire resources, yielding a line of progress before each slow part."""
        yield from ()

    def work(self) -> bool:
        """Do a bounded piece of what is pending. Returns whether more can be done without a new signal."""
        return False

    def obey(self, command: Command) -> None:
        pass

    def save_work(self) -> None:
        """Called on an orderly stop; from another thread too, if the loop is stuck on a dead process's queue."""

    def close(self) -> None:
        """Release resources, however far `start` came."""


@dataclass
class Station:
    name: str
    serial: bool
    threads: int = 1
    cpus: tuple[int, ...] | None = None  # None: not pinned
    components: list[Component] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.loop = EventLoop(f"{self.name} loop", serial_mode=self.serial)
        self._timed = Stopwatch()

    def attach(self, report: Reporter) -> None:
        """The first thing done where the station will run."""
        self._report = report
        for component in self.components:
            component.report, component.timed = report, self._timed

    def run(self) -> Iterator[None]:
        """Start the components and serve them, yielding between turns for as long as the caller goes on."""
        with self._timed(STARTING):
            for component in self.components:
                for progress in component.start():
                    self._report(Heartbeat(progress))
                    yield

        release_freed_memory()
        busy, next_heartbeat = False, 0.0
        while True:
            if (now := time.monotonic()) >= next_heartbeat:
                self._report(Heartbeat(None, dict(self._timed.seconds)))
                next_heartbeat = now + HEARTBEAT_SECONDS
            yield
            busy = busy or any(component.has_news for component in self.components)
            if not busy or not self.loop.signal_queue.empty():
                with self._timed(WAITING):
                    self.loop.process_events()  # blocks for 50 ms at most
            busy = False
            for component in self.components:
                component.has_news = False
                busy |= component.work()

    def obey(self, command: Command) -> None:
        for component in self.components:
            component.obey(command)

    def save_work(self) -> None:
        for component in self.components:
            component.save_work()

    def close(self) -> None:
        with ExitStack() as closing:  # one component's failure must not keep another's simulators running
            closing.callback(self._report, Finished(dict(self._timed.seconds)))
            for component in self.components:
                closing.callback(component.close)


def describe_failure(error: BaseException) -> Failed:
    if isinstance(error, UsageError):
        return Failed(str(error), is_usage_error=True)
    if isinstance(error, EnvFault):
        return Failed(f"stopped. {error}")
    return Failed("failed:\n" + "".join(traceback.format_exception(error)).rstrip())
