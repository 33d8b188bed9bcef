"""Action masks: one row of booleans per agent, with a column for every option of every discrete choice."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.envs.actions import ActionLayout, action_parts
from sf_core.envs.leaves import parts_of
from sf_core.errors import EnvFault


class MaskReader:
    """Validates an env's action masks and flattens them."""

    def __init__(self, actions: ActionLayout) -> None:
        self.size = sum(actions.choices)
        self._space = actions.space
        self._firsts = np.cumsum([0, *actions.choices[:-1]])

    def read(self, mask: Any, leading: tuple[int, ...], required: np.ndarray | bool = True) -> np.ndarray:
        """Convert `mask`, flat or nested as for Gymnasium's `sample(mask=)`, to booleans [*leading, size].

        A row that allows no action is an error if it is `required`, that is, will be acted on. Otherwise it allows all.
        """
        try:
            allowed = _flatten(self._space, mask, math.prod(leading))
        except (ValueError, TypeError, LookupError):
            allowed = None
        if allowed is None or allowed.shape[1] != self.size:
            raise EnvFault(
                f"The action_mask does not fit {self._space}. Give {self.size} values: one for each option of each "
                "discrete choice, in order."
            )
        stuck = ~np.logical_or.reduceat(allowed, self._firsts, 1).all(1)
        if (stuck & required).any():
            raise EnvFault(
                "The action_mask allows no action, yet the episode is not over. End it, or allow an action that passes."
            )
        allowed[stuck] = True
        return allowed.reshape(*leading, self.size)


def _flatten(space: Any, mask: Any, rows: int) -> np.ndarray:
    if mask is None:
        return np.ones((rows, sum(part.size for part in action_parts(space) if not part.continuous)), bool)
    if isinstance(mask, Mapping):
        return np.concatenate([_flatten(part, mask.get(name), rows) for name, part in parts_of(space)], 1)
    if isinstance(mask, tuple) and isinstance(space, spaces.Tuple | spaces.MultiDiscrete) and len(mask) == len(space):
        return np.concatenate([_flatten(space[index], part, rows) for index, part in enumerate(mask)], 1)
    values = np.asarray(mask)
    if values.dtype == object:  # how a vector env gathers nested masks from its infos
        return np.concatenate([_flatten(space, each, 1) for each in values])
    values = values.reshape(rows, -1)
    if isinstance(space, spaces.MultiBinary) and values.shape[1] == math.prod(space.shape):
        return np.stack([values != 1, values != 0], -1).reshape(rows, -1)  # 0 or 1 fixes a bit; 2 leaves it free
    return values != 0
