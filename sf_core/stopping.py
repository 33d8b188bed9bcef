"""Turning Ctrl-C and its kin into a request to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType, TracebackType

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


class Interrupted(BaseException):
    """A signal came during start-up, when there is nothing to save."""


class StopSignals:
    """While active, the first signal asks for an orderly stop, and a second Ctrl-C raises KeyboardInterrupt.

    SIGUSR1 asks for a report, and the work goes on.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._report_requested = False

    def __enter__(self) -> "StopSignals":
        on_main_thread = threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP on the user's behalf.
        wanted = [s for s in STOP_SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
        if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:  # a caller's own stays
            wanted.append(signal.SIGUSR1)
        self._previous = {number: signal.signal(number, self._note) for number in wanted if on_main_thread}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def interrupt_if_received(self) -> None:
        if self.received is not None:
            raise Interrupted

    def take_request_for_report(self) -> bool:
        requested, self._report_requested = self._report_requested, False
        return requested

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number not in STOP_SIGNALS:
            self._report_requested = True
        elif self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 0.2:  # a wrapper may repeat the first
            raise KeyboardInterrupt


@contextlib.contextmanager
def blocking(*signals: signal.Signals) -> Iterator[None]:
    """A process that is started meanwhile inherits the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
