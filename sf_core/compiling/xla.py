"""Compiling for the CPU with XLA, which JAX ships. It needs no C compiler."""

import contextlib
import functools
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import numpy as np
from torch import Tensor

from sf_core.compiling import cache
from sf_core.compiling.compiler import Compiler, Output
from sf_core.compiling.tracing import CompileError, Trace, trace
from sf_core.errors import UsageError
from sf_core.process_state import environment_variable

log = logging.getLogger(__name__)

ALIGNMENT = 64  # bytes; XLA reads only such memory in place
REFUSED = 3  # the status with which `lowering.py` gives its reason
THREADS = "PJRT_NPROC"
ENVIRONMENT = {
    **{"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_TRACEBACK_FILTERING": "off", THREADS: "1"},
    # The operators' barriers must outlast fusion. The pass that makes a small loop one kernel then fails on them.
    "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512 "
    "--xla_disable_hlo_passes=cse_barrier_expander,small-while-loop-hoisting",
}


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
        keys = [cache.key_of(program, repr(ENVIRONMENT)) for program in programs]
        found: dict[str, Any] = {key: self.executables.get(key) or cache.load(key) for key in keys}
        if missing := {key: program for key, program in zip(keys, programs, strict=True) if not found[key]}:
            log.info("Compiling, which takes a few seconds. Later runs of this model will reuse the result.")
        with contextlib.ExitStack() as stack:
            for key, finish in [(key, self._start_compiler(program, stack)) for key, program in missing.items()]:
                found[key] = finish()
                if isinstance(found[key], bytes):
                    cache.store(key, found[key])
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
