"""The compiled functions of the native path, in the version that suits this CPU."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from sf_core.models import kernels
from sf_core.native.structs import SIZE_OF_STRUCTS, Learner, Network, Pointer, Trajectories

VERSIONS = {"plain": "portable C", "avx2": "AVX2", "avx512": "AVX-512"}


class Functions(NamedTuple):
    """`csrc/act.h` and `csrc/ppo.h` describe these. ctypes releases the GIL while they run."""

    act: Callable[..., None]
    update: Callable[..., None]


def usable_versions() -> list[str]:
    """List the versions that this CPU can run, the fastest last. It is empty if these sources were not compiled."""
    library = kernels.LIBRARY
    if library is None or not hasattr(library, "size_of_structs") or library.size_of_structs() != SIZE_OF_STRUCTS:
        return []
    return list(VERSIONS)[: library.usable_versions()]


def load_functions() -> Functions:
    version, to, count = usable_versions()[-1], ctypes.POINTER, ctypes.c_int64
    act, update = (getattr(kernels.LIBRARY, f"{name}_{version}") for name in Functions._fields)
    act.argtypes = [to(Network), to(Trajectories), count, Pointer, count, to(ctypes.c_uint64)]
    update.argtypes = [to(Learner), Pointer, count, count, Pointer]
    act.restype = update.restype = None
    return Functions(act, update)
