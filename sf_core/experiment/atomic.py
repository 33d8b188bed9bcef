"""Writing a file so that a reader, or a crash, sees the old one or the whole new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sf_core.errors import RunError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    temporary.unlink(missing_ok=True)  # a link left here must not be written through
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync_folder(path.parent)  # before an older file is deleted on the strength of this one
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing_errors(path: Path, remedy: str) -> Iterator[None]:
    """Turns whatever the system refuses into one line."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


@contextmanager
def writing(path: Path, remedy: str) -> Iterator[Path]:
    with writing_errors(path, remedy), replacing(path) as temporary:
        yield temporary


def remove_partial_files(folder: Path, suffix: str) -> None:
    """Those that a kill left behind. Files of another kind may be under way in another process."""
    for path in folder.glob(f".*{suffix}.partial"):
        path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
