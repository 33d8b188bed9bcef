"""Loops whose body is traced once, not once for each pass. Run eagerly, they are plain Python loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sf_core.compiling.tracing import TRACER

Body = Callable[..., Sequence[Tensor]]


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
        ctx.step, ctx.sequences, ctx.weights = step, (states, *tensors[:count]), tensors[count:]
        return state, *outputs

    @staticmethod
    def backward(ctx: Any, of_last_state: Tensor, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        of_state, of_weights = of_last_state.clone(), [torch.zeros_like(each) for each in ctx.weights]

        @torch.enable_grad()
        def body(time: Tensor) -> Sequence[Tensor]:
            items, wanted = ([each.detach()[time][0] for each in own] for own in (ctx.sequences, of_outputs))
            inputs = [item.requires_grad_() for item in items if item.is_floating_point()]
            pairs = [pair for pair in zip(ctx.step(*items), (of_state, *wanted), strict=True) if pair[0].requires_grad]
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
