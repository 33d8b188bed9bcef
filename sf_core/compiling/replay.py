"""Replaying a small function on a CPU, as a CUDA graph does on a GPU. It is ready in milliseconds, unlike XLA.

The function runs once, and every tensor that it makes is kept. A replay repeats only the calls that its result depends
on, and writes to those same tensors. So modules, views and shapes cost nothing. Where NumPy has the operator, it does
the work, in a third of PyTorch's time on a few rows.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sf_core.compiling.compiler import Compiler, Output

Step = Callable[[], object]

# Rows are multiplied a few at a time, since NumPy's BLAS uses threads for more multiplications than this. They and
# PyTorch's would hold each other up for milliseconds.
LARGEST_PRODUCT = 2**18
# Above this many weights, or multiplications in all, a layer is left to oneDNN.
LARGEST_LAYER = 2**13
LARGEST_LAYER_WORK = 2**22


class Replay(Compiler):
    """Records a function without gradients, whose Python reads no tensor's value. Recording runs it once."""

    is_eager = False

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        with torch.inference_mode(False), torch.no_grad(), _Recorder() as recorder:
            result = function()
        steps = [step for call in _needed_for(result, recorder.calls) for step in _steps_of(call)]

        def replay() -> Output:
            with np.errstate(all="ignore"):  # PyTorch does not warn of an overflow either.
                for step in steps:
                    step()
            return result

        return replay


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    written: list[Tensor]
    in_place: bool


class _Recorder(TorchFunctionMode):
    """Lists the calls that write to a tensor, be it a new one or an argument."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors_in((args, kwargs))
        # A tensor from inference mode has no version, and cannot be changed here.
        versions = [(tensor, tensor._version) for tensor in given if not tensor.is_inference()]
        result = func(*args, **kwargs)
        if changed := [tensor for tensor, version in versions if tensor._version != version]:
            self.calls.append(_Call(func, args, kwargs, changed, in_place=True))
        elif _storages(result) - _storages(given):
            self.calls.append(_Call(func, args, kwargs, _tensors_in(result), in_place=False))
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors_in(tree) if tensor.numel()}


def _needed_for(result: Any, calls: list[_Call]) -> list[_Call]:
    """Leave out the calls that affect neither the result nor an older tensor, such as an unused critic's."""
    made = _storages([call.written for call in calls if not call.in_place])
    needed = _storages(result) | (_storages([call.written for call in calls]) - made)
    kept = []
    for call in reversed(calls):
        if needed & _storages(call.written):
            kept.append(call)
            needed |= _storages((call.arguments, call.keywords))
    return kept[::-1]


def _steps_of(call: _Call) -> list[Step]:
    """Return NumPy's steps for a call whose floats are all float32, and otherwise a step that repeats it."""
    function, arguments, keywords, written, in_place = call
    floats = {tensor.dtype for tensor in _tensors_in((arguments, written)) if tensor.is_floating_point()}
    if (make_steps := NUMPY_STEPS.get(function.__name__.strip("_"))) and floats == {torch.float32} and not keywords:
        with contextlib.suppress(TypeError):  # It was called in another form.
            return make_steps(*tree_map_only(Tensor, lambda each: each.detach().numpy(), (written[0], *arguments)))
    repeat = partial(function, *arguments, **keywords)
    if in_place:
        return [repeat]
    if len(written) == 1:
        return [lambda: written[0].copy_(result if isinstance(result := repeat(), Tensor) else result[0])]
    return [lambda: torch._foreach_copy_(written, _tensors_in(repeat()))]


def _elementwise(operator: np.ufunc) -> Callable[..., list[Step]]:
    def steps(out: np.ndarray, *operands: Any) -> list[Step]:
        if len(operands) != operator.nin:
            raise TypeError
        arrays = [each if isinstance(each, np.ndarray) else np.array(each, np.float32) for each in operands]
        return [partial(operator, *arrays, out=out)]

    return steps


def _convert(out: np.ndarray, x: np.ndarray, *others: Any) -> list[Step]:
    return [partial(np.copyto, out, x, "unsafe")]


def _clamp(out: np.ndarray, x: np.ndarray, low: Any, high: Any) -> list[Step]:
    if low is None or high is None:
        raise TypeError
    return [*_elementwise(np.maximum)(out, x, low), *_elementwise(np.minimum)(out, out, high)]


def _linear(out: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> list[Step]:
    if bias is None or not (x.flags.c_contiguous and out.flags.c_contiguous):
        raise TypeError
    rows = x.size // x.shape[-1]
    at_once = math.gcd(rows, 1 << max(0, (LARGEST_PRODUCT // weight.size).bit_length() - 1))
    x, out = (each.reshape(-1, at_once, each.shape[-1]) for each in (x, out))
    return [partial(np.matmul, x, weight.T, out), partial(np.add, out, bias, out)]


def _small_linear(out: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, *others: Any) -> list[Step]:
    """Stand in for oneDNN on a small product, where waking its threads would cost more than it gains."""
    if weight.size > LARGEST_LAYER or x.size * len(weight) > LARGEST_LAYER_WORK:
        raise TypeError
    return _linear(out, x, weight, bias)


def _log_softmax(out: np.ndarray, x: np.ndarray, axis: int) -> list[Step]:
    def step() -> None:
        np.subtract(x, x.max(axis, keepdims=True), out)
        np.subtract(out, np.log(np.exp(out).sum(axis, keepdims=True)), out)

    return [step]


# Each function is given the array to write to, and then the arguments of PyTorch's function of that name.
NUMPY_STEPS: dict[str, Callable[..., list[Step]]] = {
    **{name: _elementwise(getattr(np, name)) for name in ("add", "abs", "exp", "log", "tanh")},
    "neg": _elementwise(np.negative),
    "sub": _elementwise(np.subtract),
    "mul": _elementwise(np.multiply),
    "div": _elementwise(np.divide),
    "relu": lambda out, x: _elementwise(np.maximum)(out, x, 0),
    **dict.fromkeys(("float", "contiguous"), _convert),
    "clamp": _clamp,
    "linear": _linear,
    "linear_pointwise": _small_linear,
    "log_softmax": _log_softmax,  # PyTorch's wakes its threads even for a few hundred rows.
    "argmax": lambda out, x, axis: [partial(x.argmax, axis, out)],
    "cat": lambda out, arrays, axis=0: [partial(np.concatenate, arrays, axis, out)],
}
