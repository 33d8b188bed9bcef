"""Elementwise work, done by `native/csrc/elementwise.h` on the CPU if that was compiled, and by PyTorch otherwise."""

import ctypes
import importlib.util
import itertools
from typing import Any

import torch
from torch import Tensor

C_TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16"}
MOST_SUMMED_ROWS = 32_768  # beyond it a sum of squares overflows 32 bits
VERSIONS = {"plain": "portable C", "avx2": "AVX2", "avx512": "AVX-512"}  # each C function is compiled once for each

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_ARGUMENTS: dict[str, list[Any]] = {
    "add_deviations": [*[_POINTER] * 4, _COUNT, _COUNT],
    "resize_rgb": [*[_POINTER] * 4, _COUNT, _COUNT, _COUNT],
    **{f"normalize_{kind}": [*[_POINTER] * 4, _COUNT, _COUNT, ctypes.c_float] for kind in C_TYPES.values()},
    **{f"{name}_{kind}": [_POINTER, _POINTER, _COUNT] for name in ("elu", "tanh") for kind in C_TYPES.values()},
}


def _load() -> tuple[ctypes.CDLL | None, list[str]]:
    """Return the library, if it was compiled, and the versions that this CPU can run, the fastest last."""
    found = importlib.util.find_spec("sf_core.models._kernels")
    if found is None or found.origin is None:
        return None, []
    try:
        library = ctypes.CDLL(found.origin)
        versions = list(VERSIONS)[: library.usable_versions()]
        for version, (name, arguments) in itertools.product(versions, _ARGUMENTS.items()):
            getattr(library, f"{name}_{version}").argtypes = arguments
    except (OSError, AttributeError):  # built for another machine, or from other sources
        return None, []
    return library, versions


LIBRARY, USABLE_VERSIONS = _load()


def c_function(name: str) -> Any:
    """Return the fastest usable version of a function of the library."""
    return getattr(LIBRARY, f"{name}_{USABLE_VERSIONS[-1]}")


def normalize(batch: Tensor, shift: Tensor, scale: Tensor, limit: float, dtype: torch.dtype) -> Tensor:
    """Compute (batch - shift) * scale in float32, clip it to [-limit, limit], and convert it to `dtype`."""
    if not (_is_native_bytes(batch) and batch.shape[1:] == shift.shape and shift.dtype is torch.float32):
        if batch.dtype is torch.uint8:  # a GPU converts bytes as it subtracts, which is slow on a CPU
            centred = batch - shift if batch.is_cuda else batch.float().sub_(shift)
        else:
            centred = batch.float() - shift
        return centred.mul_(scale).clamp_(-limit, limit).to(dtype)
    out = torch.empty(batch.shape, dtype=dtype)
    pointers = (tensor.data_ptr() for tensor in (batch, out, shift, scale))
    _kernel("normalize", dtype)(*pointers, len(batch), shift.numel(), limit)
    return out


def deviation_sums(batch: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Sum (batch - centre) and its square over the first axis. `centre` is one sample."""
    if LIBRARY is None or not (_is_native_bytes(batch) and len(batch) <= MOST_SUMMED_ROWS):
        deviations = batch.to(torch.float32, copy=True).sub_(centre.float())
        return deviations.sum(0), deviations.square_().sum(0)
    total, squares = torch.zeros(2, *centre.shape, dtype=torch.int32)
    pointers = (tensor.data_ptr() for tensor in (batch, centre, total, squares))
    c_function("add_deviations")(*pointers, len(batch), centre.numel())
    return total, squares


def activate(name: str, x: Tensor) -> Tensor:
    """Apply the activation `name`, "elu" or "tanh"."""
    if not (_is_native(x) and x.dtype in C_TYPES):
        return torch.nn.functional.elu(x) if name == "elu" else x.tanh()
    return _Activation.apply(name, x) if x.requires_grad else _activated(name, x)


class _Activation(torch.autograd.Function):
    """The C kernel of an activation, with PyTorch's backward pass."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor) -> Tensor:
        out = _activated(name, x)
        ctx.name_of_function = name
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (out,) = ctx.saved_tensors
        if ctx.name_of_function == "elu":
            return None, torch.ops.aten.elu_backward.default(gradient, 1, 1, 1, True, out)
        return None, torch.ops.aten.tanh_backward.default(gradient, out)


def _activated(name: str, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    if out.stride() != x.stride():  # it has gaps or repeats
        x = torch.empty_like(out).copy_(x)
    _kernel(name, x.dtype)(x.data_ptr(), out.data_ptr(), x.numel())
    return out


def _kernel(name: str, dtype: torch.dtype) -> Any:
    return c_function(f"{name}_{C_TYPES[dtype]}")


def _is_native(x: Tensor) -> bool:
    return LIBRARY is not None and x.is_cpu and type(x) is Tensor  # a tracer's subclass holds no data


def _is_native_bytes(batch: Tensor) -> bool:
    return batch.dtype is torch.uint8 and _is_native(batch) and batch.is_contiguous()
