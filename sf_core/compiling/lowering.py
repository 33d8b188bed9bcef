"""The compiler's process: it reads a traced program from standard input, and writes XLA's executable to the output.

It is a process of its own, so that JAX's global settings, its memory and any crash stay out of the run.
"""

import json
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sf_core.compiling.operators import OPERATORS, cast


def run_steps(steps: list[Any], values: dict[int, Any]) -> None:
    """Add the results of each step to `values`, which are by number."""
    for name, arguments, named, results in steps:
        if not any(math.prod(result["shape"]) for result in results):
            found: Any = [0] * len(results)
        elif name == "loop":
            found = _loop(named, values, *_read(arguments, values))
        elif name in OPERATORS:
            # A Python float would make a product with a mask float64.
            number = np.float32 if results[0]["dtype"] == "float32" else float
            arguments = [number(each) if type(each) is float else each for each in _read(arguments, values)]
            found = OPERATORS[name](*arguments, **_read(named, values))
        else:
            print(f"the compiler does not know the operator aten.{name}", file=sys.stderr)
            sys.exit(3)
        for result, array in zip(results, found if isinstance(found, list | tuple) else [found], strict=True):
            array = cast(array, result["dtype"])
            shape = result["shape"]
            fits = array.size == math.prod(shape)
            values[result["value"]] = array.reshape(shape) if fits else jnp.broadcast_to(array, shape)


def _loop(body: dict[str, Any], values: dict[int, Any], carried: list[Any], sequences: list[Any]) -> list[Any]:
    def one_pass(carried: list[Any], items: list[Any]) -> tuple[Any, ...]:
        inputs = [*body["inputs"][0], *body["inputs"][1]]
        scope = values | {
            value["value"]: array
            for value, array in zip(inputs, carried + jax.lax.optimization_barrier(items), strict=True)
        }
        run_steps(body["steps"], scope)
        return tuple(_read(body["outputs"], scope))

    return [array for scope in jax.lax.scan(one_pass, carried, sequences) for array in scope]


def _read(tree: Any, values: dict[int, Any]) -> Any:
    if isinstance(tree, dict):
        is_value = "shape" in tree
        return values[tree["value"]] if is_value else {name: _read(each, values) for name, each in tree.items()}
    return [_read(each, values) for each in tree] if isinstance(tree, list) else tree


def compile_program(program: dict[str, Any]) -> bytes:
    """Compile it to a function that joins its outputs into one array of each dtype, since each costs microseconds."""

    def function(*inputs: Any) -> list[Any]:
        values = {value["value"]: array for value, array in zip(program["inputs"], inputs, strict=True)}
        run_steps(program["steps"], values)
        by_dtype: dict[str, list[Any]] = {}
        for output in program["outputs"]:
            by_dtype.setdefault(output["dtype"], []).append(values[output["value"]].ravel())
        return [OPERATORS["cat"](arrays) for arrays in by_dtype.values()]

    shapes = [jax.ShapeDtypeStruct(value["shape"], value["dtype"]) for value in program["inputs"]]
    executable: Any = jax.jit(function, keep_unused=True).lower(*shapes).compile().runtime_executable()
    return executable.client.serialize_executable(executable)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_program(json.load(sys.stdin)))
