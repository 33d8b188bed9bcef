"""The flat layout of observations. Vectors lie side by side in one array, so that a key costs no Python of its own."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.envs.arrays import Array, library_of
from sf_core.envs.observations import Arrays, ObservationField, OneHotField
from sf_core.envs.spaces import getter_of, grouped
from sf_core.errors import EnvFault


class FieldGroup:
    """Fields of one dtype that are stored as one array, which is an input of the model. An image is alone."""

    def __init__(self, fields: Sequence[ObservationField]) -> None:
        self.fields = fields
        self.key = "+".join(field.key for field in fields)
        self.dtype = fields[0].dtype
        self.shape = (*fields[0].shape[:-1], sum(field.shape[-1] for field in fields))
        self.columns = dict(zip((field.key for field in fields), _spans(fields), strict=True))
        self._stacks = [(_Stack(alike), columns_of(alike, fields)) for alike in grouped(fields, _form)]

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldGroup, (self.fields,)

    def read(self, observation: Any, leading: tuple[int, ...] = (), source: str = "") -> np.ndarray:
        """Extract the fields as [*leading, *shape]. With a `source`, their values are checked too."""
        if len(self._stacks) == 1:
            return self._stacks[0][0].read(observation, leading, source)
        joined = np.empty(leading + self.shape, self.dtype)
        for stack, columns in self._stacks:
            joined[..., columns] = stack.read(observation, leading, source)
        return joined

    def join(self, by_field: Mapping[str, Array]) -> Array:
        """Put the fields' arrays or tensors side by side."""
        arrays = [by_field[key] for key in self.columns]
        return library_of(arrays[0]).concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]

    def split(self, array: Array) -> Arrays:
        """Return a view of each field."""
        if len(self.fields) == 1:
            return {self.key: array}
        return {key: array[..., columns] for key, columns in self.columns.items()}


def columns_of(chosen: Iterable[ObservationField], among: Sequence[ObservationField]) -> slice | np.ndarray:
    """Return the columns of some fields when all lie side by side. They are a slice if they are in a row."""
    span_of = dict(zip((field.key for field in among), _spans(among), strict=True))
    spans = [span_of[field.key] for field in chosen]
    if all(left.stop == right.start for left, right in itertools.pairwise(spans)):
        return slice(spans[0].start, spans[-1].stop)
    return np.r_[tuple(spans)]


def _spans(fields: Sequence[ObservationField]) -> list[slice]:
    bounds = itertools.accumulate((field.shape[-1] for field in fields), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def _form(field: ObservationField) -> Any:
    """Return what fields have in common if they can be read as one array."""
    can_stack = type(field) in (ObservationField, OneHotField)
    return (type(field), field.space.shape, field.space.dtype) if can_stack else field.key


class _Stack:
    """Reads fields of one form with a few calls, as if they were the rows of one larger field."""

    def __init__(self, fields: Sequence[ObservationField]) -> None:
        self._fields = fields
        self.read: Callable[[Any, tuple[int, ...], str], np.ndarray] = fields[0].read
        if len(fields) > 1:
            self._values_in = getter_of([field.path for field in fields])
            self._whole = type(fields[0])((), _stacked_space([field.space for field in fields]))
            self.read = self._read_together

    def _read_together(self, observation: Any, leading: tuple[int, ...], source: str) -> np.ndarray:
        try:
            values = np.array(self._values_in(observation))
            return self._whole.read(values.swapaxes(0, 1) if leading else values, leading, source)
        except (EnvFault, LookupError, TypeError, ValueError):  # One by one, the message names the faulty key.
            return np.concatenate([field.read(observation, leading, source) for field in self._fields], -1)


def _stacked_space(alike: Sequence[Any]) -> Any:
    first = alike[0]
    if isinstance(first, spaces.Discrete | spaces.MultiDiscrete):
        counts = [space.n if isinstance(space, spaces.Discrete) else space.nvec for space in alike]
        return spaces.MultiDiscrete(np.array(counts), first.dtype, start=np.array([space.start for space in alike]))
    return spaces.Box(0, 1, (len(alike), *first.shape), first.dtype)  # Reading takes no notice of the bounds.
