"""The program that imports PyTorch once, and then forks a process for each request. `spawning.py` is its client.

A request is a byte and two descriptors. Down the first, a pipe, go the new process's id and later its exit status. The
second is a socket from which that process reads its work, and whose other end closes when the client is gone.

The byte may name further modules that the process needs. The request is then passed on to a branch, which is a fork of
this server that has imported those too. So this one stays fit for every later run.
"""

import contextlib
import gc
import importlib
import io
import os
import pickle
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

NUMBER = struct.Struct("q")
PLAIN = b"?"
WITH_JAX = b"j"
WITH_RUNNER = b"r"
MODULES = {
    PLAIN: ("sf_core.workers.env_probe", "sf_core.training.wiring", "sf_core.evaluation.worker", "sf_core.ppo.ppo"),
    WITH_JAX: ("jax",),
    WITH_RUNNER: ("sf_core.launch.train", "sf_core.evaluation.periodic", "sf_core.tuning.trial"),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._descriptors = descriptors

    def persistent_load(self, index: Any) -> int:
        return self._descriptors[index]


def main(control: socket.socket) -> NoReturn:
    """Import, and serve requests on `control`. Each child that is forked goes on to do its work."""
    control.set_inheritable(False)
    _preload(MODULES[PLAIN])
    os.chdir(os.sep)  # It may outlast its first client's folder.
    _work(_Server(control).serve())


def send_request(control: socket.socket, request: bytes, descriptors: list[int]) -> bool:
    """Send a request, and return whether the server has taken it. One without descriptors only starts a branch."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(control, [request], descriptors)
        # On macOS, a descriptor is lost if its sender closes it before it is received.
        return not descriptors or bool(control.recv(1))
    return False


def _preload(modules: Iterable[str]) -> None:
    gc.disable()  # A collection would find nothing among the imports.
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # A child's collections would write to these objects, and so copy the pages that hold them.
        gc.enable()


class _Server:
    """Forks a child for each request on `control`."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._statuses: dict[int, int] = {}  # Each child has a pipe.
        self._branches: dict[bytes, tuple[int, socket.socket]] = {}  # Each has a process id and a control socket.
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)

    def serve(self) -> socket.socket:
        """It returns only in a child, with that child's socket."""
        while True:
            ready = wait([self._control.fileno(), self._woken])
            if self._woken in ready:
                os.read(self._woken, 1 << 12)
                self._report_exits()
            if self._control.fileno() not in ready:
                continue
            request, descriptors = self._next_request()
            link = self._fork_child(*descriptors) if request == PLAIN else self._pass_on(request, descriptors)
            if link:
                return link

    def _next_request(self) -> tuple[bytes, list[int]]:
        with contextlib.suppress(ConnectionError):
            request, descriptors, *_ = socket.recv_fds(self._control, 1, 2)
            if descriptors:
                self._control.send(request)
            if request:
                return request, descriptors
        os._exit(0)  # Every client is gone. It has nothing to save, and unloading PyTorch takes time.

    def _fork_child(self, status: int, link: int) -> socket.socket | None:
        if not (pid := self._fork([status])):
            return socket.socket(fileno=link)
        self._statuses[pid] = status
        _tell(status, pid)
        os.close(link)
        return None

    def _pass_on(self, request: bytes, descriptors: list[int]) -> socket.socket | None:
        """Have a branch serve the request. If that has just died, the client finds no process, and asks again."""
        if request not in self._branches:
            ours, theirs = socket.socketpair()
            if not (pid := self._fork(descriptors)):
                ours.close()
                with contextlib.suppress(Exception):  # A process that needs them will say what is wrong.
                    _preload(MODULES[request])
                return _Server(theirs).serve()
            theirs.close()
            self._branches[request] = pid, ours
        pid, control = self._branches[request]
        if descriptors:
            os.kill(pid, signal.SIGCONT)  # A stopped branch would never answer.
            send_request(control, PLAIN, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _fork(self, unwanted: list[int]) -> int:
        """Fork, and leave the child none of this server's descriptors, nor those that are `unwanted`."""
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            controls = [control.detach() for _, control in (*self._branches.values(), (0, self._control))]
            for descriptor in (*controls, self._woken, self._wake, *self._statuses.values(), *unwanted):
                os.close(descriptor)
        return pid

    def _report_exits(self) -> None:
        while (self._statuses or self._branches) and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in self._statuses:
                _tell(status := self._statuses.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
                os.close(status)
            for request in [request for request, (pid, _) in self._branches.items() if pid == ended[0]]:
                self._branches.pop(request)[1].close()


def _tell(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, NUMBER.pack(number))


def _work(link: socket.socket) -> NoReturn:
    """Do a child's work, and exit at once with the status that it returns. With `sys.exit`, Python cleans up first."""
    status = 1
    try:
        function, arguments = _receive_work(link)
        status = function(link, *arguments) or 0
    except (EOFError, ConnectionError):  # The client is gone.
        pass
    except Exception:
        traceback.print_exc()
    os._exit(status)


def _receive_work(link: socket.socket) -> tuple[Callable[..., int | None], tuple[Any, ...]]:
    link.set_inheritable(False)
    with Connection(os.dup(link.fileno())) as connection:
        folder, sys.path[:], sys.argv[:], environment, cpus, count, work = connection.recv()
        descriptors = [number for _ in range(count) for number in socket.recv_fds(link, 1, 1)[1]]
        connection.send_bytes(b"")  # The client may close its copies now.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for stream, descriptor in enumerate(descriptors[-2:], 1):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))  # type: ignore[union-attr]
    if cpus:
        os.sched_setaffinity(0, cpus)
    os.chdir(folder)
    importlib.invalidate_caches()  # The client may have written modules since the server looked.
    os.environ.clear()
    os.environ.update(environment)
    return _Unpickler(work, descriptors).load()
