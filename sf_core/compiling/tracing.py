"""Tracing: running a PyTorch function once, to list the ATen operators that it calls.

`make_fx` would do too, but imports PyTorch's own compiler, which costs each process a second and 75 MB.

The body of a `loop` or a `scan` is traced once, not once for each pass. Run eagerly, they are plain Python loops.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# The result's type already says these.
PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
RAW_READS = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__}

Value = dict[str, Any]  # A tensor in the program is its number, shape and dtype.
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # This is a tensor's shape, strides and offset in its storage.

TRACER: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)

Body = Callable[..., Sequence[Tensor]]


class CompileError(Exception):
    """A function cannot be compiled. The message completes the sentence "It runs eagerly, because ..."."""


class Trace(NamedTuple):
    """A traced function: its program as JSON, and the tensors that the program reads and writes."""

    program: str
    inputs: list[Tensor]
    outputs: list[Tensor]  # These are the tensors of `result`, and the inputs that it changes.
    result: Any


def trace(function: Callable[[], Any]) -> Trace:
    """Trace `function`, and undo its effects. Every tensor that it uses but did not make becomes an input."""
    tracer = Tracer()
    token = TRACER.set(tracer)
    try:
        with _NoRawReads(), tracer:
            result = function()
    finally:
        TRACER.reset(token)
        for tensor, before in tracer.changed:
            tensor.copy_(before)
    changed = [tensor for tensor, _ in tracer.changed]
    values = [tracer.value_of(tensor) for tensor in (*_tensors_in(result), *changed)]
    program = {"inputs": [value for _, value in tracer.inputs], "steps": tracer.steps, "outputs": values}
    result = tree_map_only(Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), result)
    inputs = [tensor for tensor, _ in tracer.inputs]
    return Trace(json.dumps(program, default=str), inputs, [*_tensors_in(result), *changed], result)


class _NoRawReads(TorchFunctionMode):
    """Refuses the ways to read a tensor that call no operator, since their results would be frozen in the program."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RAW_READS:
            raise CompileError(f"the model reads a tensor with {func.__name__}")
        return func(*args, **kwargs or {})


class Tracer(TorchDispatchMode):
    """Records operators as steps that change nothing in place. A write gives the whole storage a new value."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.inputs: list[tuple[Tensor, Value]] = []
        self.changed: list[tuple[Tensor, Tensor]] = []  # Each changed input is paired with what it held before.
        self._numbers = itertools.count()
        # Each storage has a tensor that spans it, which also keeps its address taken.
        self._bases: dict[int, Tensor] = {}
        # Each storage has its base's value, and then those of its views.
        self._views: dict[int, dict[Geometry, Value]] = {}
        self._unchanged: dict[int, Value] = {}  # The keys are the storages of inputs.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Guarding against PyTorch's compiler would import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if torch.Tag.data_dependent_output in func.tags:
                raise CompileError("the model reads a tensor's value in Python")
            named = {key: value for key, value in kwargs.items() if key not in PLACEMENT}
            arguments = tree_map_only(Tensor, self.value_of, (args, named))
            writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
            if func.namespace != "aten" or (writes and not (name.endswith("_") and isinstance(args[0], Tensor))):
                raise CompileError(f"the compiler does not know the operator {func}")
            if writes and self._unchanged.pop(_storage(args[0]), None):
                self.changed.append((base := self._bases[_storage(args[0])], base.clone()))
            result = func(*args, **kwargs)
            tensors = [each for each in _tensors_in(result) if not each._is_zerotensor()]
            if not tensors or name == "as_strided" or (func.is_view and all(map(self._is_known, tensors))):
                return result
            values = self._record(name.removesuffix("_"), arguments, tensors)
            for tensor, value in zip(tensors, values, strict=True):
                (self._write if writes else self._define)(tensor, value)
            return result

    def value_of(self, tensor: Tensor) -> Value:
        """Return what `tensor` holds now."""
        if not tensor.numel() or tensor._is_zerotensor():
            return self._record("zeros", ((), {}), [tensor])[0]
        if (storage := _storage(tensor)) not in self._bases:
            whole = tensor.untyped_storage().nbytes() // tensor.itemsize
            spans = tensor.is_contiguous() and tensor.numel() == whole
            base = tensor.detach() if spans else tensor.detach().as_strided((whole,), (1,), 0)
            self._define(base, value := self._new_value(base))
            self.inputs.append((base, value))
            self._unchanged[storage] = value
        if tensor.dtype != self._bases[storage].dtype:
            raise CompileError("the model views a tensor as another dtype")
        views = self._views[storage]
        geometry = _geometry(tensor)
        if geometry not in views:
            (views[geometry],) = self._record("read_strided", (self._place_of(tensor), {}), [tensor])
        return views[geometry]

    def loop(self, body: Callable[..., Sequence[Tensor]], sequences: Sequence[Tensor]) -> list[Tensor]:
        """Trace one pass of `loops.loop`. The tensors that `body` changes are carried from pass to pass."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            scanned = list(map(self.value_of, sequences))
            items = [each[0].detach().clone() for each in sequences]
            outer_steps = self.steps
            outer_inputs = len(self.inputs)
            self.steps = []
            outer = {storage: dict(views) for storage, views in self._views.items()}
            for item in items:
                self._define(item, self._new_value(item))
            item_values = list(map(self.value_of, items))
        results = body(*items)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result_values = list(map(self.value_of, results))
            outer |= {_storage(base): {_geometry(base): value} for base, value in self.inputs[outer_inputs:]}
            carried = [storage for storage in outer if _first(outer[storage]) is not _first(self._views[storage])]
            read = json.dumps([self.steps, result_values], default=str)
            if any(json.dumps(view) in read for each in carried for view in list(outer[each].values())[1:]):
                raise CompileError("a loop changes a tensor, and reads a view of it that was taken outside")
            before, after = ([_first(views[storage]) for storage in carried] for views in (outer, self._views))
            passes = {"steps": self.steps, "inputs": [before, item_values], "outputs": [after, result_values]}
            self.steps = outer_steps
            self._views = outer
            bases = [self._bases[storage] for storage in carried]
            stacks = [each.detach().expand(len(sequences[0]), *each.shape).contiguous().clone() for each in results]
            values = self._record("loop", ((before, scanned), passes), bases + stacks)
            for tensor, value in zip(bases + stacks, values, strict=True):
                self._views.pop(_storage(tensor), None)
                self._define(tensor, value)
            return stacks

    def _define(self, tensor: Tensor, value: Value) -> None:
        if tensor.numel():
            self._bases.setdefault(_storage(tensor), tensor.detach())
            views = self._views.setdefault(_storage(tensor), {})
            views[_geometry(tensor)] = views[_geometry(tensor)] if self._is_known(tensor) else value

    def _write(self, tensor: Tensor, value: Value) -> None:
        if tensor.numel():
            base = self._bases[_storage(tensor)]
            if _geometry(tensor) != _geometry(base):
                (value,) = self._record("write_strided", ((value, *self._place_of(tensor)), {}), [base])
            self._views[_storage(tensor)] = {_geometry(base): value}

    def _is_known(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is its storage's base, which a view must not define again."""
        storage = _storage(tensor)
        return bool(self._views.get(storage)) and _geometry(tensor) == _geometry(self._bases[storage])

    def _place_of(self, view: Tensor) -> tuple[Any, ...]:
        return _first(self._views[_storage(view)]), self._bases[_storage(view)].stride(), *_geometry(view)

    def _record(self, name: str, arguments: Any, results: Sequence[Tensor]) -> list[Value]:
        values = list(map(self._new_value, results))
        self.steps.append((name, *arguments, values))
        return values

    def _new_value(self, like: Tensor) -> Value:
        return {"value": next(self._numbers), "shape": like.shape, "dtype": str(like.dtype).removeprefix("torch.")}


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _first(views: dict[Geometry, Value]) -> Value:
    return next(iter(views.values()))


def loop(body: Body, *sequences: Tensor, until: Callable[[], bool] = lambda: False) -> list[Tensor]:
    """Call `body` on the items of `sequences` in turn, and stack each of its results. It may change tensors in place.

    An eager loop ends early when `until` returns true. A compiled one cannot, and passes no gradient back.
    """
    tracer = TRACER.get()
    return tracer.loop(body, sequences) if tracer else _run_eagerly(body, sequences, until)


def scan(step: Body, state: Tensor, *sequences: Tensor, weights: Sequence[Tensor] = ()) -> list[Tensor]:
    """Loop over `step(state, *items)`, which returns the next state and then its outputs, with gradients.

    Returns the last state and the stacked outputs. `weights` are the other tensors in `step` that need a gradient.
    """
    if TRACER.get() and len(sequences[0]) > 1:
        return list(_TracedScan.apply(step, len(sequences), state, *sequences, *weights))

    def body(*items: Tensor) -> Sequence[Tensor]:
        nonlocal state
        state, *outputs = step(state, *items)
        return outputs

    outputs = _run_eagerly(body, sequences)
    return [state, *outputs]


def _run_eagerly(body: Body, sequences: Sequence[Tensor], until: Callable[[], bool] = lambda: False) -> list[Tensor]:
    results = []
    for items in zip(*sequences, strict=True):
        results.append(body(*items))
        if until():
            break
    return [torch.stack(each) if len(each) > 1 else each[0][None] for each in zip(*results, strict=True)]


class _TracedScan(torch.autograd.Function):
    """A scan as two loops. The second goes backwards, and has autograd differentiate each step afresh."""

    @staticmethod
    def forward(ctx: Any, step: Body, count: int, first: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        state = first.clone()

        def body(*items: Tensor) -> Sequence[Tensor]:
            following, *outputs = step(before := state.clone(), *items)
            state.copy_(following)
            return before, *outputs

        states, *outputs = loop(body, *tensors[:count])
        ctx.step = step
        ctx.sequences = (states, *tensors[:count])
        ctx.weights = tensors[count:]
        return state, *outputs

    @staticmethod
    def backward(ctx: Any, of_last_state: Tensor, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        of_state = of_last_state.clone()
        of_weights = [torch.zeros_like(each) for each in ctx.weights]

        @torch.enable_grad()
        def body(time: Tensor) -> Sequence[Tensor]:
            items, output_gradients = (
                [each.detach()[time][0] for each in tensors] for tensors in (ctx.sequences, of_outputs)
            )
            inputs = [item.requires_grad_() for item in items if item.is_floating_point()]
            pairs = [
                pair
                for pair in zip(ctx.step(*items), (of_state, *output_gradients), strict=True)
                if pair[0].requires_grad
            ]
            outputs, of_those = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(outputs, [*inputs, *ctx.weights], of_those, materialize_grads=True)
            of_state.copy_(gradients[0])
            for total, gradient in zip(of_weights, gradients[len(inputs) :], strict=True):
                total += gradient
            return gradients[1 : len(inputs)]

        backwards = torch.arange(len(ctx.sequences[0]) - 1, -1, -1)[:, None]
        found = (each.flip(0) for each in loop(body, backwards))
        of_sequences = [next(found) if each.is_floating_point() else None for each in ctx.sequences[1:]]
        return None, None, of_state, *of_sequences, *of_weights
