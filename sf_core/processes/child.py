"""The life of a child process: run one event loop until the runner says stop, or is gone."""

import contextlib
import faulthandler
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from sf_core.errors import UsageError
from sf_core.models.devices import limited_to
from sf_core.process_state import ignoring_console_errors
from sf_core.processes.cloudpickled import send_script_code_by_value
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.machine import allow_most_descriptors, keep_freed_memory, pin_to
from sf_core.processes.messages import Failed, Logged, Report, describe_failure
from sf_core.processes.sockets import Channel, Endpoint
from sf_core.stopping import STOP_SIGNALS, handle_in_this_process

ORPHAN_SECONDS = 6  # A process has this long to save and close after the runner's death.
_GUARD = f"trap '' HUP INT TERM; read line; command -p sleep {ORPHAN_SECONDS}; kill -KILL 0"


class _Reporter(logging.Handler):
    """Sends reports and log lines to the runner. It waits for room, so a busy runner holds its children back."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._sending = threading.Lock()
        self._warned: set[str] = set()

    def send(self, report: Report) -> None:
        with self._sending:
            self._channel.send(report)

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._warned:  # The runner would show it once anyway.
            if record.levelno >= logging.WARNING:
                self._warned.add(text)
            self.send(Logged(record.levelno, text))


def serve(link: socket.socket, event_loop: EventLoop, endpoint: Endpoint, end: int, stacks: int) -> None:
    """The main function of a child process.

    `end` is its socket to the runner, and `stacks` a pipe to it for stack dumps. `link` closes when the runner is gone.
    """
    signals = _detach(event_loop, stacks, link)
    send_script_code_by_value()
    for library in ("OMP", "OPENBLAS", "MKL"):  # These limit what an env loads or starts later.
        os.environ.setdefault(f"{library}_NUM_THREADS", str(event_loop.threads))
    # An env on JAX would otherwise take three quarters of the GPU's memory, in each process that builds one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    allow_most_descriptors()
    runner = Channel(socket.socket(fileno=end), blocking=True)
    reporter = _Reporter(runner)
    logger = logging.getLogger("sf_core")
    logger.addHandler(reporter)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False

    def work_and_exit(work: Callable[[], None]) -> NoReturn:
        try:
            with ignoring_console_errors(), limited_to(event_loop.threads), contextlib.closing(event_loop):
                try:
                    work()
                except BaseException as error:  # It is reported before closing, which may hang or fail in its turn.
                    reporter.send(describe_failure(error))
                event_loop.save_work()
                if signals:
                    reporter.send(Failed(f"was stopped by {signals[0].name}.", "signal"))
        except BaseException as error:
            reporter.send(describe_failure(error))
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        if runner.ended:
            kill_with_descendants(os.getpid())
        os._exit(0)  # A thread that an env left running must not hold the process.

    def while_blocked() -> None:
        """Stand in for a main thread that a dead or frozen peer has blocked, so that a learner can still save."""
        event_loop.beat_if_due()
        event_loop.read_commands()
        if event_loop.stopping:
            work_and_exit(lambda: None)

    event_loop.attach(reporter.send, endpoint, runner)
    endpoint.open(event_loop, runner, while_blocked)
    work_and_exit(lambda: _work(event_loop))


def _work(event_loop: EventLoop) -> None:
    keep_freed_memory()
    if event_loop.cpus:
        pin_to(event_loop.cpus)
    if event_loop.niceness:
        try:
            os.nice(event_loop.niceness)
        except PermissionError:
            raise UsageError("A negative --default_niceness needs privileges. Leave it out.") from None
    for _ in event_loop.run():
        if event_loop.stopping:
            break


def _detach(event_loop: EventLoop, stacks: int, link: socket.socket) -> list[signal.Signals]:
    """Leave the terminal's reach, and lead a process group. Returns where signals that stop it will be noted."""
    received: list[signal.Signals] = []

    def note(number: int) -> None:
        received.append(signal.Signals(number))
        event_loop.stop()

    handle_in_this_process(STOP_SIGNALS, note)  # A scheduler signals every process, and the learner must still save.
    os.set_blocking(stacks, False)  # What does not fit is lost.
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)  # This is how the runner asks a silent process for its stack.
    os.setsid()
    # A shell waits for the runner's end and then kills the group, which works however this process is stuck.
    with contextlib.suppress(FileNotFoundError):
        quiet = subprocess.DEVNULL
        subprocess.Popen(_GUARD, shell=True, stdin=link.fileno(), stdout=quiet, stderr=quiet)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # The fork server blocks them.
    return received


def kill_with_descendants(pid: int) -> None:
    """Kill the process group that a child leads, simulators included."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
