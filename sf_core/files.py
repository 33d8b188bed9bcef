"""Using files safely: atomic writes, locks, and limits on what is read from an untrusted source."""

import contextlib
import io
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sf_core.errors import RunError, UsageError, describe_os_error

# Where a file system has no locks, filelock writes a marker instead, which outlives a holder that is killed. So the
# holder renews the marker's time, and one that has not been renewed is removed.
RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 120.0

MOST_CONFIG_BYTES = 1 << 20
MOST_ARRAY_BYTES = 1 << 30  # This limits all the arrays that a config refers to, together.
MOST_CHECKPOINT_BYTES = 16 << 30
MOST_PICKLE_BYTES = 32 << 20  # This limits all of a checkpoint but its tensors' contents.
MOST_VALUES = 2_000_000
MOST_DEPTH = 32


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}{path.suffix}.partial")  # No other writer has this name.
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)  # The rename must be on disk before an older file is deleted.
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing_errors(path: Path, advice: str) -> Iterator[None]:
    """Turn an OSError into a one-line RunError that ends with its usual remedy, or else with `advice`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {describe_os_error(error, advice)}") from None


@contextmanager
def writing(path: Path, advice: str) -> Iterator[Path]:
    """Write atomically, as `replacing` does, and report failures as `writing_errors` does."""
    with writing_errors(path, advice), replacing(path) as temporary:
        yield temporary


def remove_partial_files(folder: Path, suffix: str) -> None:
    """Delete the temporary files that a killed process left behind.

    Only those with `suffix` go, since another process may be writing files of another kind.
    """
    for path in folder.glob(f".*{suffix}.partial"):
        path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can do this.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class FolderInUse(UsageError):
    """Another process holds the folder."""


@contextlib.contextmanager
def locked(file: Path, user: str) -> Iterator[None]:
    """Lock a folder through `file`, or raise FolderInUse. `user` names the holder in that message."""
    lock = FileLock(file, timeout=0)
    folder = file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _is_marker(file) and time.time() - file.stat().st_mtime > EXPIRY_SECONDS:
            file.unlink()
        lock.acquire()
    except Timeout:
        if_dead = f" If it has died, delete {file} or wait two minutes." if _is_marker(file) else ""
        raise FolderInUse(
            f"Another {user} is using {folder}. Stop it, or choose another --experiment.{if_dead}"
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {describe_os_error(error, 'Choose another --train_dir.')}"
        ) from None
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        if _is_marker(file):
            renewing = threading.Thread(target=_renew, args=(file, released := threading.Event()), daemon=True)
            renewing.start()
            stack.callback(renewing.join)
            stack.callback(released.set)
        yield


def _is_marker(file: Path) -> bool:
    """Tell a marker, which names its holder, from the empty file that the system locks."""
    return file.is_file() and file.stat().st_size > 0


def _renew(file: Path, released: threading.Event) -> None:
    while not released.wait(RENEWAL_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(file)


class LimitExceeded(ValueError):
    """A file exceeds a limit. The message says which, and is worded to follow the file's name."""


def check_size(what: str, size: int, most: int) -> None:
    """Raise LimitExceeded if `size` exceeds `most`, both in bytes. `what` begins the message."""
    if size > most:
        raise LimitExceeded(f"{what} {size / 2**20:,.1f} MiB, and the limit is {most >> 20:,} MiB")


def read_text(path: Path, errors: str = "strict") -> str:
    """Read a file of settings. A byte-order mark and UTF-16 are accepted, because editors on Windows write them."""
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def leaves_of(tree: object) -> Iterator[object]:
    """Yield the leaves of nested containers, and raise LimitExceeded if they are too many or too deep.

    A shared value counts each time that it is reached, so a small file cannot expand into a huge one.
    """
    level = [tree]
    count = 0
    for _ in range(MOST_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict | list | tuple | set):
                if (count := count + len(value)) > MOST_VALUES:
                    raise LimitExceeded(f"it holds more than {MOST_VALUES:,} values")
                inner += value.values() if isinstance(value, dict) else value
            else:
                yield value
        level = inner
    if level:
        raise LimitExceeded(f"it is nested more than {MOST_DEPTH} deep")


def check_nesting(tree: object) -> None:
    for _ in leaves_of(tree):
        pass
