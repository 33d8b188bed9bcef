"""Reading and validating one checkpoint file, which may be damaged or untrusted."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError, describe_os_error, is_out_of_memory
from sf_core.experiment.checkpoint_format import FORMAT_VERSION, Checkpoint
from sf_core.experiment.limits import MOST_CHECKPOINT_BYTES, MOST_PICKLE_BYTES, LimitExceeded, check_size, leaves_of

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
    except PermissionError as error:  # it may be sound, so an older one must not take its place
        raise UsageError(f"{path} cannot be read: {describe_os_error(error, '')}") from None
    except pickle.UnpicklingError:
        raise UnreadableCheckpoint("it holds objects other than tensors and plain values") from None
    except Exception as error:  # damage can surface as nearly any error
        if is_out_of_memory(error):
            raise
        raise UnreadableCheckpoint("it is damaged, or not a PyTorch file") from error
    _check_contents(checkpoint, path)
    return checkpoint


def _check_archive(path: Path) -> None:
    if not path.is_file():  # opening a named pipe would wait for ever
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
