"""Each operator that the compiler knows, and its gradient, against PyTorch's, on NaN, infinities and ties too."""

import functools
import json
import math

import pytest
import torch
from running import run_python
from torch.nn import functional

from sf_core.compiling.tracing import trace
from sf_core.compiling.xla import Xla

aten = torch.ops.aten
INDEX = torch.tensor([2, 0, 2, 1])
NAMED = "abs neg exp expm1 log log1p log2 sqrt rsqrt reciprocal floor ceil round sin cos tan tanh atan erf sigmoid relu"
PAIRED = "add sub mul div pow atan2 minimum maximum eq ne lt le gt ge logical_and logical_or logical_xor"

# Each takes two tensors of [6, 4].
CASES = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in f"{NAMED} sign sgn isnan".split()},
    **{name: getattr(torch, name) for name in PAIRED.split()},
    **{name: lambda x, y, name=name: getattr(functional, name)(x) for name in ("elu", "leaky_relu", "softplus")},
    **{name: lambda x, y, name=name: getattr(functional, name)(_finite(x)) for name in ("silu", "gelu")},
    **{
        f"{name} over {count}": lambda x, y, name=name, count=count: getattr(x.view(-1, count), name)(1)
        for name in ("sum", "mean", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax", "cumsum", "var")
        for count in (2, 12)  # a short axis is written out
    },
    "whole reductions": lambda x, y: torch.stack([x[:2].sum(), x[:2].mean(), x[:2].max(), x[:2].min(), x.max()]),
    "sort": lambda x, y: (_finite(x).sort(0).values, *_finite(y)[:2].sort(descending=True)),
    "max and min": lambda x, y: (*x.max(1), *x.min(0)),
    "any and all": lambda x, y: ((x > 0).any(1), (x > -3).all(0), (x > 0).sum(), (x > 0).sum(1, dtype=torch.float32)),
    "norms": lambda x, y: (x.norm(dim=1), x.norm(1, dim=1)),
    "bits": lambda x, y: ((x > 0) & ~(y > 0) | (x == y), (x > 0) ^ True, (x > 0).logical_not(), x.isfinite()),
    "scalars": lambda x, y: (2 - x, x.add(y, alpha=3), x.sub(y, alpha=2), (x > 0) * -1e9, 0.5**x, x**2),
    "rounded division": lambda x, y: (
        _finite(x) % 2,
        *(_finite(x).div(2, rounding_mode=m) for m in ("floor", "trunc")),
    ),
    "clamp": lambda x, y: (x.clamp(-1, 1), x.clamp_min(0), x.clamp_max(0), x.clamp(-y[0, 0].abs(), y[0, 0].abs())),
    "products with zero": lambda x, y: (0 * x, x * (y > 0), x * (y > 0).float(), x - x, x / x),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=-0.5),
    "lerp": lambda x, y: (_finite(x).lerp(_finite(y), 0.01), _finite(x).lerp(_finite(y), _finite(x).sigmoid())),
    "where": lambda x, y: (torch.where(x > y, x, y), torch.where(x.isfinite(), x, 0.0), x.masked_fill(y > 0, -1e9)),
    "nan_to_num": lambda x, y: (x.nan_to_num(), x.nan_to_num(0.0, 0.0, 0.0)),
    "log_ndtr": lambda x, y: torch.special.log_ndtr(_finite(x) * 3),
    "tanh gelu": lambda x, y: functional.gelu(_finite(x), approximate="tanh"),
    "elu in place": lambda x, y: functional.elu_(x * 1, 0.5),
    "layer_norm": lambda x, y: (functional.layer_norm(x, (4,)), functional.layer_norm(x[:2], (4,), y[0], y[1])),
    "rms_norm": lambda x, y: functional.rms_norm(x[:2], (4,), y[0], 1e-5),
    "masked softmax": lambda x, y: torch.where(y > 0, _finite(x), -1e9).log_softmax(1).exp(),
    "products": lambda x, y: (
        x @ y.T,
        x.T[:, :2] @ y[:2, :1],
        x @ y[0],
        x[0] @ y[0],
        functional.linear(x, y[:2], y[0, :2]),
    ),
    "batched products": lambda x, y: torch.baddbmm(y[0, :2], x.view(3, 2, 4), y.view(3, 4, 2), beta=2, alpha=0.5),
    "views": lambda x, y: (
        x.view(2, 3, 4).permute(2, 0, 1),
        x[None].expand(2, -1, -1),
        x[:1].squeeze(),
        x[...],
        x[1:5:2, -1],
    ),
    "copies": lambda x, y: (x.flip(0), x.roll(-1, 0), x.repeat(2, 1), x.T.reshape(-1), x.double(), _finite(x).long()),
    "joins": lambda x, y: (
        torch.cat([x, y[:, :0], y], 1),
        torch.stack([x, y], -1),
        functional.pad(x, (1, -1, 0, 2), value=7.0),
    ),
    "splits": lambda x, y: (*x.unbind(1), *x.split(4), *x.split([1, 0, 3], 1), *x.unsafe_chunk(2)),
    "indices": lambda x, y: (x[INDEX], x[INDEX, INDEX], x.index_select(1, INDEX), functional.embedding(INDEX, x, 1)),
    "writes by index": lambda x, y: x.clone().index_put_((INDEX[1:], INDEX[1:]), y[0, :3]),
    "gather": lambda x, y: (x[:4].gather(1, INDEX[:, None]), x.gather(0, INDEX[None]), x.gather(1, INDEX.view(2, 2))),
    "strided writes": lambda x, y: (z := x.detach().clone(), z[1:3].mul_(2), z[:, 1].copy_(y[:, 0].detach()), z.T[2]),
    "constants": lambda x, y: (
        *(torch.zeros(2), torch.ones(2), torch.full((2,), 3.0), torch.arange(5, 0, -2), torch.tensor([1.0, 2.0]) * 2),
        *(
            torch.zeros_like(x),
            torch.ones_like(x),
            torch.full_like(x, 4),
            x.new_zeros(2),
            x.new_ones(2),
            x.new_full((2,), 5),
        ),
        *(
            torch.empty(2).fill_(6),
            torch.empty_like(x).zero_(),
            x.new_empty(2).zero_(),
            x.new_empty_strided((2,), (1,)).zero_(),
        ),
    ),
}


def _finite(x):
    return x.nan_to_num(0.5, 2.0, -2.0)


def inputs():
    nan, inf = math.nan, math.inf
    x = [
        [0.3, -1.2, 2.5, 0.7],
        [1.0, -1.0, 0.0, 1.0],
        [0.5, 0.5, -2.5, -2.5],
        [inf, 1, -inf, 2],
        [3, -inf, 0, 0],
        [nan, 1, 2, nan],
    ]
    y = [
        [1.0, 0.4, -0.6, 2.0],
        [1.0, 2.0, 0.0, -1.0],
        [0.0, nan, inf, -2.5],
        [inf, 0, 1, -inf],
        [2, -inf, nan, 1],
        [1, 1, 3, nan],
    ]
    return torch.tensor(x, requires_grad=True), torch.tensor(y, requires_grad=True)


def every_case(x, y):
    results = {}
    for name, case in CASES.items():
        outputs = list(found) if isinstance(found := case(x, y), tuple) else [found]
        results[name] = [each.detach() for each in outputs]
        for output in (each for each in outputs if each.requires_grad):
            weights = torch.arange(1.0, output.numel() + 1, dtype=output.dtype).view(output.shape)
            gradients = torch.autograd.grad(output, (x, y), weights, retain_graph=True, allow_unused=True)
            results[name] += [each for each in gradients if each is not None]
    return results


@functools.cache
def eager_and_compiled():
    function = functools.partial(every_case, *inputs())
    return function(), Xla().bind(function)()


@pytest.mark.parametrize("name", CASES)
def test_an_operator_and_its_gradient_are_pytorchs(name):
    expected, found = (results[name] for results in eager_and_compiled())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_every_operator_is_among_the_cases():
    known = run_python("-c", "from sf_core.compiling.operators import OPERATORS; print(*OPERATORS)").stdout.split()
    steps = json.loads(trace(functools.partial(every_case, *inputs())).program)["steps"]
    # These give the tensor that they were given, so the tracer mostly records no step for them.
    assert len(known) > 100 and set(known) - {name for name, *_ in steps} <= {"alias", "detach", "lift_fresh"}
