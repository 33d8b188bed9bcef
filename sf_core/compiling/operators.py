"""ATen's operators in `jax.numpy`. Only the compiler's process imports this.

Each result is then reshaped or broadcast, and cast, to what PyTorch gave. So an operator that does only that is the
identity, a constant is a number, and a reduction ignores `keepdim`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

REDUCTIONS: dict[Any, Any] = {jnp.add: jnp.sum, jnp.maximum: jnp.max, jnp.minimum: jnp.min}
ROUNDINGS: dict[Any, Any] = {None: jnp.asarray, "floor": jnp.floor, "trunc": jnp.trunc}
SHORT_AXIS = 8
FEW = 32  # Among this many options, comparing with every index is quicker than looking one up.


def cast(x: Any, dtype: Any) -> Any:
    """Convert `x`. XLA would turn a product with a converted mask into a selection, which hides a NaN."""
    was_mask = jnp.result_type(x) == jnp.bool
    x = jnp.asarray(x).astype(dtype)
    return lax.optimization_barrier(x) if was_mask and x.dtype.kind == "f" else x


def _read_strided(base: Any, base_strides: list[int], shape: list[int], strides: list[int], offset: int) -> Any:
    flat = base.transpose(_memory_order(base_strides)).ravel()
    places = _places(shape, strides, offset)
    return flat[places]


def _write_strided(new: Any, base: Any, base_strides: list[int], *geometry: Any) -> Any:
    in_memory = base.transpose(order := _memory_order(base_strides))
    return in_memory.ravel().at[_places(*geometry)].set(new.ravel()).reshape(in_memory.shape).transpose(order.argsort())


def _memory_order(strides: list[int]) -> Any:
    return np.argsort(-np.array(strides, int), kind="stable")


def _places(shape: list[int], strides: list[int], offset: int) -> Any:
    """Return where a view's elements lie in its storage, as a slice if they are in a row."""
    places = offset + np.tensordot(np.array(strides, int), np.indices(shape), 1).ravel()
    return slice(offset, offset + len(places)) if (np.diff(places) == 1).all() else places


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _indices(indices: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim) if dim in (None, []) or not x.ndim else np.atleast_1d(dim).tolist())


def _reduce(operator: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Reduce by a binary operator, keeping the axes. XLA's kernels are slow on a short one, so that is written out."""
    for axis in (axes := _axes(x, dim)):
        if 1 < x.shape[axis] <= SHORT_AXIS:
            x = functools.reduce(operator, jnp.split(x, x.shape[axis], axis))
    return REDUCTIONS[operator](x, axes, keepdims=True)


def _sum(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _reduce(jnp.add, x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(int), dim)


def _norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return jnp.sqrt(_sum(x * x, dim)) if ord == 2 else jnp.linalg.vector_norm(x, axis=_axes(x, dim), ord=ord)


def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    powers = jnp.exp(x - _reduce(jnp.maximum, x, dim))
    return powers / _sum(powers, dim)


def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    shifted = x - _reduce(jnp.maximum, x, dim)
    return shifted - jnp.log(_sum(jnp.exp(shifted), dim))


def _product(x: Any, y: Any) -> Any:
    """Multiply matrices. XLA's fast kernels take no transposed left operand, so a barrier has that one copied first."""
    # This is a weight's gradient, where y is less to copy.
    if x.ndim == y.ndim == 2 and y.shape[1] < x.shape[0] < x.shape[1]:
        return lax.optimization_barrier(_product(y.T, x.T)).T
    return lax.optimization_barrier(x) @ y


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    x = x[tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))]
    if index.shape[dim] > 1 or x.shape[dim] > FEW:
        return jnp.take_along_axis(x, index, dim)
    return _sum(jnp.where(lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index, x, 0), dim)


def _scatter_add(x: Any, dim: int, index: Any, source: Any) -> Any:
    if index.shape == source.shape == (*x.shape[:dim], 1, *x.shape[dim % x.ndim + 1 :]):
        return x + jnp.where(lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index, source, 0)
    return x + _backward_of(_gather)(source, x, dim, index)


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(x.var(axes, keepdims=True) + eps)
    return (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias), mean, scale


def _layer_norm_backward(
    g: Any, x: Any, shape: Any, mean: Any, scale: Any, weight: Any, _: Any, output_mask: Any
) -> Any:
    axes = tuple(range(-len(shape), 0))
    others = tuple(range(x.ndim - len(shape)))
    z = (x - mean) * scale
    h = g if weight is None else g * weight
    of_x = scale * (h - h.mean(axes, keepdims=True) - z * (h * z).mean(axes, keepdims=True))
    return [each for each, keep in zip((of_x, (g * z).sum(others), g.sum(others)), output_mask, strict=True) if keep]


def _elu_backward(g: Any, alpha: float, scale: float, inner: float, is_result: bool, x: Any) -> Any:
    slope = inner * (x + alpha * scale if is_result else alpha * scale * jnp.exp(x * inner))
    return g * jnp.where(x <= 0, slope, scale)


def _gelu(x: Any, approximate: str = "none") -> Any:
    return jax.nn.gelu(x, approximate == "tanh")


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _backward_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda g, x, *others, **named: jax.vjp(lambda x: function(x, *others, **named), x)[1](g)[0]


def _slice(x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return x[_along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))]


def _pad(x: Any, pads: list[int], value: float = 0) -> Any:
    pairs: list[Any] = [(0, 0, 0)] * (x.ndim - len(pads) // 2) + [
        (*pads[at - 2 : at], 0) for at in range(len(pads), 0, -2)
    ]
    return lax.pad(x, jnp.array(value, x.dtype), pairs)


def _extreme(reduce: Callable[..., Any], locate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: reduce(x) if dim is None else (reduce(x, dim), locate(x, dim))


def _transposed(linear: Callable[..., Any]) -> Callable[..., Any]:
    """Return the backward pass of an operator that picks elements, which takes its input's shape."""
    return lambda g, shape, *others: _backward_of(linear)(g, jnp.zeros(shape, g.dtype), *others)


_SAME = "abs exp expm1 log log1p log2 sqrt floor ceil round sin cos tan tanh atan atan2 minimum maximum isnan where"
_LOGICAL = "logical_and logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_not bitwise_xor"
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_RENAMED = {
    **_COMPARISONS,
    "ge": "greater_equal",
    "neg": "negative",
    "pow": "power",
    "remainder": "remainder",
}
_RESHAPES = "view _unsafe_view expand squeeze unsqueeze clone _to_copy detach alias lift_fresh"
_ZEROS = "zeros zeros_like new_zeros zero empty empty_like new_empty new_empty_strided"

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in f"{_SAME} {_LOGICAL}".split()},
    **{name: getattr(jnp, theirs) for name, theirs in _RENAMED.items()},
    **dict.fromkeys(_RESHAPES.split(), lambda x, *others, **named: x),
    **dict.fromkeys(_ZEROS.split(), lambda *others: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *others: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"), lambda *others: others[-1]),
    "read_strided": _read_strided,
    "write_strided": _write_strided,
    "copy": lambda x, source, non_blocking=False: source,
    "arange": jnp.arange,
    # Arithmetic.
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "mul": lambda x, y: cast(x, dtype := jnp.result_type(x, y)) * cast(y, dtype),
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "div": lambda x, y, rounding_mode=None: ROUNDINGS[rounding_mode](x / y),
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "lerp": lambda x, y, share: x + share * (y - x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lax.rsqrt,
    "erf": special.erf,
    "special_log_ndtr": special.log_ndtr,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).astype(int) - (x < 0)),
    **dict.fromkeys(("clamp", "clamp_min"), lambda x, min=None, max=None: jnp.clip(x, min, max)),
    "clamp_max": jnp.minimum,
    "nan_to_num": lambda x, nan=None, high=None, low=None: jnp.nan_to_num(x, True, nan or 0.0, high, low),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    # Activations and normalisation.
    "relu": lambda x: jnp.maximum(x, 0),
    "threshold_backward": lambda g, x, threshold: jnp.where(x <= threshold, 0, g),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: jnp.where(x > 0, g, g * slope),
    "elu": lambda x, alpha=1, scale=1, inner=1: scale * jnp.where(x > 0, x, alpha * jnp.expm1(x * inner)),
    "elu_backward": _elu_backward,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid": jax.nn.sigmoid,
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "silu": jax.nn.silu,
    "silu_backward": _backward_of(jax.nn.silu),
    "gelu": _gelu,
    "gelu_backward": _backward_of(_gelu),
    "softplus": _softplus,
    "softplus_backward": _backward_of(_softplus),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, y, dim, dtype: y * (g - _sum(g * y, dim)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, dtype: g - jnp.exp(y) * _sum(g, dim),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    # Products and reductions.
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * _product(x, y)),
    "linalg_vector_norm": _norm,
    "var": lambda x, dim=None, correction=1, keepdim=False: x.var(_axes(x, dim), ddof=correction),
    "sum": _sum,
    "mean": lambda x, dim=None, keepdim=False: _sum(x, dim) / math.prod(x.shape[axis] for axis in _axes(x, dim)),
    **dict.fromkeys(("amax", "any"), functools.partial(_reduce, jnp.maximum)),
    **dict.fromkeys(("amin", "all"), functools.partial(_reduce, jnp.minimum)),
    "argmax": lambda x, dim=None, keepdim=False: x.argmax(dim),
    "argmin": lambda x, dim=None, keepdim=False: x.argmin(dim),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "cumsum": jnp.cumsum,
    "sort": lambda x, dim=-1, descending=False: [
        function(x, dim, descending=descending) for function in (jnp.sort, jnp.argsort)
    ],
    # Moving elements.
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
    "permute": jnp.permute_dims,
    "flip": jnp.flip,
    "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None),
    "repeat": jnp.tile,
    "cat": lambda xs, dim=0: jnp.concatenate(lax.optimization_barrier([x for x in xs if x.size]), dim),
    "stack": jnp.stack,
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    **dict.fromkeys(
        ("split", "unsafe_split"), lambda x, size, dim=0: jnp.split(x, [*range(size, x.shape[dim], size)], dim)
    ),
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes[:-1], dtype=int), dim),
    "slice": _slice,
    "slice_backward": _transposed(_slice),
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "select_backward": _transposed(lambda x, dim, index: x[_along(x, dim, index)]),
    "constant_pad_nd": _pad,
    "index": lambda x, indices: x[_indices(indices)],
    "index_put": lambda x, at, new, adds=False: (x.at[_indices(at)].add if adds else x.at[_indices(at)].set)(new),
    "index_select": lambda x, dim, index: jnp.take(x, index, dim, mode="clip"),
    "index_add": lambda x, dim, index, new: x.at[_along(x, dim, index)].add(new),
    "embedding": lambda table, index, *others: table[index],
    "embedding_dense_backward": lambda g, index, rows, padding, by_count: (
        jnp.zeros((rows, g.shape[-1]), g.dtype).at[index].add(g * (index != padding)[..., None])
    ),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "scatter": lambda x, dim, index, new: jnp.put_along_axis(x, index, new, dim, inplace=False),
}
