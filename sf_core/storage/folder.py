"""A run's folder: its layout, its lock, and its files of settings, whose large arrays are kept beside them."""

import base64
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sf_core.config.keywords import TYPE, is_array
from sf_core.config.sections import LocationConfig
from sf_core.errors import REMEDIES, UsageError, describe_os_error, did_you_mean
from sf_core.files import (
    MOST_ARRAY_BYTES,
    MOST_CONFIG_BYTES,
    MOST_DEPTH,
    FolderInUse,
    LimitExceeded,
    check_nesting,
    check_size,
    locked,
    read_text,
    writing,
)

LONGEST_NAME = 255
START_AFRESH = "To train a new agent, add --experiment=NAME or --restart_behavior=restart."

# These entries of config.json are not flags.
RUN_ID_KEY = "run_id"  # A run keeps this random name for life, in its checkpoints too.
TYPED_KEY = "cli_args"  # It lists the flags that the user gave.
CODE_KEY = "code_signatures"
IDENTITY_KEY = "identity"

ARRAYS = "arrays"
# A part of a dotted TOML key, which is bare or in either kind of quotes. Nothing here backtracks.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?<![\w\\-])(?:{_KEY_PART}){{{MOST_DEPTH}}}")


class RunFolder:
    """The paths in a run's folder. `summaries` and `checkpoints` are those of one policy."""

    def __init__(self, path: Path, policy: int = 0) -> None:
        self.path = path.expanduser().absolute()
        self.policy = policy
        if "\0" in str(self.path) or max(map(len, os.fsencode(self.path).split(b"/"))) > LONGEST_NAME:
            raise UsageError(f"{str(path)!r:.100} cannot be a folder. Give each name at most {LONGEST_NAME} bytes.")
        self.log = self.path / "sf_log.txt"
        self.summaries = self.path / ".summary" / str(policy)
        self.episodes = self.summaries / "episodes.json"
        self.checkpoints = self.path / f"checkpoint_p{policy}"
        self.stages = self.path / "stages"
        self.env_files = {flag: self.path / f"{flag}_files" for flag in ("env", "eval_env")}
        self.pool = self.checkpoints / "pool"
        # Another policy's state passes through this file on its way to this one.
        self.exported_weights = self.checkpoints / "exported_weights.tmp"
        self.lock = self.path / ".lock"

    @classmethod
    def at(cls, location: LocationConfig) -> "RunFolder":
        """Return the folder that --train_dir, --experiment and --policy_index name."""
        return cls(Path(location.train_dir, location.experiment), location.policy_index)

    def of_policy(self, policy: int) -> "RunFolder":
        return RunFolder(self.path, policy)

    @property
    def config(self) -> Path:
        """The path of config.json, or of cfg.json in a run from Sample Factory before 2.0.2."""
        new = self.path / "config.json"
        old = self.path / "cfg.json"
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
        if not self.lock.exists():
            return False
        with suppress(FolderInUse), locked(self.lock, "trainer"):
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
        write_settings_file(self.path / "config.json", values)

    def refuge(self, run_id: str) -> "RunFolder":
        """Return where a running trainer goes on if its folder is moved away, and another run takes the name."""
        return RunFolder(self.path.with_name(f"{self.path.name}_{run_id}"), self.policy)

    def home_of(self, run_id: str) -> "RunFolder":
        """Return the folder that the trainer of this run may write to: this one, unless it is now another run's."""
        refuge = self.refuge(run_id)
        return refuge if refuge.config.is_file() or self.read_config().get(RUN_ID_KEY, run_id) != run_id else self

    def check_fit_for_training(self) -> None:
        """Raise UsageError if another trainer holds the folder, or if training would write through a link out of it.

        Call it before the slow part of start-up.
        """
        subfolders = (self.checkpoints / name for name in ("milestones", "superseded", "pool", "pool/superseded"))
        for path in (
            self.summaries.parent,
            self.summaries,
            self.checkpoints,
            *subfolders,
            self.stages,
            *self.env_files.values(),
            self.path / ARRAYS,
            self.lock,
        ):
            if path.is_symlink() and not self.contains(path):
                raise UsageError(
                    f"{path} is a link out of the run, and training would write through it. "
                    "Replace it with a copy, or link the whole run folder instead."
                )
        for path in (self.path, self.log, self.summaries, self.checkpoints, self.lock):
            if path.exists() and not os.access(path, os.R_OK | os.W_OK):
                raise UsageError(f"Cannot write to {path}: Permission denied. {REMEDIES[errno.EACCES]}")
        if self.lock.exists():
            with locked(self.lock, "trainer"):
                pass

    @contextmanager
    def claimed(self, restart_behavior: str, train_dir: Path) -> Iterator[None]:
        """Lock the folder for one trainer, after clearing it if the run is to start again."""
        self.clear(restart_behavior, train_dir)
        with locked(self.lock, "trainer"):
            yield

    def clear(self, restart_behavior: str, train_dir: Path) -> Path | None:
        """Apply --restart_behavior: keep the run, move it aside or delete it. Return its new path if it was moved."""
        if restart_behavior == "resume" or not self.path.is_dir() or not any(self.path.iterdir()):
            return None
        if not self.is_run:
            raise UsageError(f"{self.path} is not a run, so it is left alone. Choose another --experiment.")
        with locked(self.lock, "trainer"):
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
            if not inner.is_relative_to(self.stages):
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


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object's dict, rejecting a key that is repeated with different values."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"it gives {key!r:.100} twice, with different values")
        values[key] = value
    return values


def read_settings_file(path: Path, parse: Callable[[str], Any]) -> Any:
    """Read a text file and `parse` it, within the limits. Any failure raises UsageError."""
    try:
        check_size("it takes", path.stat().st_size, MOST_CONFIG_BYTES)
        values = parse(read_text(path))
        check_nesting(values)
        return _with_arrays_read(values, path.parent / ARRAYS)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(
            f"{error.filename or path} cannot be read: {describe_os_error(error, 'Restore it.')}"
        ) from None
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MOST_DEPTH} deep" if isinstance(error, RecursionError) else error
        raise UsageError(f"{path} cannot be read: {cause}. Correct it, or remove it.") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, refusing a deep key first, because the parser's memory grows with the square of its depth."""
    if _DEEP_KEY.search(text):
        raise LimitExceeded(f"it is nested more than {MOST_DEPTH} deep")
    return tomllib.loads(text)


def _as_json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2)


def write_settings_file(path: Path, values: dict[str, Any], as_text: Callable[[Any], str] = _as_json) -> None:
    """Write a text file atomically, unless it would exceed the limits on reading it back."""
    arrays: dict[str, bytes] = {}

    def set_aside(array: dict[str, Any]) -> dict[str, Any]:
        *form, numbers = array["value"]
        if not isinstance(numbers, str):
            return array
        data = base64.b64decode(numbers)
        arrays[name := hashlib.sha256(data).hexdigest()] = data
        return {TYPE: "array", "value": [*form, {"file": name}]}

    try:
        check_nesting(values)
        text = as_text(_map_arrays(set_aside, values)) + "\n"
        check_size("it would take", len(text), MOST_CONFIG_BYTES)
        check_size("its arrays would take", sum(map(len, arrays.values())), MOST_ARRAY_BYTES)
    except LimitExceeded as limit:
        raise UsageError(
            f"{path} could not be read again: {limit}. Give --env_kwargs data as NumPy arrays or paths."
        ) from None
    for file, data in (*((path.parent / ARRAYS / name, data) for name, data in arrays.items()), (path, text.encode())):
        with writing(file, "Choose another --train_dir.") as temporary:
            temporary.write_bytes(data)


def _with_arrays_read(values: Any, folder: Path) -> Any:
    texts: dict[str, str] = {}

    def read(array: dict[str, Any]) -> dict[str, Any]:
        *form, numbers = array["value"]
        if not isinstance(numbers, dict):
            return array
        if not re.fullmatch(r"[0-9a-f]{64}", name := str(numbers.get("file"))):
            raise ValueError("an array's file has a malformed name")
        if name not in texts:
            size = (folder / name).stat().st_size + sum(map(len, texts.values())) * 3 // 4
            check_size("its arrays take", size, MOST_ARRAY_BYTES)
            data = (folder / name).read_bytes() if (folder / name).is_file() else b""
            if hashlib.sha256(data).hexdigest() != name:
                raise ValueError(f"{folder / name} is damaged")
            texts[name] = base64.b64encode(data).decode()
        return {TYPE: "array", "value": [*form, texts[name]]}

    return _map_arrays(read, values)


def _map_arrays(function: Callable[[dict[str, Any]], Any], tree: Any) -> Any:
    if is_array(tree):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map_arrays(function, value) for key, value in tree.items()}
    return [_map_arrays(function, value) for value in tree] if isinstance(tree, list | tuple) else tree
