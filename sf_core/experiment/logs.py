"""Where the log goes: the console, and the run's sf_log.txt, which gets every detail."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

_LOGGER = logging.getLogger("sf_core")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run its last checkpoint
            print(prefix + record.getMessage(), file=stream, flush=True)


class _File(logging.FileHandler):
    """A full disk costs lines of the log, and not the run."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def log_to_console() -> contextlib.AbstractContextManager[None]:
    if any(isinstance(handler, _Console) for handler in _LOGGER.handlers):  # a callback may call us in its turn
        return contextlib.nullcontext()
    return _attached(_Console(logging.INFO))


@contextlib.contextmanager
def only_warnings(prefix: str) -> Iterator[None]:
    """For a process that shares its console with one that reports for both."""

    def passes(record: logging.LogRecord) -> bool:
        record.msg, record.args = prefix + record.getMessage(), ()
        return record.levelno >= logging.WARNING

    handlers = list(_LOGGER.handlers)
    for handler in handlers:
        handler.addFilter(passes)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(passes)


def log_to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    if path.is_symlink() or path.is_fifo():  # a run from elsewhere must not make us write outside it, or wait
        path.unlink()
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
    return _attached(handler)


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        handler.close()
