"""The failures that are reported as a message, not as a traceback of ours."""

import contextlib
import difflib
import errno
import importlib.util
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

_NO_ROOM = "Make room on that disk."
_NO_RIGHT = "Change its owner or permissions, or use another folder."
REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), _NO_ROOM),
    **dict.fromkeys((errno.EACCES, errno.EPERM), _NO_RIGHT),
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk.",
    errno.EROFS: "Use a folder that can be written to.",
}
OUT_OF_MEMORY = (
    "Memory ran out. Raise its limit (ulimit -v, or the container's), or lower --num_workers, --num_envs_per_worker "
    "or --batch_size."
)
OUT_OF_GPU_MEMORY = (
    "The GPU's memory ran out. Lower --batch_size, --rollout or SAC's --replay_buffer_size, or give a simulator "
    "fewer copies."
)
GPU_IS_BUSY = (
    "The GPU is busy, or in exclusive-process mode, which admits one process. Add --inference=inline, so that only "
    "the learner uses it, or choose another with --device."
)


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy; the CLI exits with status 2."""


class RunError(RuntimeError):
    """A run or an upload failed; the CLI exits with status 1.

    If the user's code raised an exception, the message has its traceback, and `__cause__` is that exception.
    """


class EnvFault(RunError):
    """An env broke Gymnasium's contract. The message names the fault and the fix."""


class RankLost(RunError):
    """Another rank has failed or exited. No exchange is half done, so the weights are those of the last full step."""


class SimulatorLost(RuntimeError):
    """An env that can be built only once in a process has failed, so only a new process can go on."""


def describe_os_error(error: OSError, otherwise: str) -> str:
    """Format the system's reason with its remedy, or with `otherwise` if it has no usual one."""
    return f"{error.strerror or error}. {REMEDIES.get(error.errno or 0, otherwise)}"


def describe_shortage(error: BaseException) -> str:
    """Return the message for an error that means a lack of memory or of a free GPU, and nothing for any other."""
    text = _library_message(error)
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or "DefaultCPUAllocator" in text:
        return OUT_OF_MEMORY
    if re.search(r"CUDA (error: )?out of memory|CU\w+_STATUS_ALLOC_FAILED", text):
        return OUT_OF_GPU_MEMORY
    return GPU_IS_BUSY if "busy or unavailable" in text else ""


def is_cuda_error(error: BaseException) -> bool:
    """Return whether CUDA has failed, which may leave the process unable to use its GPU again."""
    return bool(re.search(r"CUDA error|cuDNN error|CU\w+_STATUS_", _library_message(error)))


def _library_message(error: BaseException) -> str:
    """PyTorch tells its errors apart only by their text. Ours may quote one."""
    return str(error) if isinstance(error, RuntimeError) and not isinstance(error, RunError) else ""


@contextlib.contextmanager
def explaining_system_errors() -> Iterator[None]:
    """Turn a full disk, a denied permission or a lack of memory into a RunError of one line."""
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        if shortage := describe_shortage(error):
            raise RunError(shortage) from error
        if isinstance(error, OSError) and error.errno in REMEDIES:
            raise RunError(f"Cannot use {error.filename or 'a file'}: {describe_os_error(error, '')}") from error
        raise


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str, prefix: str = "") -> str:
    """Suggest up to three candidates that resemble `name`, each after `prefix`, or else return `otherwise`."""
    matches = difflib.get_close_matches(name, list(candidates), n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(prefix + match for match in matches)}?" if matches else otherwise


def require_extra(extra: str, module: str, feature: str) -> None:
    """Raise a UsageError with the command that installs `extra`, if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{feature} needs the {extra} extra. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return the pip command that installs an extra.

    It names the extra's own packages, so it works from any folder although sample-forge is on no package index.
    """
    lines = [line for each in metadata.distributions(name="sample-forge") for line in each.requires or ()]
    marked = (line.partition(";") for line in dict.fromkeys(lines))
    packages = [package.strip() for package, _, marker in marked if marker.strip() == f'extra == "{extra}"']
    return shlex.join(
        [sys.executable, "-m", "pip", "install", *(packages or [f"{Path(__file__).parents[1]}[{extra}]"])]
    )
