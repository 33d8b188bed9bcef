"""Pickled messages between two processes, over a socket that only they hold."""

import array
import pickle
import select
import socket
import struct
import sys
from collections import deque
from typing import Any

KEEPS_ATTACHMENTS = sys.platform == "darwin"  # where one that its sender closes too soon is lost
_LENGTH = struct.Struct("I")
_READ_BYTES = 1 << 16
_DESCRIPTOR_BYTES = 128  # room for the few that one read can bring


class Channel:
    """One end of such a socket. Receiving never waits, and sending waits for room only if `blocking`."""

    def __init__(self, end: socket.socket, blocking: bool = False) -> None:
        end.setblocking(False)  # macOS ignores MSG_DONTWAIT when it sends
        end.set_inheritable(False)
        self.ended = False  # whether the other process has gone, and all that it sent has been read
        self.attachments: deque[socket.socket] = deque()  # in the order of their messages
        self._socket, self._blocking = end, blocking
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
            data, rights = b"", []
        self.ended = not data
        self._received += data
        for *_, descriptors in rights:
            self.attachments += (socket.socket(fileno=number) for number in array.array("i", descriptors))

        messages, start = [], 0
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
