"""Context managers that change process-wide state and then restore it.

Commands also run inside the user's own loops, notebooks and threads, which they must leave as they were.
"""

import contextlib
import errno
import functools
import gc
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TextIO

Manager = Callable[[], AbstractContextManager[None]]

_collecting = threading.RLock()


def shared_between_threads(generator: Callable[[], Iterator[None]]) -> Manager:
    """Like `contextmanager`, for process-wide state: the first user sets it up, and the last to leave restores it."""
    lock = threading.RLock()
    entered = contextlib.ExitStack()
    users = 0

    @functools.wraps(generator)
    @contextlib.contextmanager
    def manager() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                entered.enter_context(contextlib.contextmanager(generator)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    entered.close()

    return manager


@contextlib.contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable temporarily."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


@shared_between_threads
def restoring_python_generator() -> Iterator[None]:
    """Restore the state of the `random` module on exit."""
    state = random.getstate()
    yield
    random.setstate(state)


@shared_between_threads
def collecting_only_new_objects() -> Iterator[None]:
    """Keep garbage collections away from the objects that exist now, since a search through PyTorch's takes 0.1 s."""
    is_callers_own = gc.get_freeze_count() > 0
    if not is_callers_own:
        gc.freeze()
    try:
        yield
    finally:
        if not is_callers_own:
            gc.unfreeze()


def collect_garbage() -> None:
    """Run a full garbage collection, after any other run's. `gc.collect` does nothing while one is in progress."""
    with _collecting:
        gc.collect()


def working_directory() -> Path | None:
    """Return the working directory, or None if it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


@shared_between_threads
def searching_the_working_directory() -> Iterator[None]:
    """Add the working directory to `sys.path`. An installed command, unlike `python -m`, does not import from there."""
    folder = str(working_directory())
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    yield
    if added and folder in sys.path:
        sys.path.remove(folder)


class _ForgivingStream:
    """Wraps a text stream to ignore write errors and to escape characters that it cannot encode."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._attempt(self._stream.write, text)
        except UnicodeEncodeError:
            self.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            # The stream is lost for good, and Python's last flush would fail on it too.
            if error.errno in (errno.EPIPE, errno.EIO):
                with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@shared_between_threads
def ignoring_console_errors() -> Iterator[None]:
    """Keep printing from raising errors, even in an env or a callback, when the console is closed or limited."""
    with contextlib.ExitStack() as undo:
        # A closed standard stream's number would go to our next socket, and what is printed with it.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
            undo.callback(os.close, descriptor)
        os.close(descriptor)
        for redirect, stream in ((contextlib.redirect_stdout, sys.stdout), (contextlib.redirect_stderr, sys.stderr)):
            undo.enter_context(redirect(stream and _ForgivingStream(stream)))
        yield
