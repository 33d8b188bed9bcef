"""Actions as the model sees them, one row of numbers, and as the env wants them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.errors import UsageError


class ActionLayout:
    """A row holds one zero-based choice for each Discrete in the space, in the space's order."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.choices = tuple(_choices(space))

    def decode(self, row: np.ndarray) -> Any:
        return _decode(self.space, iter(row.tolist()))


def _choices(space: spaces.Space) -> Iterator[int]:
    if isinstance(space, spaces.Discrete):
        yield int(space.n)
    elif isinstance(space, spaces.Tuple):
        for part in space.spaces:
            yield from _choices(part)
    else:
        raise UsageError(
            f"{type(space).__name__} actions are not supported. Use a Discrete action space, or a Tuple of them."
        )


def _decode(space: Any, values: Iterator[float]) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(space.start) + int(next(values))
    return tuple(_decode(part, values) for part in space.spaces)
