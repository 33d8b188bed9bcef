"""A run's folder: its file layout, its config.json, and locking it for training."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sf_core.config.resolve import TYPED_KEY
from sf_core.config.sections import LocationConfig
from sf_core.errors import RunError, UsageError, did_you_mean
from sf_core.experiment.atomic import replacing
from sf_core.experiment.limits import MOST_CONFIG_BYTES, LimitExceeded, check_nesting, check_size, read_settings_file

LONGEST_NAME = 255


class RunFolder:
    """The paths in a run's folder. `summaries` and `checkpoints` are those of one policy."""

    def __init__(self, path: Path, policy: int = 0) -> None:
        self.path = path.expanduser().absolute()
        if "\0" in str(self.path) or max(map(len, os.fsencode(self.path).split(b"/"))) > LONGEST_NAME:
            raise UsageError(f"{str(path)!r:.100} cannot be a folder. Give each name at most {LONGEST_NAME} bytes.")
        self.log = self.path / "sf_log.txt"
        self.summaries = self.path / ".summary" / str(policy)
        self.checkpoints = self.path / f"checkpoint_p{policy}"
        self.pool = self.checkpoints / "pool"
        self.exported_weights = (
            self.checkpoints / "exported_weights.tmp"
        )  # another policy's state, on its way to this one
        self._lock = self.path / ".lock"

    @classmethod
    def at(cls, location: LocationConfig) -> "RunFolder":
        """Return the folder that --train_dir, --experiment and --policy_index name."""
        return cls(Path(location.train_dir, location.experiment), location.policy_index)

    def of_policy(self, policy: int) -> "RunFolder":
        return RunFolder(self.path, policy)

    @property
    def config(self) -> Path:
        """The path of config.json, or of cfg.json in a run from Sample Factory before 2.0.2."""
        new, old = self.path / "config.json", self.path / "cfg.json"
        return old if old.is_file() and not new.is_file() else new

    @property
    def is_run(self) -> bool:
        """Whether the folder has a policy's checkpoint folder, or a config beside a log or summaries."""
        has_policies = any(path.is_dir() for path in self.path.glob("checkpoint_p[0-9]*"))
        return has_policies or (self.config.is_file() and (self.log.is_file() or self.summaries.is_dir()))

    @property
    def has_checkpoints(self) -> bool:
        return any(self.path.glob("checkpoint_p*/*.pth"))

    @property
    def is_in_use(self) -> bool:
        """Whether a trainer holds the folder."""
        if not self._lock.exists():
            return False
        with suppress(Timeout), FileLock(self._lock, timeout=0):
            return False
        return True

    def contains(self, path: Path) -> bool:
        """Return whether `path` is inside the folder once links are resolved."""
        return path.resolve().is_relative_to(self.path.resolve())

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder | None":
        """Find the run that a checkpoint file belongs to, if any."""
        return next((run for run in map(cls, checkpoint.absolute().parents[:3]) if run.is_run), None)

    def describe_absence(self, prefix: str = "--experiment=") -> str:
        """Compose the message for a missing run, which suggests similar names, each after `prefix`."""
        siblings = sorted(path.name for path in self.path.parent.glob("*") if RunFolder(path).is_run)
        otherwise = f"The runs there are: {', '.join(siblings[:8])}." if siblings else "Its folder holds no runs."
        return f"There is no run at {self.path}. {did_you_mean(self.path.name, siblings, otherwise, prefix)}"

    def read_config(self) -> dict[str, Any]:
        """Read the saved settings, which are empty if there is no config.json."""
        if not self.config.is_file():
            return {}
        saved = read_settings_file(self.config, lambda text: json.loads(text, object_pairs_hook=_without_conflicts))
        if not isinstance(saved, dict) or not isinstance(saved.get(TYPED_KEY, {}), dict):
            raise UsageError(f"{self.config} is not a JSON object of flags and values. Correct it, or remove it.")
        return saved

    def write_config(self, values: dict[str, Any]) -> None:
        """Write config.json atomically, unless it would exceed the limits on reading it back."""
        path, text = self.path / "config.json", json.dumps(values, indent=2) + "\n"
        try:
            check_size("it would take", len(text), MOST_CONFIG_BYTES)
            check_nesting(values)
            with replacing(path) as temporary:
                temporary.write_text(text)
        except LimitExceeded as limit:
            raise UsageError(f"{path} could not be read again: {limit}. Pass less in --env_kwargs.") from None
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror}. Make room on that disk.") from None

    def check_fit_for_training(self) -> None:
        """Raise UsageError if another trainer holds the folder, or if training would write through a link out of it.

        Call it before the slow part of start-up.
        """
        subfolders = (self.checkpoints / name for name in ("milestones", "superseded", "pool", "pool/superseded"))
        for path in (self.summaries.parent, self.summaries, self.checkpoints, *subfolders, self._lock):
            if path.is_symlink() and not self.contains(path):
                raise UsageError(
                    f"{path} is a link out of the run, and training would write through it. "
                    "Replace it with a copy, or link the whole run folder instead."
                )
        if self._lock.exists():
            with locked(self._lock, "trainer"):
                pass

    @contextmanager
    def claimed(self, restart_behavior: str, train_dir: Path) -> Iterator[None]:
        """Lock the folder for one trainer, after clearing it if the run is to start again."""
        self.clear(restart_behavior, train_dir)
        with locked(self._lock, "trainer"):
            yield

    def clear(self, restart_behavior: str, train_dir: Path) -> Path | None:
        """Apply --restart_behavior: keep the run, move it aside or delete it. Return its new path if it was moved."""
        if restart_behavior == "resume" or not self.path.is_dir() or not any(self.path.iterdir()):
            return None
        if not self.is_run:
            raise UsageError(f"{self.path} is not a run, so it is left alone. Choose another --experiment.")
        with locked(self._lock, "trainer"):
            if restart_behavior == "overwrite" and not self.path.is_symlink():
                self._delete(train_dir)
                return None
            names = (self.path.with_name(f"{self.path.name}_old{n:04d}") for n in itertools.count(1))
            return self.path.rename(next(name for name in names if not name.exists()))

    def _delete(self, train_dir: Path) -> None:
        advice = "so it is not deleted. Use --restart_behavior=restart, or delete it yourself."
        if not RunFolder(train_dir).contains(self.path):
            raise UsageError(f"{self.path} is reached through a link out of --train_dir, {advice}")
        for inner in self.path.glob("*/**/checkpoint_p0"):
            raise UsageError(f"{self.path} holds another run, {inner.parent}, {advice}")
        shutil.rmtree(self.path)


def find_runs(places: Iterable[Path]) -> list[RunFolder]:
    """List the runs in `places`, once each. Every place must be a run, or hold some at any depth."""
    runs: dict[Path, RunFolder] = {}
    for place in places:
        found = []
        for parent, inner, _ in os.walk(place.expanduser()):
            inner.sort()
            if (run := RunFolder(Path(parent))).is_run:
                found.append(run)
                inner.clear()
        if not found:
            raise UsageError(f"There is no run in {place}. Name run folders, or folders that hold some.")
        runs |= {run.path.resolve(): run for run in found}
    return list(runs.values())


@contextmanager
def locked(file: Path, user: str) -> Iterator[None]:
    """Lock a folder through `file`, or raise UsageError if it is locked. `user` names the holder in that message."""
    lock, folder = FileLock(file, timeout=0), file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another {user} is using {folder}. Stop it, or choose another --experiment.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another --train_dir.") from None
    try:
        yield
    finally:
        lock.release()


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object's dict, rejecting a key that is repeated with different values."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"it gives {key!r:.100} twice, with different values")
        values[key] = value
    return values
