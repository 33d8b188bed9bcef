"""The base class of the workers: how each starts, works, signals others and stops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from sf_core.processes.messages import Command, Reporter
from sf_core.processes.timing import Stopwatch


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
        self.event_loop, self.timed = event_loop, event_loop.timed
        self.receivers: dict[str, tuple[str, int]] = {}  # by signal: the receiver's event loop, and its address there
        self.cleanup = ExitStack()  # what `close` undoes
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
