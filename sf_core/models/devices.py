"""Choosing a device, a precision and a number of threads, and moving data there."""

import contextlib
import logging
import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from sf_core.errors import UsageError
from sf_core.process_state import environment_variable, shared_between_threads

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
LARGE_TEMPORARY = 500_000  # values
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
INSTALL_A_BUILD = "Install the build of PyTorch that fits it, as quickstart.py does"


def usable_gpus(name: str) -> list[torch.device]:
    """Return the GPUs that `--device=name` allows and that PyTorch can use. Say why any other is left unused."""
    if name == "cpu":  # This does not load the CUDA driver.
        return []
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own account of these faults takes many lines.
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        named = name.partition(":")[2]
        if named and 0 < count <= int(named):
            last = f"cuda:{count - 1}"
            raise UsageError(f"--device={name}, but the last GPU that PyTorch finds is {last}. Choose another.")
        wanted = [torch.device("cuda", index) for index in ([int(named)] if named and count else range(count))]
        gpus = list(filter(_has_kernels, wanted))
        faults = [_lack_of_kernels(gpu) for gpu in wanted if gpu not in gpus] if count else _unseen_gpus()
    if not gpus and name != "auto":
        fault = faults[0] if faults else "PyTorch finds no CUDA device"
        raise UsageError(f"--device={name}, but {fault}. {INSTALL_A_BUILD}, or use --device=cpu.")
    for fault in dict.fromkeys(faults):
        log.warning(f"A GPU is left unused, because {fault}. {INSTALL_A_BUILD}.")
    return gpus


def _has_kernels(gpu: torch.device) -> bool:
    """A binary, "sm_80", runs on later GPUs of its major version, and PTX, "compute_80", on every later one."""
    major, minor = torch.cuda.get_device_capability(gpu)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list() if torch.version.cuda else ()))
    return not built or any(
        (int(its_major), int(its_minor)) <= (major, minor) and (kind == "compute" or int(its_major) == major)
        for kind, its_major, its_minor in built
    )


def _lack_of_kernels(gpu: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(gpu)
    card = f"{torch.cuda.get_device_name(gpu)} (compute capability {major}.{minor})"
    return f"PyTorch's build for CUDA {torch.version.cuda} has no kernels for the {card}"


def _unseen_gpus() -> list[str]:
    """Say why PyTorch finds none of the GPUs that the driver lists, unless the user has hidden them."""
    if not (tool := shutil.which("nvidia-smi")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = [tool, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    cards = re.findall(r"^(.+), ([\d.]+)$", subprocess.run(query, capture_output=True, text=True).stdout, re.MULTILINE)
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs"
    return [f"PyTorch's build for {build} cannot use the {card} with driver {driver}" for card, driver in cards]


def choose_device(name: str) -> torch.device:
    """Choose one device for playing a trained agent: the first usable GPU, or else the CPU."""
    return next(iter(usable_gpus(name)), CPU)


def cpu_has_native_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        in_hardware = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:  # Older releases of PyTorch need this.
        in_hardware = any(getattr(torch.cpu, f"_is_{name}_supported")() for name in ("avx512_bf16", "amx_tile"))
    # oneDNN does the arithmetic, and can be absent or held to older instructions.
    return bool(in_hardware and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _is_ampere_or_later(device: torch.device) -> bool:
    """Return whether a GPU computes in bfloat16 and TF32 natively."""
    return torch.cuda.get_device_capability(device)[0] >= 8


def choose_precision(chosen: str, device: torch.device, has_images: bool) -> torch.dtype:
    """Resolve --precision. "auto" means bfloat16 only for image models on a CPU that supports it natively."""
    on_cpu = device.type == "cpu"
    if chosen == "bfloat16" and on_cpu and not cpu_has_native_bfloat16():
        raise UsageError("This CPU only emulates bfloat16, about 50 times slower than float32. Use --precision=auto.")
    if chosen == "bfloat16" and not on_cpu and not _is_ampere_or_later(device):
        name = torch.cuda.get_device_name(device)
        raise UsageError(f"This GPU ({name}) only emulates bfloat16, more slowly than float32. Use --precision=auto.")
    # A small vector model spends more on conversions than it saves.
    pays_off = on_cpu and has_images and cpu_has_native_bfloat16()
    return torch.bfloat16 if chosen == "bfloat16" or (chosen == "auto" and pays_off) else torch.float32


def uses_tf32(chosen: str, device: torch.device) -> bool:
    """Return whether --precision lets float32 products round their inputs to TF32, which has 10 bits of mantissa."""
    return chosen != "float32" and device.type == "cuda" and _is_ampere_or_later(device)


def describe_device(device: torch.device, precision: torch.dtype, tf32: bool) -> str:
    """Name a device and its arithmetic, for the log."""
    place = f"CUDA {device.index} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "CPU"
    return f"{place}, {'TF32' if tf32 and precision is torch.float32 else str(precision).removeprefix('torch.')}"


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
    with _restoring_threads_at_last():
        before = torch.get_num_threads()
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            try:
                yield
            finally:
                torch.set_num_threads(before)


@shared_between_threads
def _restoring_threads_at_last() -> Iterator[None]:
    """Restore the thread counts when the last concurrent run ends, since runs in threads can end in any order."""
    before = torch.get_num_threads()
    original = threadpool_limits()
    try:
        yield
    finally:
        with original:  # Its exit restores them, but only in the thread that entered it.
            torch.set_num_threads(before)


@contextlib.contextmanager
def working_on(device: torch.device, deterministic: bool = False, tf32: bool = False) -> Iterator[None]:
    """Make `device` the current GPU inside the block, with deterministic kernels and TF32 only if asked.

    Otherwise pinned memory and streams would create a CUDA context on GPU 0 as well. On a CPU this does nothing: its
    kernels are deterministic for a fixed number of threads.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _allowing_tf32(tf32), contextlib.ExitStack() as undo:
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
        if deterministic and CUBLAS_WORKSPACE not in os.environ:
            undo.enter_context(environment_variable(CUBLAS_WORKSPACE, ":4096:8"))
        yield


@contextlib.contextmanager
def _allowing_tf32(allowed: bool) -> Iterator[None]:
    """Set TF32 for matrix products and convolutions alike. By default PyTorch uses it for convolutions alone."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    # PyTorch 2.9 added `fp32_precision`, and refuses to read `allow_tf32` once a library has set that.
    if hasattr(cudnn, "conv"):
        before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    else:
        before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def staging_buffer(shape: tuple[int, ...], like: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Allocate a tensor beside `like`, of its dtype, that `device` can copy to and from without blocking."""
    if isinstance(like, Tensor):
        return like.new_zeros(shape)
    return torch.zeros(shape, dtype=torch.from_numpy(like).dtype, pin_memory=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    """Wait for the device's current stream. Call it before a staging buffer is read or reused."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
