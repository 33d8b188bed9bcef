"""The compiled functions of the native path, in the version that suits this CPU."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from sf_core.models import kernels
from sf_core.native.structs import SIZE_OF_STRUCTS, Learner, Network, Pointer, SoftLearner, Trajectories


class Functions(NamedTuple):
    """`csrc/act.h`, `ppo.h` and `sac.h` describe these. ctypes releases the GIL while they run."""

    act: Callable[..., None]
    update: Callable[..., None]
    soft_update: Callable[..., None]


def is_compiled() -> bool:
    """Whether there is a library, built from these sources."""
    return kernels.LIBRARY is not None and kernels.LIBRARY.size_of_structs() == SIZE_OF_STRUCTS


def load_functions() -> Functions:
    to, count = ctypes.POINTER, ctypes.c_int64
    act, update, soft_update = map(kernels.c_function, Functions._fields)
    act.argtypes = [to(Network), to(Trajectories), count, Pointer, count, to(ctypes.c_uint64)]
    update.argtypes = [to(Learner), Pointer, count, count, Pointer]
    soft_update.argtypes = [to(SoftLearner), count, count, Pointer]
    act.restype = update.restype = soft_update.restype = None
    return Functions(act, update, soft_update)
