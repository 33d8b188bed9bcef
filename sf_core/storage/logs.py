"""Where the log goes: the console, and the run's sf_log.txt, which gets every detail.

Each thread has its own destination, so runs that share a process share no log.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sf_core.process_state import ignoring_console_errors, shared_between_threads

_LOGGER = logging.getLogger("sf_core")


@dataclass(frozen=True)
class _Destination:
    file: logging.Handler | None = None
    prefix: str = ""  # With a prefix, only warnings are shown.
    quiet: bool = False  # This does the same without a prefix.
    # These are the warnings so far, by their text.
    warnings: dict[str, logging.LogRecord] = field(default_factory=dict)


_destination: ContextVar[_Destination | None] = ContextVar("log_destination", default=None)


class _Router(logging.Handler):
    """Sends each record to the current thread's destination, dropping repeated warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        destination = _destination.get() or _Destination()
        text = record.getMessage()
        is_warning = record.levelno >= logging.WARNING
        if is_warning and destination.warnings.setdefault(text, record) is not record:
            return  # Every worker may log the same warning.
        if destination.file:
            destination.file.handle(record)
        if is_warning:
            print(f"Warning: {destination.prefix}{text}", file=sys.stderr, flush=True)
        elif record.levelno >= logging.INFO and not (destination.prefix or destination.quiet):
            print(text, flush=True)


class _File(logging.FileHandler):
    """A file handler that ignores write errors, so that a full disk does not end the run."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    """Print the log for the duration of one command.

    A command that is started from a training callback also writes to that run's log file.
    """
    with ignoring_console_errors(), _routed(), _sending(warnings={}):
        yield


def only_warnings(prefix: str) -> contextlib.AbstractContextManager[None]:
    """Print only warnings, each after `prefix`, in a process whose console another process reports to."""
    return _sending(prefix=prefix)


def silenced(quiet: bool = True) -> contextlib.AbstractContextManager[None]:
    """Print only warnings, if `quiet`. A log file still gets everything."""
    return _sending(quiet=quiet)


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Also write the log to `path`, starting with the warnings from before the run had a folder."""
    if path.is_symlink() or path.is_fifo():  # A run from elsewhere must not make us write outside it, or wait.
        path.unlink()
    with contextlib.closing(_File(path, encoding="utf-8", errors="backslashreplace")) as file, _sending(file=file):
        file.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        for record in (_destination.get() or _Destination()).warnings.values():
            file.handle(record)
        yield


@contextlib.contextmanager
def _sending(**changes: Any) -> Iterator[None]:
    token = _destination.set(replace(_destination.get() or _Destination(), **changes))
    try:
        yield
    finally:
        _destination.reset(token)


@shared_between_threads
def _routed() -> Iterator[None]:
    level = _LOGGER.level
    propagates = _LOGGER.propagate
    router = _Router()
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    _LOGGER.addHandler(router)
    yield
    _LOGGER.removeHandler(router)
    _LOGGER.propagate = propagates
    _LOGGER.setLevel(level)
