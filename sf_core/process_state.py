"""Leaving the caller's process as it was found. Commands run in its loops, notebooks and threads."""

import contextlib
import errno
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TextIO

Manager = Callable[[], AbstractContextManager[None]]


def shared_between_threads(generator: Callable[[], Iterator[None]]) -> Manager:
    """As `contextmanager`, for state of the whole process: the first user enters it, and the last one leaves it."""
    lock, entered, users = threading.RLock(), contextlib.ExitStack(), 0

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
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


@shared_between_threads
def restoring_python_generator() -> Iterator[None]:
    state = random.getstate()
    yield
    random.setstate(state)


@shared_between_threads
def searching_the_working_directory() -> Iterator[None]:
    """For modules. An installed command, unlike `python -m`, does not look there."""
    folder = str(Path.cwd())
    sys.path.extend(added := [folder] * (folder not in sys.path))
    yield
    if added and folder in sys.path:
        sys.path.remove(folder)


class _ForgivingStream:
    """A console that is gone, or lacks a character, costs some text and not the run."""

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
            if error.errno in (errno.EPIPE, errno.EIO):  # for good, and Python's last flush would fail on it too
                with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@shared_between_threads
def forgiving_console() -> Iterator[None]:
    """Whatever anyone prints meanwhile, an env or a callback included, cannot fail."""
    with contextlib.ExitStack() as undo:
        # A closed standard stream's number would go to our next socket, and what is printed with it.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
            undo.callback(os.close, descriptor)
        os.close(descriptor)
        for redirect, stream in ((contextlib.redirect_stdout, sys.stdout), (contextlib.redirect_stderr, sys.stderr)):
            undo.enter_context(redirect(stream and _ForgivingStream(stream)))
        yield
