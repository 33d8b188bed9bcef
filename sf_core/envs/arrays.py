"""The few operations that NumPy and PyTorch spell differently, so that one sampler serves both.

Sampling works on NumPy arrays, whose calls cost the least, or else on tensors where a simulator keeps them. Nothing
here makes the host wait for a device, except `to_numpy`. The command line imports this module before PyTorch.
"""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from sf_core.envs.spaces import map_leaves

Array = Any  # This is a NumPy array or a tensor.
Device = str | None  # Tensors are on a device such as "cuda:0" or "cpu". None stands for NumPy.


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: Array) -> Any:
    """Return the module `numpy` or `torch`, for the functions that both have."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def zeros(shape: tuple[int, ...], dtype: npt.DTypeLike, device: Device) -> Array:
    if device is None:
        return np.zeros(shape, dtype)
    return sys.modules["torch"].zeros(shape, dtype=_torch_dtype(dtype), device=device)


def cast(array: Array, dtype: npt.DTypeLike) -> Array:
    """Copy an array in another dtype."""
    return array.astype(dtype) if isinstance(array, np.ndarray) else array.to(_torch_dtype(dtype), copy=True)


def permuted(array: Array, axes: tuple[int, ...]) -> Array:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def copied(tree: Any) -> Any:
    """Copy every array and tensor in a nested value."""
    return map_leaves(_copy_of, tree)


def to_numpy(tree: Any) -> Any:
    """Convert every tensor in a nested value to a NumPy array."""
    return tree if type(tree) is np.ndarray else map_leaves(_as_numpy, tree)


def may_have_any(mask: Array) -> bool:
    """Return whether any of a mask is true. A tensor is not looked at, so what follows must hold for an empty mask."""
    return not isinstance(mask, np.ndarray) or 1 in mask.tobytes()  # This is quicker than `any` on a small array.


def set_rows(target: Array, rows: Array, source: Array | float) -> None:
    """Set the `rows` of `target`, given as a mask, to a number, or to the same rows of `source`."""
    if not isinstance(target, np.ndarray):
        target.copy_(library_of(target).where(rows.view(-1, *[1] * (target.ndim - 1)), source, target))
    elif target.ndim == 1:
        np.putmask(target, rows, source)
    else:
        target[rows] = source[rows] if isinstance(source, np.ndarray) else source


def non_finite_rows(array: Array) -> Array | None:
    """Return a mask of the rows that hold NaN or infinity, or None if there are known to be none."""
    if not isinstance(array, np.ndarray):  # Zero times either is NaN. That takes fewer passes than `isfinite`.
        return (array * 0).reshape(len(array), -1).sum(1).isnan()
    return None if all_finite(array) else ~np.isfinite(array).reshape(len(array), -1).all(1)


def all_finite(array: np.ndarray) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # This is several times quicker than `all` on a small array.


def as_array(value: Any) -> np.ndarray:
    """Convert a value that is yet to be checked. If its parts have different lengths, the array holds no numbers."""
    try:
        return np.asarray(value)
    except ValueError:
        return np.array(None)


class Constants:
    """NumPy arrays that never change, with a copy on each device that has needed them."""

    def __init__(self, *arrays: Any) -> None:
        self._arrays = arrays
        self._on_device: dict[Any, tuple[Array, ...]] = {}

    def like(self, array: Array) -> tuple[Array, ...]:
        """Return them in the form that can be combined with `array`."""
        if isinstance(array, np.ndarray):
            return self._arrays
        if array.device not in self._on_device:
            tensors = map(library_of(array).tensor, self._arrays)
            self._on_device[array.device] = tuple(each.to(array.device, non_blocking=True) for each in tensors)
        return self._on_device[array.device]


def _torch_dtype(dtype: npt.DTypeLike) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def _copy_of(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone() if is_tensor(leaf) else leaf


def _as_numpy(leaf: Any) -> Any:
    if not is_tensor(leaf):
        return leaf
    is_bfloat16 = leaf.dtype is library_of(leaf).bfloat16  # NumPy has no such dtype.
    return (leaf.float() if is_bfloat16 else leaf).numpy(force=True)
