"""Choosing a device, a precision and a number of threads, and moving data there."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from sf_core.errors import UsageError

CPU = torch.device("cpu")


def usable_gpus(wanted: str, count: int) -> list[torch.device]:
    """The GPUs that a value of --device allows, on a machine that has `count`."""
    if wanted == "cpu" or (wanted == "auto" and not count):
        return []
    if not count:
        raise UsageError(
            f"--device={wanted}, but PyTorch finds no CUDA device. Use --device=cpu, or install a CUDA build."
        )
    named = wanted.partition(":")[2]
    if named and int(named) >= count:
        raise UsageError(f"--device={wanted}, but the last GPU that PyTorch finds is cuda:{count - 1}. Choose another.")
    return [torch.device("cuda", index) for index in ([int(named)] if named else range(count))]


def count_gpus(wanted: str) -> int:
    """A run that is told to stay on the CPU never loads CUDA's driver."""
    return torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0


def choose_device(wanted: str) -> torch.device:
    """The one device that plays a trained agent."""
    return next(iter(usable_gpus(wanted, count_gpus(wanted))), CPU)


def learner_devices(device: torch.device, count: int, first: int = 0) -> list[torch.device]:
    """The GPUs in turn."""
    if device == CPU:
        return [CPU] * count
    return [torch.device("cuda", (first + index) % torch.cuda.device_count()) for index in range(count)]


def inference_devices(learners: Sequence[torch.device], gpus: Sequence[int]) -> list[torch.device]:
    if learners[0].type != "cuda" or not gpus:
        return list(dict.fromkeys(learners))
    if max(gpus) >= (count := torch.cuda.device_count()):
        raise UsageError(f"--inference_gpus names GPU {max(gpus)}, but PyTorch finds {count}. Count them from 0.")
    return [torch.device("cuda", index) for index in gpus]


def cpu_has_native_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        in_hardware = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:  # older releases of PyTorch
        in_hardware = any(getattr(torch.cpu, f"_is_{name}_supported")() for name in ("avx512_bf16", "amx_tile"))
    # oneDNN does the arithmetic, and can be absent or held to older instructions.
    return bool(in_hardware and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def choose_precision(wanted: str, device: torch.device, has_images: bool) -> torch.dtype:
    on_cpu = device.type == "cpu"
    if wanted == "bfloat16" and on_cpu and not cpu_has_native_bfloat16():
        raise UsageError("This CPU only emulates bfloat16, about 50 times slower than float32. Use --precision=auto.")
    # A small vector model spends more on conversions than it saves.
    pays_off = on_cpu and has_images and cpu_has_native_bfloat16()
    return torch.bfloat16 if wanted == "bfloat16" or (wanted == "auto" and pays_off) else torch.float32


def dtype_of_products(operand: Tensor) -> torch.dtype:
    """What autocast, if it is on, would turn this into."""
    kind = "cuda" if operand.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32


@contextlib.contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Left alone, PyTorch and BLAS each start a thread per core in every process."""
    before = torch.get_num_threads()
    with threadpool_limits(threads):
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def make_repeatable(device: torch.device) -> None:
    """Call it before the device is used. The CPU's kernels repeat anyway, on a fixed number of threads."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)


def staging_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from without blocking."""
    return torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    """Finish pending copies, before a staging buffer is read or reused."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
