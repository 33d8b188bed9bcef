"""Messages between two processes, over a socket that only they hold. It has no lock, so a kill blocks nobody."""

import array
import pickle
import socket
import struct
from collections import deque
from typing import Any

_LENGTH = struct.Struct("I")
_READ_BYTES = 1 << 16
_DESCRIPTOR_BYTES = 128  # room for the few that one read can bring


class Channel:
    """Receiving never waits, even for the rest of a message. Sending waits for room only if `patient`."""

    def __init__(self, end: socket.socket, patient: bool = False) -> None:
        end.setblocking(True)
        end.set_inheritable(False)
        self.ended = False  # whether the other process has gone, and all that it sent has been read
        self.attachments: deque[socket.socket] = deque()  # in the order of their messages
        self._socket, self._sending = end, 0 if patient else socket.MSG_DONTWAIT
        self._received = bytearray()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, attachment: socket.socket | None = None) -> None:
        """The attachment passes to the other process, and is closed in this one."""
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
                sent = self._socket.sendmsg([data], rights, self._sending)
            except BlockingIOError:
                return False
            except ConnectionError:  # `receive` notices
                sent = len(data)
            if attachment:
                attachment.close()
            self._unsent[0] = data[sent:], None
            if sent == len(data):
                self._unsent.popleft()
        return True

    def receive(self) -> list[Any]:
        """The whole messages among one read's worth, so that a talkative peer starves no other."""
        try:
            data, rights, *_ = self._socket.recvmsg(_READ_BYTES, _DESCRIPTOR_BYTES, socket.MSG_DONTWAIT)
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
        for end in filter(None, (self._socket, *self.attachments, *(attachment for _, attachment in self._unsent))):
            end.close()
        self._unsent.clear()
