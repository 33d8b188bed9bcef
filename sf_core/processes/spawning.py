"""Starting processes quickly and cleanly. This module imports no PyTorch, so it can act before the runner does.

Children are forked from a server that has imported PyTorch and run none of it: they start in milliseconds and share
those pages, yet inherit no threads and no CUDA state from the user's process, and never run the user's script again.
A command leaves its server idle for the next one, which then starts at once.

The server is our own because multiprocessing's belongs to the whole process: it would fix the user's start method, pass
our signal mask to their children, and refuse to work inside one of their pools.
"""

import atexit
import contextlib
import dataclasses
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from sf_core.errors import RunError
from sf_core.process_state import working_directory
from sf_core.processes.fork_server import NUMBER, PLAIN, WITH_JAX, send_request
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

    def send_signal(self, number: int) -> None:
        if self.poll() in (None, UNKNOWN_STATUS):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> int:
        """Wait for the child to end, release it, and return its exit status."""
        status = self.poll(None)
        assert status is not None
        self.close()
        return status

    def close(self) -> None:
        self.link.close()
        os.close(self._status)

    def _read_number(self) -> int | None:
        data = os.read(self._status, NUMBER.size)
        return NUMBER.unpack(data)[0] if data else None


class _ForkServer:
    """A handle on the server process that forks the children. With `control`, that is another process's server."""

    def __init__(self, control: socket.socket | None = None) -> None:
        self.owner = os.getpid()
        self.request = PLAIN  # This says what the children have imported, unless they ask for something else.
        self.surroundings: object = None  # These were the caller's when the server became idle.
        self._program: subprocess.Popen[bytes] | None = None
        self.control = control or self._start()

    def fork(self, request: bytes) -> Process | None:
        """Fork a child, or return None on failure. If the server has died, it is restarted once."""
        # A request is lost if the server's branch has just died. The second one starts another branch.
        if process := self._ask_for_a_process(request) or self._ask_for_a_process(request):
            return process
        self.close()
        self.control = self._start()
        return self._ask_for_a_process(request)

    def _ask_for_a_process(self, request: bytes) -> Process | None:
        if self._program:
            self._program.send_signal(signal.SIGCONT)  # A stopped server would never answer.
        (link, their_link) = _socket_pair()
        (status, their_status) = os.pipe()
        with their_link, os.fdopen(their_status, "wb"):
            send_request(self.control, request, [their_status, their_link.fileno()])
        if (process := Process(link, status)).pid:
            return process
        process.close()
        return None

    def close(self) -> None:
        self.control.close()
        if self._program and self.owner == os.getpid():
            self._program.kill()
            self._program.wait()

    def _start(self) -> socket.socket:
        ours, theirs = _socket_pair()
        with theirs:
            self._program = _launch(theirs)
        return ours


_server: ContextVar[_ForkServer | None] = ContextVar("fork_server", default=None)
_idle: list[_ForkServer] = []  # A list, because taking from it and adding to it are safe between threads.


@contextlib.contextmanager
def fork_server(borrowed: int | None = None) -> Iterator[None]:
    """Have a server fork this thread's child processes during the block. A nested call reuses the running server.

    It is a parent's, which `borrowed` leads to, or the idle one, or else a new one. That imports PyTorch in parallel
    with the caller.
    """
    if server := _current_server():
        request = server.request
        try:
            yield
        finally:
            server.request = request
        return
    if not HAS_FORK_SERVER:
        yield
        return
    server = _take_idle_server() or _ForkServer(None if borrowed is None else socket.socket(fileno=borrowed))
    token = _server.set(server)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):  # It may be in the middle of a request.
        server.close()
        raise
    finally:
        _server.reset(token)
        _make_idle(server)


def _take_idle_server() -> _ForkServer | None:
    """Take the idle server, unless a new one would inherit something else from this process."""
    with contextlib.suppress(IndexError):
        if (server := _idle.pop()).surroundings == _surroundings():
            return server
        server.close()
    return None


def _make_idle(server: _ForkServer) -> None:
    server.request = PLAIN
    server.surroundings = _surroundings()
    if server.control.fileno() >= 0:
        close_idle_server()
        _idle.append(server)


@atexit.register
def close_idle_server() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle.pop().close()


if HAS_FORK_SERVER:  # A forked copy of the caller would keep the server alive.
    os.register_at_fork(after_in_child=close_idle_server)


def _surroundings() -> tuple[object, ...]:
    """Return what a server inherits once and for all. Libraries read environment variables as they are imported."""
    import resource

    os.umask(umask := os.umask(0o077))
    kinds = (kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_") and "FILE" not in name)
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    return dict(os.environ), umask, list(map(resource.getrlimit, kinds)), priority, os.geteuid(), os.getegid()


def lend_server() -> Descriptor:
    """Return what a child passes to `fork_server`, to have its own children forked by this thread's server."""
    server = _current_server()
    assert server, "Only a running server can be lent."
    return Descriptor(server.control.fileno())


def share_jax() -> None:
    """Have the later children of this block share the time and memory of importing JAX, which starts none of it."""
    if server := _current_server():
        server.request = WITH_JAX
        send_request(server.control, WITH_JAX, [])


@dataclasses.dataclass(frozen=True)
class Start:
    """How a child differs from the usual one."""

    request: bytes | None = None  # It names what the child needs imported.
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)  # These are added to its environment.
    output: int | None = None  # This descriptor gets its standard output and error, in place of this process's.


def start_process(name: str, function: Callable[..., int | None], *arguments: Any, how: Start = Start()) -> Process:
    """Start a child process that calls `function(link, *arguments)`, with stop signals blocked, and exits with that.

    `link` is a socket that reaches end-of-file when this process is gone. The child gets its own copy of each
    `Descriptor` among the arguments. It has this thread's folder, environment, console and CPUs.
    """
    work = io.BytesIO()
    pickler = _Pickler(work)
    pickler.dump((function, arguments))
    server = _current_server()
    assert server, "Processes are started only inside `fork_server`."
    process = server.fork(how.request or server.request)
    if not process:
        raise RunError(f"The {name} could not be started: the process that forks it has died. See its output above.")
    descriptors = [*pickler.descriptors, *((1, 2) if how.output is None else (how.output, how.output))]
    environment = {**HUGE_PAGES, **os.environ, **how.variables}
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    # If it is killed meanwhile, that shows as any later death does.
    with Connection(os.dup(process.link.fileno())) as connection, contextlib.suppress(EOFError, ConnectionError):
        folder = _folder_for_children()
        connection.send((folder, sys.path, sys.argv, environment, cpus, len(descriptors), work.getvalue()))
        for descriptor in descriptors:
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
