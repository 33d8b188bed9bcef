"""NumPy arrays in memory that child processes share."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

ALIGNMENT = 64  # This is a cache line.
MFD_CLOEXEC = 1

Shapes = Mapping[str, tuple[tuple[int, ...], npt.DTypeLike]]


def size_of(shapes: Shapes) -> int:
    """Return the total size of the arrays in bytes."""
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes.values())


class Descriptor(int):
    """A file descriptor that a new process inherits if it is among that process's arguments."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("Shared memory can be passed to a process only as it starts.")


class SharedArrays(dict[str, np.ndarray]):
    """A dict of zeroed arrays in one anonymous file, which the system frees when its last process exits or is killed.

    Pass it to a process as it starts. Pages that are never touched take no memory.
    """

    def __init__(self, shapes: Shapes, descriptor: int | None = None) -> None:
        offsets = {}
        size = 0
        for name, (shape, dtype) in shapes.items():
            offsets[name] = size
            size += math.ceil(size_of({name: (shape, dtype)}) / ALIGNMENT) * ALIGNMENT
        self._shapes = shapes
        self._descriptor = _nameless_file(size) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor)
        memory = mmap.mmap(self._descriptor, size)
        super().__init__({name: np.ndarray(*shapes[name], memory, offset) for name, offset in offsets.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArrays, (self._shapes, Descriptor(self._descriptor))


def _nameless_file(size: int) -> int:
    # It is not limited by the size of /dev/shm, which containers keep small. Conda's Python lacks os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if (descriptor := memfd_create(b"sample-forge", MFD_CLOEXEC) if memfd_create else -1) < 0:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
