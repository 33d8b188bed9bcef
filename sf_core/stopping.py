"""Turning SIGINT (Ctrl-C), SIGTERM and SIGHUP into a request to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


class Interrupted(BaseException):
    """A signal came during start-up, when there is nothing to save."""


class SecondInterrupt(KeyboardInterrupt):
    """The user wants to leave at once, without saving."""


class StopSignals:
    """A context manager that records stop signals, so that the caller can stop in good order.

    The first signal is stored in `received`, and a second Ctrl-C raises KeyboardInterrupt. SIGUSR1 asks for a report,
    and the work goes on.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._report_requested = False

    def __enter__(self) -> "StopSignals":
        on_main_thread = threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP on the user's behalf.
        catchable = [s for s in STOP_SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
        # A caller's own handler stays.
        if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            catchable.append(signal.SIGUSR1)
        catchable = [
            number for number in catchable if signal.getsignal(number) is not None
        ]  # None: set in C, unrestorable
        self._previous = handle_in_this_process(catchable if on_main_thread else (), self._note)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def interrupt_if_received(self) -> None:
        if self.received is not None:
            raise Interrupted

    def take_request_for_report(self) -> bool:
        """Return whether SIGUSR1 has arrived since the last call."""
        requested = self._report_requested
        self._report_requested = False
        return requested

    def _note(self, number: int) -> None:
        if number not in STOP_SIGNALS:
            self._report_requested = True
        elif self.received is None:
            self.received = signal.Signals(number)
            self._received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 0.2:  # A wrapper may repeat the first.
            raise SecondInterrupt


def handle_in_this_process(numbers: Iterable[int], handler: Callable[[int], None]) -> dict[int, Any]:
    """Install `handler` for these signals, and return the previous handlers.

    Those still apply in a process that an env or a callback forks meanwhile.
    """
    owner = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner:
            handler(number)
        else:
            signal.signal(number, previous[number])
            signal.raise_signal(number)

    previous = {number: signal.signal(number, handle) for number in numbers}
    return previous


@contextlib.contextmanager
def blocking(*signals: signal.Signals) -> Iterator[None]:
    """Block these signals temporarily. A process that is started meanwhile inherits the mask."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
