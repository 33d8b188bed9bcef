"""The base of everything that runs on a station: how it starts, works, signals others and stops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from sf_core.workers.messages import Command

if TYPE_CHECKING:
    from sf_core.processes.event_loop import Station


class Component:
    """Built and linked in the runner, then started where it runs. A signal only notes work; `work` does it."""

    def __init__(self, station: "Station") -> None:
        self.station, self.timed = station, station.timed
        self.links: dict[str, tuple[str, int]] = {}  # for each signal, the station that gets it and its address there
        self.cleanup = ExitStack()  # what `close` undoes
        station.components.append(self)

    def link(self, signal: str, receiver: "Component", handler: Callable[..., None]) -> None:
        self.links[signal] = receiver.station.name, receiver.station.register(handler)
        self.station.peers.add(receiver.station.name)
        receiver.station.peers.add(self.station.name)

    def send(self, signal: str, *arguments: int) -> None:
        self.station.deliver(*self.links[signal], arguments)

    def start(self) -> Iterator[str]:
        """Acquire resources, yielding a line of progress before each slow part."""
        yield from ()

    def on_connected(self, signals: Collection[str]) -> None:
        """These signals now reach a new process, which has heard none that were sent before."""

    def work(self) -> bool:
        """Do a bounded piece of what is pending. Returns whether more can be done without a new signal."""
        return False

    def obey(self, command: Command) -> None:
        pass

    def save_work(self) -> None:
        """Called when the station stops, even after a failure."""

    def close(self) -> None:
        """Release resources, however far `start` came."""
        self.cleanup.close()
