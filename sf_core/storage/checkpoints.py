"""A policy's checkpoint files: finding, saving and pruning them, and reading one that may be damaged or untrusted."""

import contextlib
import logging
import math
import pickle
import re
import shutil
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError, describe_os_error, describe_shortage
from sf_core.files import (
    MOST_CHECKPOINT_BYTES,
    MOST_PICKLE_BYTES,
    LimitExceeded,
    check_size,
    leaves_of,
    remove_partial_files,
    replacing,
)
from sf_core.results import score_text
from sf_core.storage.checkpoint_format import FORMAT_VERSION, NO_BEST, Checkpoint
from sf_core.storage.folder import RUN_ID_KEY, RunFolder

log = logging.getLogger(__name__)


_SCALAR = np.float64(0).__reduce__()[0]
# Sample Factory stores its best score as a NumPy scalar. Nothing else beyond tensors and plain values is let in.
_NUMPY_SCALARS: list = [
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
]
_NUMBER = (int, float, np.floating)
_REQUIRED: dict[str, Any] = {"model": dict, "env_steps": int, "train_step": int}
_OPTIONAL: dict[str, Any] = {
    "format_version": int,
    "best_performance": _NUMBER,
    "curr_lr": _NUMBER,
    "optimizer": dict,
    "tuning": dict,
    "rating": _NUMBER,
    "custom_parts": list,
    "model_flags": dict,
    "run_id": str,
    "env_calls": dict,
}


class UnreadableCheckpoint(Exception):
    """A checkpoint file is damaged, malformed or too large. The message gives the reason."""

    pass


def open_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint that must be usable, and raise UsageError if it is not."""
    try:
        return read_checkpoint(path)
    except UnreadableCheckpoint as reason:
        raise UsageError(f"{path} cannot be loaded: {reason}. Use another checkpoint.") from None


def read_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint onto the CPU with `weights_only=True`, and validate it. Raise UnreadableCheckpoint if bad."""
    try:
        _check_archive(path)
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        tensors = [leaf for leaf in leaves_of(checkpoint) if isinstance(leaf, torch.Tensor)]
        check_size("its tensors take", sum(tensor.nbytes for tensor in tensors), MOST_CHECKPOINT_BYTES)
    except LimitExceeded as limit:
        raise UnreadableCheckpoint(str(limit)) from None
    except PermissionError as error:  # It may be sound, so an older one must not take its place.
        raise UsageError(f"{path} cannot be read: {describe_os_error(error, '')}") from None
    except pickle.UnpicklingError:
        raise UnreadableCheckpoint("it holds objects other than tensors and plain values") from None
    except Exception as error:  # Damage can surface as nearly any error.
        if describe_shortage(error):
            raise
        raise UnreadableCheckpoint("it is damaged, or not a PyTorch file") from error
    _check_contents(checkpoint, path)
    return checkpoint


def _check_archive(path: Path) -> None:
    if not path.is_file():  # Opening a named pipe would wait for ever.
        raise FileNotFoundError(path)
    check_size("it takes", path.stat().st_size, MOST_CHECKPOINT_BYTES)
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        check_size("it unpacks to", sum(entry.file_size for entry in entries), MOST_CHECKPOINT_BYTES)
        pickled = sum(entry.file_size for entry in entries if entry.filename.endswith(".pkl"))
        check_size("its plain values take", pickled, MOST_PICKLE_BYTES)
        # PyTorch memory-maps the entries without decompressing them, and verifies no checksum.
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries) or archive.testzip():
            raise zipfile.BadZipFile(path)


def _check_contents(checkpoint: Any, path: Path) -> None:
    if not isinstance(checkpoint, dict) or not all(isinstance(checkpoint.get(k), t) for k, t in _REQUIRED.items()):
        raise UnreadableCheckpoint("it lacks a model or its step counts")
    for key, kind in (_REQUIRED | _OPTIONAL).items():
        value = checkpoint.get(key)
        if key in checkpoint and (not isinstance(value, kind) or (kind is int and not 0 <= checkpoint[key] < 2**62)):
            raise UnreadableCheckpoint(f"its {key} is malformed")
    if checkpoint.get("format_version", 0) > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer sample-forge. Upgrade to open it.")
    for name, tensor in checkpoint["model"].items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.isfinite().all()):
            raise UnreadableCheckpoint(f"its {name!s:.100} is not a tensor of finite numbers")
    for key in ("curr_lr", "rating"):
        if not math.isfinite(checkpoint.get(key, 0)):
            raise UnreadableCheckpoint(f"its {key} is not finite")
    if "spaces" in checkpoint:
        try:
            EnvSpec.from_plain(checkpoint["spaces"])
        except Exception as error:  # Gymnasium's constructors raise all kinds
            raise UnreadableCheckpoint("its spaces are malformed or too large") from error


@dataclass(frozen=True)
class CheckpointFile:
    """A readable checkpoint's path, with the step counts and best score that it stores."""

    path: Path
    env_steps: int
    train_step: int
    best_performance: float
    run_id: str | None

    @property
    def is_best(self) -> bool:
        return self.path.name.startswith("best")

    def is_own(self, prefix: str, run_id: str | None) -> bool:
        """Return whether the run `run_id` wrote this file, and it still has its name. No other is ever deleted."""
        name = rf"{_stem(prefix, self.train_step, self.env_steps)}(_.+)?\.pth"
        return self.run_id in (None, run_id) and re.fullmatch(name, self.path.name) is not None


class CheckpointStore:
    """The checkpoints in one folder. They are ordered by their stored counts and scores, not by their names."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # The results are cached, because a read checks every byte.
        self._seen: dict[tuple[Path, int, int], CheckpointFile | str] = {}

    def find(self, kind: str) -> CheckpointFile | None:
        """Return the "latest" or "best" checkpoint, or None if there are no files at all."""
        files, unreadable = self._scan()
        if unreadable and not files:
            problems = "; ".join(f"{path.name}: {reason}" for path, reason in unreadable.items())
            raise UsageError(f"No checkpoint in {self.directory} can be loaded ({problems}). Replace or remove them.")
        for path, reason in unreadable.items():
            log.warning("Skipping %s: %s. The file is kept.", path, reason)
        if kind == "latest" or not files:
            return files[-1] if files else None
        best = [file for file in files if file.is_best]
        if not best:
            raise UsageError(f"{self.directory} holds no best checkpoint. Use --load_checkpoint_kind=latest.")
        return max(best, key=lambda file: file.best_performance)

    def best_score(self) -> float:
        """Return the highest score of a best checkpoint that exists, or NO_BEST."""
        return max((file.best_performance for file in self.files() if file.is_best), default=NO_BEST)

    def files(self) -> list[CheckpointFile]:
        """List the readable checkpoints, oldest first."""
        return self._scan()[0]

    def set_aside_after(self, env_steps: int) -> None:
        """Move the checkpoints later than `env_steps` into the `superseded` subfolder.

        After training resumes from an earlier checkpoint, they would otherwise be taken for the latest.
        """
        for file in self._scan()[0]:
            if file.env_steps > env_steps:
                destination = self.directory / "superseded" / file.path.name
                destination.parent.mkdir(exist_ok=True)
                log.info("Moved %s to %s", file.path.name, file.path.replace(destination).parent)

    def keep_stage(self, destination: Path, has_other_env: bool) -> None:
        """Copy the latest checkpoint into a new folder, and move the best one there.

        If the env changes, the replay buffer moves too. So do the checkpoints that are kept for good, which would
        otherwise be played in an env that they never met.
        """
        destination.mkdir()
        files = self.files()
        if regular := [file for file in files if not file.is_best]:
            shutil.copyfile(regular[-1].path, destination / regular[-1].path.name)
        moving = [file.path for file in files if file.is_best]
        if has_other_env:
            for pattern in ("*.npy", "milestones", "superseded"):
                moving += self.directory.glob(pattern)
        for path in moving:
            path.rename(destination / path.name)

    def save_latest(self, checkpoint: Checkpoint, keep: int) -> Path:
        """Save a regular checkpoint, and delete all but the newest `keep`."""
        path = self._write(checkpoint, self.directory, "checkpoint")
        for file in [file for file in self._scan()[0] if file.is_own("checkpoint", checkpoint.get(RUN_ID_KEY))][:-keep]:
            if file.path != path:
                _delete(file.path)
        return path

    def save_and_keep(self, checkpoint: Checkpoint, kept: Collection[int]) -> None:
        """Save a checkpoint, then delete every one whose `env_steps` is not in `kept`."""
        self._write(checkpoint, self.directory, "checkpoint")
        for file in self.files():
            if file.is_own("checkpoint", checkpoint.get(RUN_ID_KEY)) and file.env_steps not in kept:
                _delete(file.path)

    def save_best(self, checkpoint: Checkpoint, metric: str) -> Path:
        """Save a checkpoint as the best, with `metric` and its score in the name, and delete the previous best."""
        label = re.sub(r"\W", "_", metric)
        path = self._write(
            checkpoint, self.directory, "best", f"_{label}_{score_text(checkpoint['best_performance'], 3)}"
        )
        for file in self._scan()[0]:
            if file.is_own("best", checkpoint.get(RUN_ID_KEY)) and file.path != path:
                _delete(file.path)
        return path

    def save_milestone(self, checkpoint: Checkpoint) -> Path:
        """Save a checkpoint in the `milestones` subfolder, which is never pruned."""
        return self._write(checkpoint, self.directory / "milestones", "checkpoint")

    def _write(self, checkpoint: Checkpoint, directory: Path, prefix: str, suffix: str = "") -> Path:
        path = directory / f"{_stem(prefix, checkpoint['train_step'], checkpoint['env_steps'])}{suffix}.pth"
        return self.write(checkpoint, path)

    def write(self, checkpoint: Checkpoint, path: Path) -> Path:
        """Write a checkpoint atomically. An unreadable file at `path` is kept, with the suffix .damaged."""
        try:
            remove_partial_files(path.parent, path.suffix)
            if path.exists() and isinstance(self._look_at(path), str):
                path.rename(path.with_suffix(".damaged"))
            with replacing(path) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # PyTorch raises its own on top of the system's.
            cause = next((each for each in (error, error.__context__) if isinstance(each, OSError)), OSError(error))
            raise RunError(f"Cannot write {path}: {describe_os_error(cause, 'Check that disk.')}") from error
        return path

    def _scan(self) -> tuple[list[CheckpointFile], dict[Path, str]]:
        """Return the readable files, oldest first, and the reason why each other file cannot be read."""
        # A glob would hide a denied permission.
        paths = sorted(self.directory.iterdir()) if self.directory.is_dir() else []
        found = {path: self._look_at(path) for path in paths if path.suffix == ".pth"}
        self._seen = {key: value for key, value in self._seen.items() if key[0] in found}
        files = [file for file in found.values() if isinstance(file, CheckpointFile)]
        unreadable = {path: reason for path, reason in found.items() if isinstance(reason, str)}
        # Of two with the same weights, the one that knows of the higher best score counts as the newer.
        files.sort(key=lambda file: (file.env_steps, file.train_step, file.best_performance, not file.is_best))
        return files, unreadable

    def _look_at(self, path: Path) -> CheckpointFile | str:
        key = path, 0, 0
        with contextlib.suppress(OSError):
            key = path, path.stat().st_size, path.stat().st_mtime_ns
        if key not in self._seen:
            try:
                contents = read_checkpoint(path)
                best = float(contents.get("best_performance", NO_BEST))
                self._seen[key] = CheckpointFile(
                    path, contents["env_steps"], contents["train_step"], best, contents.get(RUN_ID_KEY)
                )
            except UnreadableCheckpoint as reason:
                self._seen[key] = str(reason)
        return self._seen[key]


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:  # The new checkpoint is safe, which is what matters.
        log.warning("Cannot delete the older %s: %s. Delete it yourself.", path, error.strerror)


def _stem(prefix: str, train_step: int, env_steps: int) -> str:
    return f"{prefix}_{train_step:09d}_{env_steps}"


def find_agent(folder: RunFolder, kind: str) -> CheckpointFile:
    """Find the "latest" or "best" checkpoint of a policy, or raise UsageError if it has none."""
    checkpoint = CheckpointStore(folder.checkpoints).find(kind)
    if checkpoint is None:
        raise UsageError(f"{folder.checkpoints} holds no checkpoint yet. Train the agent first.")
    return checkpoint
