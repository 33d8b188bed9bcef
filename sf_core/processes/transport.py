"""The interface under the event loop that carries signals between processes.

A signal is the address of a handler and a few integers. Reports and commands are not signals: they use each process's
socket to the runner with any transport, so that the runner notices a death whatever state the transport is in.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Protocol

from sf_core.processes.channel import Channel


class Receiver(Protocol):
    """The event loop, as its endpoint sees it."""

    def on_signal(self, address: int, arguments: tuple[int, ...]) -> None: ...

    def read_commands(self) -> None:
        """Read the socket to the runner, without waiting."""


class Endpoint:
    """One process's end of a transport. This base class is that of serial mode, which has no other process."""

    def open(self, receiver: Receiver, runner: Channel, while_blocked: Callable[[], None]) -> None:
        """Start receiving, in the process that will use it.

        If `send` or `poll` is ever blocked by another process, another thread calls `while_blocked` repeatedly.
        """

    def send(self, peer: str, address: int, arguments: tuple[int, ...]) -> None:
        """Send a signal without waiting for room. Those to one peer arrive in order."""

    def flush(self) -> None:
        """Send the signals for which there was no room earlier, as `poll` does too."""

    def poll(self, seconds: float) -> None:
        """Pass the signals and commands that have arrived to the receiver, waiting up to `seconds` for the first."""
        if seconds:
            time.sleep(seconds)

    def reconnect(self, peer: str) -> None:
        """Carry out a `Connect` command from the transport. Signals that were on their way to or from it are lost."""

    def close(self) -> None:
        """Release what `open` acquired."""


class Transport(ABC):
    """The runner's end of a transport. It makes each process's endpoint, and connects them. Peers go by name."""

    can_reconnect: bool  # whether one process can be replaced while its peers go on

    @abstractmethod
    def endpoint(self, name: str, peers: Collection[str]) -> Endpoint:
        """Make the endpoint to pass to a process as it starts."""

    @abstractmethod
    def connect(self, one: str, to_one: Channel, other: str, to_other: Channel) -> None:
        """Connect two peers that have both started, given the runner's socket to each."""

    @abstractmethod
    def close(self) -> None:
        """Release what the runner holds for its processes."""
