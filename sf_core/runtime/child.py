"""The life of a child process: serve one station until the runner says stop, or is gone."""

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from collections import deque
from multiprocessing.connection import Connection

from sf_core.models.devices import limited_to
from sf_core.runtime.cpus import keep_freed_memory, pin_to
from sf_core.runtime.messages import Command, Logged, Report, Stop
from sf_core.runtime.spawning import HUGE_PAGES
from sf_core.runtime.station import Station, describe_failure

STUCK_SECONDS = 2.0  # after a stop, before the loop is taken to be stuck
ORPHAN_SECONDS = 5.0  # after the runner's death, before a stuck process ends itself


class Link(logging.Handler):
    """The child's end of the pipe. It listens on a thread, so it hears a stop even when the loop cannot."""

    def __init__(self, pipe: Connection, station: Station) -> None:
        super().__init__()
        self.commands: deque[Command] = deque()
        self.stopping = False
        self._pipe, self._station = pipe, station
        self._sending = threading.Lock()
        station.attach(self.send)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, report: Report) -> None:
        with self._sending, contextlib.suppress(OSError):  # the listener deals with a runner that is gone
            self._pipe.send(report)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Logged(record.levelno, record.getMessage()))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while not isinstance(command := self._pipe.recv(), Stop):
                self.commands.append(command)
        self.stopping = True
        time.sleep(STUCK_SECONDS)
        self._station.save_work()
        with contextlib.suppress(EOFError, OSError):
            while True:  # until the runner is gone
                self._pipe.recv()
        time.sleep(ORPHAN_SECONDS)
        kill_with_descendants(os.getpid())


def serve(station: Station, pipe: Connection, environment: dict[str, str]) -> None:
    _leave_signals_to_the_runner()
    os.environ.clear()
    os.environ.update(HUGE_PAGES | environment)  # the fork server's may be from an earlier run
    for library in ("OMP", "OPENBLAS", "MKL"):  # for what an env loads or starts later
        os.environ.setdefault(f"{library}_NUM_THREADS", str(station.threads))
    os.set_inheritable(pipe.fileno(), False)
    link = Link(pipe, station)
    logger = logging.getLogger("sf_core")
    logger.addHandler(link)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False

    try:
        with limited_to(station.threads), contextlib.closing(station):
            try:
                _work(station, link)
            except BaseException as error:  # reported before closing, which may hang or fail in its turn
                link.send(describe_failure(error))
    except Exception as error:
        link.send(describe_failure(error))
    sys.stdout.flush()
    os._exit(0)  # a thread that an env left running must not hold the process


def _work(station: Station, link: Link) -> None:
    keep_freed_memory()
    if station.cpus:
        pin_to(station.cpus)
    for _ in station.run():
        stopping = link.stopping  # read first, so that no command sent before the stop is missed
        while link.commands:
            station.obey(link.commands.popleft())
        if stopping:
            break
    station.save_work()


def _leave_signals_to_the_runner() -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # out of the terminal's reach, and one group with its simulators
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)  # how the runner asks a silent process for its stack
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def kill_with_descendants(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)
