"""Starting processes quickly and cleanly. This module imports no PyTorch, so it can act before the runner does.

Children are forked from a server that has imported PyTorch and run none of it: they start in milliseconds and share
those pages, yet inherit no threads and no CUDA state from the user's process, and never run the user's script again.

The server is our own because multiprocessing's belongs to the whole process: it would fix the user's start method, pass
our signal mask to their children, and refuse to work inside one of their pools.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from sf_core.errors import RunError
from sf_core.process_state import working_directory
from sf_core.processes.fork_server import IMPORT_JAX, NUMBER
from sf_core.sampling.shared_arrays import Descriptor
from sf_core.stopping import STOP_SIGNALS, blocking

HAS_FORK_SERVER = hasattr(os, "fork") and hasattr(socket, "SCM_RIGHTS")
UNKNOWN_STATUS = 255  # Every child seems to have exited with this, once the fork server is gone.
# A heap in huge pages spares address translations, which cost most in virtual machines. glibc reads this at launch.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
import socket, sf_core.processes.fork_server as server
server.main(socket.socket(fileno=int(sys.argv[1])))
"""


class Process:
    """A handle on a child of the fork server. When `link` closes, the child knows that this process is gone."""

    def __init__(self, link: socket.socket, status: int) -> None:
        self.link = link
        self._status = status
        self._exit_status: int | None = None
        self.pid = self._read_number() or 0

    def poll(self, seconds: float | None = 0) -> int | None:
        """Wait up to `seconds` for the child to end, and return its exit status or None.

        A signal gives a negative one.
        """
        if self._exit_status is None and wait([self._status], seconds):
            number = self._read_number()
            self._exit_status = UNKNOWN_STATUS if number is None else number
        return self._exit_status

    def kill(self) -> None:
        if self.poll() in (None, UNKNOWN_STATUS):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.link.close()
        os.close(self._status)

    def _read_number(self) -> int | None:
        data = os.read(self._status, NUMBER.size)
        return NUMBER.unpack(data)[0] if data else None


class _ForkServer:
    """A handle on the server process that forks the children."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._start()

    def fork(self) -> Process | None:
        """Fork a child, or return None on failure. If the server has died, it is restarted once."""
        if process := self._ask_for_a_process():
            return process
        self.close()
        self._start()
        return self._ask_for_a_process()

    def import_jax(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._control.send(IMPORT_JAX)

    def _ask_for_a_process(self) -> Process | None:
        self._program.send_signal(signal.SIGCONT)  # A stopped server would never answer.
        (link, their_link) = _socket_pair()
        (status, their_status) = os.pipe()
        with their_link, os.fdopen(their_status, "wb"), contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [b"?"], [their_status, their_link.fileno()])
            self._control.recv(1)  # On macOS, a descriptor is lost if its sender closes it before it is received.
        if (process := Process(link, status)).pid:
            return process
        process.close()
        return None

    def close(self) -> None:
        self._control.close()
        self._program.kill()
        self._program.wait()

    def _start(self) -> None:
        self._control, theirs = _socket_pair()
        with theirs:
            self._program = _launch(theirs)


_server: ContextVar[_ForkServer | None] = ContextVar("fork_server", default=None)


@contextlib.contextmanager
def fork_server() -> Iterator[None]:
    """Start a server that forks this thread's child processes during the block.

    It imports PyTorch in parallel with the caller. A nested call reuses the running server.
    """
    if _current_server() or not HAS_FORK_SERVER:
        yield
        return
    with contextlib.closing(_ForkServer()) as server:
        token = _server.set(server)
        try:
            yield
        finally:
            _server.reset(token)


def share_jax() -> None:
    """Have the fork server import JAX, which starts none of it, so that later children share that time and memory."""
    if server := _current_server():
        server.import_jax()


def start_process(name: str, function: Callable[..., None], *arguments: Any) -> Process:
    """Start a child process that calls `function(link, *arguments)`, with stop signals blocked.

    `link` is a socket that reaches end-of-file when this process is gone. The child gets its own copy of each
    `Descriptor` among the arguments.
    """
    work = io.BytesIO()
    pickler = _Pickler(work)
    pickler.dump((function, arguments))
    server = _current_server()
    assert server, "Processes are started only inside `fork_server`."
    process = server.fork()
    if not process:
        raise RunError(f"The {name} could not be started: the process that forks it has died. See its output above.")
    environment = HUGE_PAGES | dict(os.environ)
    # If it is killed meanwhile, that shows as any later death does.
    with Connection(os.dup(process.link.fileno())) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.send(
            (_folder_for_children(), sys.path, sys.argv, environment, len(pickler.descriptors), work.getvalue())
        )
        for descriptor in pickler.descriptors:
            socket.send_fds(process.link, [b"d"], [descriptor])
        connection.recv_bytes()
    return process


class _Pickler(pickle.Pickler):
    """Collects each `Descriptor` that it meets, to be sent over a socket beside the pickle."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Descriptor):
            return None
        self.descriptors.append(value)
        return len(self.descriptors) - 1


def _current_server() -> _ForkServer | None:
    """Return this thread's fork server, if any. A forked copy of the caller must not use its parent's."""
    server = _server.get()
    return server if server and server.owner == os.getpid() else None


def _folder_for_children() -> Path:
    """Return the working directory, or a stand-in if it was deleted during the run."""
    return working_directory() or Path(tempfile.gettempdir())


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # The caller may have set a default time-out.
    return pair


def _launch(end: socket.socket) -> "subprocess.Popen[bytes]":
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *options, "-c", _PROGRAM, str(end.fileno()), *map(str, sys.path)]
    with blocking(*STOP_SIGNALS):  # It reports the children's exits, so it must outlive a signal to our whole group.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[end.fileno()],
            env=HUGE_PAGES | dict(os.environ),
            cwd=_folder_for_children(),
        )
