"""A NumPy interface to envs that may take and return torch tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sf_core.envs.infos import INFO_KEYS, only
from sf_core.envs.observations import MASK_KEY
from sf_core.envs.wrappers import layers_of
from sf_core.errors import EnvFault

MASK_METHOD = "action_masks"


class NumpyCalls:
    """An env's `reset` and `step`, in NumPy. An env that returns tensors gets actions as tensors on their device."""

    def __init__(self, env: Any, asks_for_masks: bool = False) -> None:
        self._env = _MasksInInfo(env, ask) if asks_for_masks and (ask := _mask_method(env)) else env
        self.step: Callable[[Any], Any] = self._env.step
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


class _MasksInInfo:
    """An env's `reset` and `step`, with the result of its `action_masks()` as the info's mask, if that has none."""

    def __init__(self, env: Any, ask: Callable[[], Any]) -> None:
        self._env, self._ask = env, ask

    def reset(self, **arguments: Any) -> Any:
        return self._with_mask(self._env.reset(**arguments))

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        has_ended = any(isinstance(end, bool | np.bool_) and end for end in result[2:4])  # it may have no mask then
        return result if has_ended else self._with_mask(result)

    def _with_mask(self, result: Any) -> Any:
        *values, info = result
        return (*values, {MASK_KEY: to_numpy(self._ask()), **info}) if isinstance(info, Mapping) else result


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return what calls `action_masks()`, the convention of MaskablePPO, on an env or on each copy of a vector env."""
    for layer in layers_of(env):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            has_method = all(layer.call("has_wrapper_attr", MASK_METHOD))
            return (lambda: np.stack(layer.call(MASK_METHOD))) if has_method else None  # noqa: B023
        if callable(method := getattr(layer, MASK_METHOD, None)):
            return method
    return None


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
