"""The user's cache of executables. It is safe to delete, and a run does without it if it cannot be used."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

from sf_core.atomic import replacing

MOST_BYTES = 256 << 20


def key_of(*texts: str) -> str:
    """Hash `texts`, with all else that an executable depends on: our operators, JAX's version and the CPU."""
    return hashlib.sha256(repr((texts, _surroundings())).encode()).hexdigest()


def load(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _folder() / key
        digest, _, executable = path.read_bytes().partition(b"\n")
        if digest == _digest(executable):  # XLA may crash on a damaged one
            os.utime(path)
            return executable
    return None


def store(key: str, executable: bytes) -> None:
    """Add an executable, and delete those that have been unused for longest if the cache is too large."""
    with contextlib.suppress(OSError):
        with replacing(_folder() / key) as temporary:
            temporary.write_bytes(_digest(executable) + b"\n" + executable)
        total = 0
        for path in sorted(_folder().iterdir(), key=lambda path: -path.stat().st_mtime):
            if (total := total + path.stat().st_size) > MOST_BYTES:
                path.unlink()


def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sample-forge", "compiled")  # noqa: PTH111
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError("What others can write must not be run.")
    return folder


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


@functools.cache
def _surroundings() -> tuple[object, ...]:
    sources = [Path(__file__).with_name(name).read_bytes() for name in ("operators.py", "lowering.py")]
    cpu: object = platform.node()
    with contextlib.suppress(OSError):
        cpu = sorted(
            set(re.findall(r"^(?:model name|flags|Features|CPU part).*", Path("/proc/cpuinfo").read_text(), re.M))
        )
    return sources, [importlib.metadata.version(name) for name in ("jax", "jaxlib")], platform.machine(), cpu
