"""The base of everything that runs on a station: how it starts, works, signals others and stops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from sf_core.workers.messages import Command

if TYPE_CHECKING:
    from sf_core.processes.event_loop import EventLoop


class Worker:
    """Built and linked in the runner, then started where it runs. A signal only notes work; `work` does it."""

    def __init__(self, event_loop: "EventLoop") -> None:
        self.event_loop, self.timed = event_loop, event_loop.timed
        self.receivers: dict[
            str, tuple[str, int]
        ] = {}  # for each signal, the station that gets it and its address there
        self.cleanup = ExitStack()  # what `close` undoes
        event_loop.workers.append(self)

    def connect(self, signal: str, receiver: "Worker", handler: Callable[..., None]) -> None:
        self.receivers[signal] = receiver.event_loop.name, receiver.event_loop.register(handler)
        self.event_loop.peers.add(receiver.event_loop.name)
        receiver.event_loop.peers.add(self.event_loop.name)

    def emit(self, signal: str, *arguments: int) -> None:
        self.event_loop.deliver(*self.receivers[signal], arguments)

    def start(self) -> Iterator[str]:
        """Acquire resources, yielding a line of progress before each slow part."""
        yield from ()

    def on_connected(self, signals: Collection[str]) -> None:
        """These signals now reach a new process, which has heard none that were sent before."""

    def work(self) -> bool:
        """Do a bounded piece of what is pending. Returns whether more can be done without a new signal."""
        return False

    def handle_command(self, command: Command) -> None:
        pass

    def save_work(self) -> None:
        """Called when the station stops, even after a failure."""

    def close(self) -> None:
        """Release resources, however far `start` came."""
        self.cleanup.close()
