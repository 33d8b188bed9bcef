"""The program that imports PyTorch once, and then forks a process for each request. `spawning.py` is its client.

A request is two descriptors. Down the first, a pipe, go the new process's id and later its exit status. The second is a
socket from which that process reads its work, and whose other end closes when the client is gone.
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
IMPORT_JAX = b"j"  # This request forks nothing.
PRELOADED = ("sf_core.processes.child", "sf_core.workers.env_probe", "sf_core.training.wiring")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._descriptors = descriptors

    def persistent_load(self, index: Any) -> int:
        return self._descriptors[index]


def main(control: socket.socket) -> NoReturn:
    """Import, and serve requests on `control`. Each child that is forked goes on to do its work."""
    control.set_inheritable(False)
    _preload(PRELOADED)
    _work(_serve(control))


def _preload(modules: Iterable[str]) -> None:
    gc.disable()  # A collection would find nothing among the imports.
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()  # A child's collections would write to these objects, and so copy the pages that hold them.
        gc.enable()


def _serve(control: socket.socket) -> socket.socket:
    """Fork a child for each request. It returns only in a child, with that child's socket."""
    statuses: dict[int, int] = {}  # Each child has a pipe.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    while True:
        ready = wait([control.fileno(), woken])
        if woken in ready:
            os.read(woken, 1 << 12)
        while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            _tell(status := statuses.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
            os.close(status)
        if control.fileno() in ready:
            request, descriptors, *_ = socket.recv_fds(control, 1, 2)
            if not request:
                os._exit(0)  # It has nothing to save, and unloading PyTorch takes time.
            if request == IMPORT_JAX:
                with contextlib.suppress(Exception):  # A process that needs it will say what is wrong.
                    _preload(["jax"])
                continue
            status, link = descriptors
            with contextlib.suppress(ConnectionError):
                control.send(request)
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for descriptor in (control.detach(), woken, wake, status, *statuses.values()):
                    os.close(descriptor)
                return socket.socket(fileno=link)
            statuses[pid] = status
            _tell(status, pid)
            os.close(link)


def _tell(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, NUMBER.pack(number))


def _work(link: socket.socket) -> NoReturn:
    status = 1
    try:
        function, arguments = _receive_work(link)
        function(link, *arguments)
        status = 0
    except (EOFError, ConnectionError):  # The client is gone.
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _receive_work(link: socket.socket) -> tuple[Callable[..., None], tuple[Any, ...]]:
    link.set_inheritable(False)
    with Connection(os.dup(link.fileno())) as connection:
        folder, sys.path[:], sys.argv[:], environment, count, work = connection.recv()
        descriptors = [number for _ in range(count) for number in socket.recv_fds(link, 1, 1)[1]]
        connection.send_bytes(b"")  # The client may close its copies now.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return _Unpickler(work, descriptors).load()
