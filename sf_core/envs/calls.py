"""Calling an env's `reset` and `step` with the arrays that it takes, and getting back those that the sampler uses."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sf_core.envs.arrays import Array, Device, to_numpy
from sf_core.envs.infos import INFO_KEYS, only
from sf_core.envs.spaces import MASK_KEY, map_leaves
from sf_core.envs.wrappers import layers_of

MASK_METHOD = "action_masks"


class EnvCalls:
    """An env's `reset` and `step`, with results in NumPy, or as tensors on `device`.

    An env that returns tensors gets actions as tensors on their device.
    """

    def __init__(self, env: Any, asks_for_masks: bool = False, device: Device = None) -> None:
        self._env = _MasksInInfo(env, ask) if asks_for_masks and (ask := _mask_method(env)) else env
        self.step: Callable[[Any], Any] = self._env.step
        self.tensor_device: Device = None  # This is where the env's own tensors are, if it has any.
        self._device = device

    def first_reset(self, seed: int) -> Any:
        """Reset with a seed, and detect whether the env uses tensors."""
        result = self._env.reset(seed=seed)
        map_leaves(self._note_device, result[0] if isinstance(result, tuple) else result)
        return self._converted(result)

    def reset(self, **arguments: Any) -> Any:
        return self._converted(self._env.reset(**arguments))

    def as_array(self, values: Any) -> Array:
        """Convert any other values of the env's as its results are."""
        return np.asarray(to_numpy(values)) if self._device is None else torch.as_tensor(values, device=self._device)

    def _note_device(self, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self.tensor_device = str(leaf.device)
            self.step = self._step_with_tensors

    def _as_tensor(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic | torch.Tensor):
            return torch.as_tensor(leaf, device=self.tensor_device).detach()
        return leaf

    @torch.no_grad()  # A network inside the env, such as a motor's model, would otherwise keep every step's graph.
    def _step_with_tensors(self, action: Any) -> Any:
        return self._converted(self._env.step(map_leaves(self._as_tensor, action)))

    def _converted(self, result: Any) -> Any:
        if self.tensor_device is None or not isinstance(result, tuple):
            return result
        *values, info = result
        if isinstance(info, Mapping):  # The rest of it may be large, and on a GPU.
            info = only(INFO_KEYS, info)
        return to_numpy((*values, info)) if self._device is None else (*map_leaves(self._as_tensor, values), info)


class _MasksInInfo:
    """An env's `reset` and `step`, with the result of its `action_masks()` as the info's mask, if that has none."""

    def __init__(self, env: Any, ask: Callable[[], Any]) -> None:
        self._env = env
        self._ask = ask

    def reset(self, **arguments: Any) -> Any:
        return self._with_mask(self._env.reset(**arguments))

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        # An episode that has ended may have no mask.
        has_ended = any(isinstance(end, bool | np.bool_) and end for end in result[2:4])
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
