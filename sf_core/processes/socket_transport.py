"""The default transport: a socket for each pair of processes. Nothing is shared, so a kill blocks nobody."""

import selectors
import socket
from collections.abc import Callable, Collection

from sf_core.processes.channel import Channel
from sf_core.processes.messages import Connect
from sf_core.processes.transport import Endpoint, Receiver, Transport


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
        pass  # the runner keeps no end of its processes' sockets


class SocketEndpoint(Endpoint):
    """Waits on the sockets to all its peers and to the runner at once."""

    def open(self, receiver: Receiver, runner: Channel, while_blocked: Callable[[], None]) -> None:
        self._receiver, self._runner = receiver, runner
        self._channels: dict[str, Channel] = {}
        self._congested: set[Channel] = set()  # those that may hold signals for which there was no room
        self._selector = selectors.DefaultSelector()
        self._selector.register(runner, selectors.EVENT_READ, runner)

    def send(self, peer: str, address: int, arguments: tuple[int, ...]) -> None:
        if channel := self._channels.get(peer):  # otherwise the sender repeats it once they are connected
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
        channel = self._channels[peer] = Channel(self._runner.attachments.popleft())
        self._selector.register(channel, selectors.EVENT_READ, channel)

    def close(self) -> None:
        self._selector.close()
