"""Atomic file writes: a reader, even after a crash, sees either the old file or the complete new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sf_core.errors import RunError, describe_os_error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}{path.suffix}.partial")  # no other writer has this name
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)  # so that the rename is on disk before an older file is deleted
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
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
