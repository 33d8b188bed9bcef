"""Choosing a device, a precision and a number of threads, and moving data there."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from sf_core.errors import UsageError
from sf_core.process_state import environment_variable, shared_between_threads

CPU = torch.device("cpu")
LARGE_TEMPORARY = 500_000  # values
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def usable_gpus(name: str, count: int) -> list[torch.device]:
    """Return the GPUs that `--device=wanted` allows, on a machine that has `count`."""
    if name == "cpu" or (name == "auto" and not count):
        return []
    if not count:
        raise UsageError(
            f"--device={name}, but PyTorch finds no CUDA device. Use --device=cpu, or install a CUDA build."
        )
    named = name.partition(":")[2]
    if named and int(named) >= count:
        raise UsageError(f"--device={name}, but the last GPU that PyTorch finds is cuda:{count - 1}. Choose another.")
    return [torch.device("cuda", index) for index in ([int(named)] if named else range(count))]


def count_gpus(name: str) -> int:
    """Count the visible GPUs. With --device=cpu, return 0 without loading the CUDA driver."""
    return torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0


def choose_device(name: str) -> torch.device:
    """Choose one device for playing a trained agent: the first usable GPU, or else the CPU."""
    return next(iter(usable_gpus(name, count_gpus(name))), CPU)


def cpu_has_native_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        in_hardware = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:  # Older releases of PyTorch need this.
        in_hardware = any(getattr(torch.cpu, f"_is_{name}_supported")() for name in ("avx512_bf16", "amx_tile"))
    # oneDNN does the arithmetic, and can be absent or held to older instructions.
    return bool(in_hardware and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _gpu_has_native_bfloat16(device: torch.device) -> bool:
    """Like `is_bf16_supported(including_emulation=False)`, but for any device, not only the current one."""
    return torch.cuda.get_device_capability(device)[0] >= 8


def choose_precision(chosen: str, device: torch.device, has_images: bool) -> torch.dtype:
    """Resolve --precision. "auto" means bfloat16 only for image models on a CPU that supports it natively."""
    on_cpu = device.type == "cpu"
    if chosen == "bfloat16" and on_cpu and not cpu_has_native_bfloat16():
        raise UsageError("This CPU only emulates bfloat16, about 50 times slower than float32. Use --precision=auto.")
    if chosen == "bfloat16" and not on_cpu and not _gpu_has_native_bfloat16(device):
        name = torch.cuda.get_device_name(device)
        raise UsageError(f"This GPU ({name}) only emulates bfloat16, more slowly than float32. Use --precision=auto.")
    # A small vector model spends more on conversions than it saves.
    pays_off = on_cpu and has_images and cpu_has_native_bfloat16()
    return torch.bfloat16 if chosen == "bfloat16" or (chosen == "auto" and pays_off) else torch.float32


def dtype_of_products(operand: Tensor) -> torch.dtype:
    """Return the dtype of matrix products on the operand's device: autocast's if it is on, else float32."""
    kind = "cuda" if operand.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32


def runs_on_cpu(x: Tensor) -> bool:
    """Return whether operators on `x` simply run on the CPU, and are not being traced, exported or counted."""
    return x.is_cpu and not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack()


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `x` in another dtype, for use as a large temporary.

    glibc cannot reuse the hole that an aligned block leaves for another of the same size, and PyTorch aligns every
    block. So NumPy allocates this one, or the pieces of a batch would each leave a hole.
    """
    if not runs_on_cpu(x) or x.numel() < LARGE_TEMPORARY:
        return x.to(dtype, copy=True)
    return torch.from_numpy(np.empty(x.numel() * dtype.itemsize, np.uint8)).view(dtype).view(x.shape).copy_(x)


@contextlib.contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Limit PyTorch and BLAS to `threads` inside the block.

    By default each starts a thread per core in every process.
    """
    with _restoring_threads_at_last(), _restoring_threads():
        threadpool_limits(threads)
        torch.set_num_threads(threads)
        yield


@contextlib.contextmanager
def _restoring_threads() -> Iterator[None]:
    before = torch.get_num_threads()
    with threadpool_limits():
        try:
            yield
        finally:
            torch.set_num_threads(before)


@shared_between_threads
def _restoring_threads_at_last() -> Iterator[None]:
    """Restore the thread counts when the last concurrent run ends, since runs in threads can end in any order."""
    with _restoring_threads():
        yield


@contextlib.contextmanager
def working_on(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Make `device` the current GPU inside the block, with deterministic kernels if asked.

    Otherwise pinned memory and streams would create a CUDA context on GPU 0 as well. On a CPU this does nothing: its
    kernels are deterministic for a fixed number of threads.
    """
    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        if device.type == "cuda" and deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
        if device.type == "cuda" and deterministic and CUBLAS_WORKSPACE not in os.environ:
            undo.enter_context(environment_variable(CUBLAS_WORKSPACE, ":4096:8"))
        yield


def staging_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate host memory, pinned for a GPU, that `device` can copy to and from without blocking."""
    return torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    """Wait for the device's current stream. Call it before a staging buffer is read or reused."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
