"""A policy's checkpoint files. Which is the latest, or the best, is read from their contents, never their names."""

import logging
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from sf_core.errors import UsageError
from sf_core.experiment.atomic import replacing
from sf_core.experiment.checkpoint_format import FORMAT_VERSION, NO_BEST, Checkpoint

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


class UnreadableCheckpoint(Exception):
    pass


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    env_steps: int
    train_step: int
    best_performance: float

    @property
    def is_best(self) -> bool:
        return self.path.name.startswith("best")

    def named_by_us(self, prefix: str) -> bool:
        """Only such files are ever deleted. One that was copied in under another name is the user's."""
        return re.fullmatch(rf"{_stem(prefix, self.train_step, self.env_steps)}(_.+)?\.pth", self.path.name) is not None


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UnreadableCheckpoint("it holds objects other than tensors and plain values") from None
    except Exception as error:  # damage can surface as nearly any error
        raise UnreadableCheckpoint("it is damaged, or not a PyTorch file") from error
    expected = {"model": dict, "env_steps": int, "train_step": int}
    if not isinstance(checkpoint, dict) or not all(isinstance(checkpoint.get(k), t) for k, t in expected.items()):
        raise UnreadableCheckpoint("it lacks a model or its step counts")
    if checkpoint.get("format_version", 0) > FORMAT_VERSION:
        raise UsageError(f"{path} was written by a newer sample-forge. Upgrade to open it.")
    return checkpoint


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find(self, kind: str) -> CheckpointFile | None:
        """The "latest" or "best" checkpoint, or None if there are no files at all."""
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

    def set_aside_after(self, start: CheckpointFile) -> None:
        """Training from an earlier checkpoint abandons the later ones, which would otherwise pass for the latest."""
        for file in self._scan()[0]:
            if file.env_steps > start.env_steps:
                destination = self.directory / "superseded" / file.path.name
                destination.parent.mkdir(exist_ok=True)
                log.info("Moved %s to %s", file.path.name, file.path.replace(destination).parent)

    def save_latest(self, checkpoint: Checkpoint, keep: int) -> Path:
        path = self._write(checkpoint, self.directory, "checkpoint")
        for file in [file for file in self._scan()[0] if file.named_by_us("checkpoint")][:-keep]:
            if file.path != path:
                file.path.unlink()
        return path

    def save_best(self, checkpoint: Checkpoint, metric: str) -> Path:
        label = re.sub(r"\W", "_", metric)
        path = self._write(checkpoint, self.directory, "best", f"_{label}_{checkpoint['best_performance']:.3f}")
        for file in self._scan()[0]:
            if file.named_by_us("best") and file.path != path:
                file.path.unlink()
        return path

    def save_milestone(self, checkpoint: Checkpoint) -> Path:
        return self._write(checkpoint, self.directory / "milestones", "checkpoint")

    def _write(self, checkpoint: Checkpoint, directory: Path, prefix: str, suffix: str = "") -> Path:
        path = directory / f"{_stem(prefix, checkpoint['train_step'], checkpoint['env_steps'])}{suffix}.pth"
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)
        return path

    def _scan(self) -> tuple[list[CheckpointFile], dict[Path, str]]:
        """The readable files from oldest to newest, and why the others cannot be read."""
        files, unreadable = [], {}
        for path in sorted(self.directory.glob("*.pth")):
            try:
                contents = read_checkpoint(path)
            except UnreadableCheckpoint as reason:
                unreadable[path] = str(reason)
                continue
            best = float(contents.get("best_performance", NO_BEST))
            files.append(CheckpointFile(path, contents["env_steps"], contents["train_step"], best))
        return sorted(files, key=lambda file: (file.env_steps, file.train_step, not file.is_best)), unreadable


def _stem(prefix: str, train_step: int, env_steps: int) -> str:
    return f"{prefix}_{train_step:09d}_{env_steps}"
