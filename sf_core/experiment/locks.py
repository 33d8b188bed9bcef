"""Locks that keep a second trainer, sweep or search out of a folder."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sf_core.errors import UsageError, describe_os_error

# Where a file system has no locks, filelock writes a marker instead, which outlives a holder that is killed. So the
# holder renews the marker's time, and one that has not been renewed is removed.
RENEWAL_SECONDS, EXPIRY_SECONDS = 10.0, 120.0


class FolderInUse(UsageError):
    """Another process holds the folder."""


@contextlib.contextmanager
def locked(file: Path, user: str) -> Iterator[None]:
    """Lock a folder through `file`, or raise FolderInUse. `user` names the holder in that message."""
    lock, folder = FileLock(file, timeout=0), file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _is_marker(file) and time.time() - file.stat().st_mtime > EXPIRY_SECONDS:
            file.unlink()
        lock.acquire()
    except Timeout:
        if_dead = f" If it has died, delete {file} or wait two minutes." * _is_marker(file)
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
