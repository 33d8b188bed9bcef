"""How processes talk: pickled messages over a socket, the interface of a transport, and the default transport.

A signal is the address of a handler and a few integers. Reports and commands are not signals: they use each process's
socket to the runner with any transport, so that the runner notices a death whatever state the transport is in.
"""

import array
import pickle
import select
import selectors
import socket
import struct
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

from sf_core.processes.messages import Connect

KEEPS_ATTACHMENTS = sys.platform == "darwin"  # There, an attachment is lost if its sender closes it too soon.
_LENGTH = struct.Struct("I")
_READ_BYTES = 1 << 16
_DESCRIPTOR_BYTES = 128  # This is room for the few descriptors that one read can bring.


class Channel:
    """One end of such a socket. Receiving never waits, and sending waits for room only if `blocking`."""

    def __init__(self, end: socket.socket, blocking: bool = False) -> None:
        end.setblocking(False)  # On macOS, a send ignores MSG_DONTWAIT.
        end.set_inheritable(False)
        self.ended = False  # It is true once the other process has gone, and all that it sent has been read.
        self.attachments: deque[socket.socket] = deque()  # These are in the order of their messages.
        self._socket = end
        self._blocking = blocking
        self._received = bytearray()
        self._on_their_way: deque[socket.socket] = deque()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, attachment: socket.socket | None = None) -> None:
        """Send a message, or queue it if there is no room. The attachment passes to the other process."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent.append((_LENGTH.pack(len(data)) + data, attachment))
        self.flush()

    def flush(self) -> bool:
        """Send what there was no room for earlier. Returns whether all has gone."""
        while self._unsent:
            data, attachment = self._unsent[0]
            rights = (
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [attachment.fileno()]))] if attachment else []
            )
            try:
                sent = self._socket.sendmsg([data], rights)
            except BlockingIOError:
                if not self._blocking:
                    return False
                self._wait_for_room()
                continue
            except ConnectionError:  # `receive` notices
                sent = len(data)
            if attachment and KEEPS_ATTACHMENTS:
                self._on_their_way.append(attachment)
            elif attachment:
                attachment.close()
            self._unsent[0] = data[sent:], None
            if sent == len(data):
                self._unsent.popleft()
        return True

    def close_delivered(self) -> None:
        """Close the oldest kept attachment, once the other process says that it has arrived."""
        if self._on_their_way:
            self._on_their_way.popleft().close()

    def _wait_for_room(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        poller.poll()

    def receive(self) -> list[Any]:
        """Return the messages that one read completes. One read, so that a busy peer starves no other."""
        try:
            data, rights, *_ = self._socket.recvmsg(_READ_BYTES, _DESCRIPTOR_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
            rights = []
        self.ended = not data
        self._received += data
        for *_, descriptors in rights:
            self.attachments += (socket.socket(fileno=number) for number in array.array("i", descriptors))

        messages = []
        start = 0
        while (body := start + _LENGTH.size) <= len(self._received):
            end = body + _LENGTH.unpack_from(self._received, start)[0]
            if end > len(self._received):
                break
            messages.append(pickle.loads(self._received[body:end]))
            start = end
        del self._received[:start]
        return messages

    def close(self) -> None:
        unsent = (attachment for _, attachment in self._unsent)
        for end in filter(None, (self._socket, *self.attachments, *self._on_their_way, *unsent)):
            end.close()
        self._unsent.clear()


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

    can_reconnect: bool  # If so, one process can be replaced while its peers go on.

    @abstractmethod
    def endpoint(self, name: str, peers: Collection[str]) -> Endpoint:
        """Make the endpoint to pass to a process as it starts."""

    @abstractmethod
    def connect(self, one: str, to_one: Channel, other: str, to_other: Channel) -> None:
        """Connect two peers that have both started, given the runner's socket to each."""

    @abstractmethod
    def close(self) -> None:
        """Release what the runner holds for its processes."""


class SocketTransport(Transport):
    """Makes a socket pair for two peers, and passes an end to each."""

    can_reconnect = True

    def endpoint(self, name: str, peers: Collection[str]) -> Endpoint:
        return SocketEndpoint()

    def connect(self, one: str, to_one: Channel, other: str, to_other: Channel) -> None:
        ones_end, others_end = socket.socketpair()
        to_one.send(Connect(other), ones_end)
        to_other.send(Connect(one), others_end)

    def close(self) -> None:
        pass  # The runner keeps no end of its processes' sockets.


class SocketEndpoint(Endpoint):
    """Waits on the sockets to all its peers and to the runner at once."""

    def open(self, receiver: Receiver, runner: Channel, while_blocked: Callable[[], None]) -> None:
        self._receiver = receiver
        self._runner = runner
        self._channels: dict[str, Channel] = {}
        self._congested: set[Channel] = set()  # These channels may hold signals for which there was no room.
        self._selector = selectors.DefaultSelector()
        self._selector.register(runner, selectors.EVENT_READ, runner)

    def send(self, peer: str, address: int, arguments: tuple[int, ...]) -> None:
        if channel := self._channels.get(peer):  # Otherwise the sender repeats it once they are connected.
            channel.send((address, arguments))
            self._congested.add(channel)

    def flush(self) -> None:
        if self._congested:
            self._congested = {channel for channel in self._congested if not channel.flush()}

    def poll(self, seconds: float) -> None:
        self.flush()
        for key, _ in self._selector.select(seconds):
            channel: Channel = key.data
            if channel is self._runner:
                self._receiver.read_commands()
            else:
                for address, arguments in channel.receive():
                    self._receiver.on_signal(address, arguments)
            if channel.ended:
                self._selector.unregister(channel)

    def reconnect(self, peer: str) -> None:
        if old := self._channels.get(peer):
            if not old.ended:
                self._selector.unregister(old)
            old.close()
        channel = Channel(self._runner.attachments.popleft())
        self._channels[peer] = channel
        self._selector.register(channel, selectors.EVENT_READ, channel)

    def close(self) -> None:
        self._selector.close()
