"""The SQLite file of a study. The search works on a copy in memory, so no reader of the file can hold it up."""

import contextlib
import sqlite3
from pathlib import Path

import optuna
from sqlalchemy.exc import DatabaseError
from sqlalchemy.pool import StaticPool

from sf_core.atomic import writing
from sf_core.errors import UsageError

LOAD_SECONDS, SAVE_SECONDS = 10.0, 1.0  # the longest waits for another program's lock


class StudyFile:
    """An Optuna storage that is read from `path`, if that exists, and written to it whole by `save`."""

    def __init__(self, path: Path) -> None:
        self._path, self._memory = path, sqlite3.connect(":memory:")
        try:
            if path.exists():
                with contextlib.closing(sqlite3.connect(path, LOAD_SECONDS)) as disk:
                    disk.backup(self._memory, progress=_stop_if_locked)
            engine = {"creator": lambda: self._memory, "poolclass": StaticPool}
            self.storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=engine)
        except (sqlite3.Error, DatabaseError) as error:
            self._memory.close()
            advice = (
                "Close the program that writes to it" if isinstance(error, _Locked) else "Choose another --experiment"
            )
            raise UsageError(f"{path} cannot be opened: {getattr(error, 'orig', error)}. {advice}.") from None

    def save(self) -> None:
        """Write in place, which programs that have the file open then see. Failing that, put a new file there."""
        try:
            with contextlib.closing(sqlite3.connect(self._path, SAVE_SECONDS)) as disk:
                self._memory.backup(disk, progress=_stop_if_locked)
        except sqlite3.Error:
            with writing(self._path, "Make room on that disk.") as temporary:
                temporary.write_bytes(self._memory.serialize())
            # SQLite would apply the old file's journal to the new one.
            Path(f"{self._path}-journal").unlink(missing_ok=True)

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()


class _Locked(sqlite3.Error):
    """Another program holds a lock on the file."""


def _stop_if_locked(status: int, *_: int) -> None:
    """End a copy that has waited in vain for a lock, which Python would retry for ever."""
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise _Locked("it is locked")
