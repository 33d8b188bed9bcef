"""A NumPy interface to envs that may take and return torch tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sf_core.envs.infos import INFO_KEYS, only
from sf_core.errors import EnvFault


class NumpyCalls:
    """An env's `reset` and `step`, in NumPy. An env that returns tensors gets actions as tensors on their device."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.step: Callable[[Any], Any] = env.step
        self._device: torch.device | None = None

    def first_reset(self, seed: int) -> Any:
        """Reset with a seed, and detect whether the env uses tensors."""
        result = self._env.reset(seed=seed)
        _map(self._note_device, result[0] if isinstance(result, tuple) else result, torch.Tensor)
        return self._to_numpy(result)

    def reset(self, **arguments: Any) -> Any:
        return self._to_numpy(self._env.reset(**arguments))

    def _note_device(self, tensor: torch.Tensor) -> None:
        self._device, self.step = tensor.device, self._step_with_tensors

    def _step_with_tensors(self, action: Any) -> Any:
        action = _map(lambda array: torch.as_tensor(array, device=self._device), action, np.ndarray | np.generic)
        return self._to_numpy(self._env.step(action))

    def _to_numpy(self, result: Any) -> Any:
        if self._device is None or not isinstance(result, tuple):
            return result
        *values, info = result
        if isinstance(info, Mapping):  # the rest of it may be large, and on a GPU
            info = only(INFO_KEYS, info)
        return to_numpy((*values, info))


def to_numpy(tree: Any) -> Any:
    """Convert every tensor in a nested value to a NumPy array."""
    return _map(_array_of, tree, torch.Tensor)


def _array_of(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)  # NumPy has no bfloat16


def as_reward(value: Any) -> float:
    """Convert a number, or a one-element array or tensor, to a float."""
    if isinstance(value, float | int | np.floating):
        return float(value)
    try:
        if not isinstance(value, str | bytes):
            return float(np.asarray(to_numpy(value)).item())
    except (TypeError, ValueError):
        pass
    raise EnvFault(f"The env's step gives {value!r:.60} as reward. Return a float.")


def _map(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: _map(function, value, kind) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        values = [_map(function, value, kind) for value in tree]
        return values if isinstance(tree, list) else tuple(values)
    return tree
