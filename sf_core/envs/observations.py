"""Observations of any fixed-size space, as a flat dict of images and vectors."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.errors import UsageError

PLAIN_KEY = "obs"  # the key of an observation that is not a Dict or a Tuple

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ObservationField:
    """One leaf of the space. An image is stored height x width x channels, in its own dtype."""

    key: str
    path: tuple[str | int, ...]
    space: spaces.Space
    shape: tuple[int, ...]
    dtype: np.dtype
    channels_first: bool = False

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    def read(self, observation: Any) -> np.ndarray:
        value = functools.reduce(operator.getitem, self.path, observation)
        if not isinstance(self.space, spaces.Box):
            return np.asarray(spaces.flatten(self.space, value))  # one-hot
        value = np.asarray(value)
        if value.shape != self.space.shape:
            raise ValueError(f"Observation {self.key!r} has shape {value.shape}, but its space has {self.space.shape}.")
        return value.transpose(1, 2, 0) if self.channels_first else value.reshape(self.shape)


class ObservationLayout:
    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.fields = sorted(_fields(space, ()), key=lambda field: field.key)

    @property
    def has_images(self) -> bool:
        return any(field.is_image for field in self.fields)

    def allocate(self, *leading: int) -> Arrays:
        return {field.key: np.zeros((*leading, *field.shape), field.dtype) for field in self.fields}

    def write(self, observation: Any, into: Arrays, row: int) -> None:
        for field in self.fields:
            into[field.key][row] = field.read(observation)


def _fields(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[ObservationField]:
    key = "/".join(map(str, path)) or PLAIN_KEY
    if isinstance(space, spaces.Dict):
        for name, part in space.spaces.items():
            yield from _fields(part, (*path, name))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _fields(part, (*path, index))
    elif isinstance(space, spaces.Box):
        yield _box_field(key, path, space)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield ObservationField(key, path, space, (spaces.flatdim(space),), np.dtype(np.uint8))
    else:
        raise UsageError(
            f"Observation {key!r} is a {type(space).__name__} space, which has no fixed size. "
            "Wrap the env so that it gives a Box or a discrete space."
        )


def _box_field(key: str, path: tuple[str | int, ...], space: spaces.Box) -> ObservationField:
    dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
    if len(space.shape) != 3:
        return ObservationField(key, path, space, (spaces.flatdim(space),), dtype)
    first, middle, last = space.shape
    channels_first = first <= last
    shape = (middle, last, first) if channels_first else space.shape
    return ObservationField(key, path, space, shape, dtype, channels_first)
