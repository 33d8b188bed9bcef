"""Compiling for the CPU with XLA, which JAX ships, and the user's cache of executables.

XLA needs no C compiler. The cache is safe to delete, and a run does without it if it cannot be used."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

import numpy as np
from torch import Tensor

from sf_core.compiling.compiler import Compiler, Output
from sf_core.compiling.tracing import CompileError, Trace, trace
from sf_core.errors import UsageError
from sf_core.files import replacing
from sf_core.process_state import environment_variable

log = logging.getLogger(__name__)


ALIGNMENT = 64  # XLA reads memory in place only if it is aligned to this many bytes.
REFUSED = 3  # `lowering.py` exits with this status when it gives a reason.
THREADS = "PJRT_NPROC"
ENVIRONMENT = {
    **{"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_TRACEBACK_FILTERING": "off", THREADS: "1"},
    # The operators' barriers must outlast fusion. The pass that makes a small loop one kernel then fails on them.
    "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512 "
    "--xla_disable_hlo_passes=cse_barrier_expander,small-while-loop-hoisting",
}

MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Xla(Compiler):
    """Traces a function, and runs its executable on the function's own tensors.

    `executables` go with it to other processes. What it cannot compile runs eagerly, unless it `is_required`.
    """

    is_required: bool = True
    threads: int = 1
    executables: dict[str, bytes] = field(default_factory=dict, repr=False)
    while_waiting: Callable[[], object] = bool
    is_eager = False

    def calling(self, while_waiting: Callable[[], object]) -> "Xla":
        return replace(self, while_waiting=while_waiting)

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        try:
            traced = trace(function)
            (executable,) = self.compile([traced.program])
            if isinstance(executable, CompileError):
                raise executable
            return _Executable(executable, traced, self.threads)
        except CompileError as error:
            if self.is_required:
                raise UsageError(f"--compile=on, but {error}. Use --compile=auto.") from None
            log.warning("Some work runs eagerly after all, because %s.", error)
            return function

    def compile(self, programs: Collection[str]) -> list[bytes | CompileError]:
        """Return each program's executable, or why it has none. Those that no cache has are compiled side by side."""
        if programs and not all(map(importlib.util.find_spec, ("jax", "jaxlib"))):
            return [CompileError("JAX is not installed")] * len(programs)
        keys = [cache_key(program, repr(ENVIRONMENT)) for program in programs]
        found: dict[str, Any] = {key: self.executables.get(key) or load_cached(key) for key in keys}
        if missing := {key: program for key, program in zip(keys, programs, strict=True) if not found[key]}:
            log.info("Compiling, which takes a few seconds. Later runs of this model will reuse the result.")
        with contextlib.ExitStack() as stack:
            for key, finish in [(key, self._start_compiler(program, stack)) for key, program in missing.items()]:
                found[key] = finish()
                if isinstance(found[key], bytes):
                    store_cached(key, found[key])
        self.executables.update({key: each for key, each in found.items() if isinstance(each, bytes)})
        return [found[key] for key in keys]

    def _start_compiler(self, program: str, stack: contextlib.ExitStack) -> Callable[[], bytes | CompileError]:
        source, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))  # noqa: SIM115
        source.write(program.encode())
        source.seek(0)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        environment |= ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", "sf_core.compiling.lowering"]
        process = subprocess.Popen(command, stdin=source, stdout=output, stderr=errors, env=environment)
        stack.enter_context(process)
        stack.callback(process.kill)

        def finish() -> bytes | CompileError:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.02)
                self.while_waiting()
            (answer := errors if process.returncode else output).seek(0)
            if not process.returncode:
                return answer.read()
            log.debug("The compiler said: %s", said := answer.read().decode(errors="replace").strip())
            return CompileError(said.rpartition("\n")[2] if process.returncode == REFUSED else "the compiler failed")

        return finish


class _Executable(Generic[Output]):
    """Reads its inputs where they lie, and copies its results to the outputs.

    It uses jaxlib's own client, not `jax.jit`, so JAX's backends and settings stay the caller's.
    """

    def __init__(self, executable: bytes, traced: Trace, threads: int) -> None:
        self._result: Output = traced.result
        by_dtype: dict[Any, list[tuple[np.ndarray, slice]]] = {}
        for tensor in traced.outputs:
            pieces = by_dtype.setdefault(tensor.dtype, [])
            start = pieces[-1][1].stop if pieces else 0
            pieces.append((tensor.numpy().reshape(-1), slice(start, start + tensor.numel())))
        self._outputs = list(by_dtype.values())
        inputs = [each.clone() if each.data_ptr() % ALIGNMENT else each for each in traced.inputs]
        self._copies = [pair for pair in zip(inputs, traced.inputs, strict=True) if pair[0] is not pair[1]]
        try:
            self._load(executable, inputs, threads)
        except Exception as error:
            raise CompileError(f"JAX cannot run it ({str(error).partition(chr(10))[0][:200]})") from error

    def __call__(self) -> Output:
        for aligned, tensor in self._copies:
            aligned.copy_(tensor)
        results = self._execute(self._inputs).disassemble_into_single_device_arrays()
        for (result,), pieces in zip(results, self._outputs):  # noqa: B905
            joined = np.asarray(result)
            for output, place in pieces:
                output[:] = joined[place]
        return self._result

    def _load(self, executable: bytes, inputs: list[Tensor], threads: int) -> None:
        import jax  # noqa: F401  (it quietens jaxlib's log, so it comes first)
        from jaxlib import _jax

        (device,) = (client := _client(threads)).devices()
        self._execute = client.deserialize_executable(executable, _jax.DeviceList((device,)), None).execute_sharded
        self._inputs = [_jax.dlpack_managed_tensor_to_buffer(each.__dlpack__(), device, None) for each in inputs]
        if [each.unsafe_buffer_pointer() for each in self._inputs] != [each.data_ptr() for each in inputs]:
            raise ValueError("it cannot read a tensor in place")


@functools.cache
def _client(threads: int) -> Any:
    from jaxlib import xla_client

    with environment_variable(THREADS, str(threads)):
        return xla_client.make_cpu_client(asynchronous=False, num_devices=1)


def cache_key(*texts: str) -> str:
    """Hash `texts`, with all else that an executable depends on: our operators, JAX's version and the CPU."""
    return hashlib.sha256(repr((texts, _surroundings())).encode()).hexdigest()


def load_cached(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _folder() / key
        digest, _, executable = path.read_bytes().partition(b"\n")
        if digest == _digest(executable):  # XLA may crash on a damaged one
            os.utime(path)
            return executable
    return None


def store_cached(key: str, executable: bytes) -> None:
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
