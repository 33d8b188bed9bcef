"""Conversion of observations from any fixed-size space to a flat dict of images and vectors."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.envs.arrays import Array, all_finite, as_array, permuted
from sf_core.envs.spaces import MASK_KEY, Path, check_fixed_size, leaves, parts_of
from sf_core.errors import EnvFault, UsageError

PLAIN_KEY = "obs"  # An observation that is not a Dict or a Tuple gets this key.

CODE_BITS = 3
MOST_CODES = 512
LARGEST_CODE = 15  # An image is taken for a grid of codes only if its values go no higher.

Arrays = dict[str, Array]


class ObservationField:
    """One leaf of the observation space, stored as a flat vector. Subclasses handle images and discrete values."""

    kind = "vector"

    def __init__(self, path: Path, space: Any) -> None:
        self.path = path
        self.space = space
        self._given_shape = space.shape
        self.key = "/".join(map(str, path)) or PLAIN_KEY
        self.shape: tuple[int, ...] = (math.prod(space.shape or ()),)
        self.dtype: np.dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def may_be_grid(self) -> bool:
        return isinstance(self.space, spaces.Box) and self.space.dtype.kind in "iu"

    def looks_like_grid(self, observation: Any) -> bool:
        """Return whether this is a small image whose values are small codes. One of 0s and 1s needs no decoding."""
        if not (self.is_image and self.may_be_grid and math.prod(self.shape) <= MOST_CODES):
            return False
        values = np.asarray(self.find(observation))
        return bool(values.min() >= 0 and 1 < values.max() <= LARGEST_CODE)

    def find(self, observation: Any) -> Any:
        """Return this field's value in a nested observation."""
        try:
            for name in self.path:
                observation = observation[name]
        except (LookupError, TypeError):
            raise EnvFault(
                f"The observation lacks {self.key!r}, which its space has. Return it, or correct observation_space."
            ) from None
        return observation

    def read(self, observation: Any, leading: tuple[int, ...] = (), source: str = "") -> np.ndarray:
        """Extract this field as [*leading, *shape]. `leading` is () for a single env and (agents,) for a vector env.

        With a `source`, its values are checked too.
        """
        given = self.find(observation) if self.path else observation
        return self.arranged(self.checked(given, leading, source) if source else np.asarray(given), leading)

    def checked(self, given: Any, leading: tuple[int, ...], source: str, strict: bool = False) -> Any:
        """Return the field's own value as an array, or raise EnvFault unless it is finite and fits the space's dtype.

        `source` says where it came from, for the message. With `strict`, floats are refused for an integer space even
        if they are whole, since later ones may not be.
        """
        value = as_array(given)
        kind = value.dtype.kind
        declared = self.space.dtype
        if kind not in "biuf":
            fault = f"is {given!r:.60}. It must be numbers, as an array."
        elif kind == "f" and not all_finite(value):
            fault = "holds NaN or infinity. It must be finite numbers."
        elif declared.kind == "f" or value.dtype == declared:
            return value
        elif (kind == "f" and strict) or (value.astype(declared) != value).any():
            fault = f"has dtype {value.dtype}, but its space says {declared}. {self.how_to_convert}"
        else:
            return value
        raise EnvFault(f"Observation {self.key!r} {source} {fault}")

    @property
    def how_to_convert(self) -> str:
        return f"Convert it with .astype(np.{self.space.dtype}), or correct observation_space."

    def arranged(self, value: Array, leading: tuple[int, ...]) -> Array:
        """Do the same for the field's own value. That of a vector or an image may be a tensor."""
        if value.shape != leading + self._given_shape:
            raise EnvFault(
                f"Observation {self.key!r} has shape {tuple(value.shape)}, but its space says "
                f"{leading + self.space.shape}. Reshape it, or correct observation_space."
            )
        return self._arrange(value, leading)

    def _arrange(self, value: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        return value if value.ndim == len(leading) + 1 else value.reshape(leading + self.shape)

    def __str__(self) -> str:
        return f"{self.kind} of {self.shape[0]}"


class ImageField(ObservationField):
    """An image, stored as [height, width, channels]. Any other axis, such as stacked frames, joins the channels."""

    def __init__(self, path: Path, space: spaces.Box) -> None:
        super().__init__(path, space)
        rank = len(space.shape)
        self._channels_last = rank > 2 and _has_channels_last(*space.shape[-3:])
        plane = (rank - 3, rank - 2) if self._channels_last else (rank - 2, rank - 1)
        self.axes = (*plane, *(axis for axis in range(rank) if axis not in plane))
        height, width, *channels = (space.shape[axis] for axis in self.axes)
        self.shape = (height, width, math.prod(channels))

    def _arrange(self, value: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        axes = (0, *(axis + 1 for axis in self.axes)) if leading else self.axes
        return permuted(value, axes).reshape(leading + self.shape)

    def __str__(self) -> str:
        height, width, channels = self.shape
        order = "" if len(self.axes) == 2 else " last" if self._channels_last else " first"
        return f"{height}x{width} image, {channels} channel{'s' if channels > 1 else ''}{order}"


class OneHotField(ObservationField):
    """A Discrete or MultiDiscrete observation, stored one-hot."""

    kind = "one-hot vector"

    def __init__(self, path: Path, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__(path, space)
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
        # Each column stands for one element having one value.
        self.elements = np.repeat(np.arange(len(counts)), counts)
        self.values = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
        self.shape = (sum(counts),)
        self.dtype = np.dtype(np.uint8)

    def _arrange(self, value: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        one_hot = value.reshape(*leading, -1)[..., self.elements] == self.values
        if np.count_nonzero(one_hot) != value.size:
            raise EnvFault(
                f"Observation {self.key!r} is {value.tolist()}, which is not in {self.space}. "
                "Correct the env, or observation_space."
            )
        return one_hot


class GridField(ObservationField):
    """An array of codes, such as the kind of object in each cell. Read as amounts, codes 5 and 6 would look alike.

    Each code is stored as its three lowest bits and the number that is left. Unlike a one-hot vector, that needs no
    bound on the codes, which spaces seldom state.
    """

    def __init__(self, path: Path, space: spaces.Box) -> None:
        super().__init__(path, space)
        self.shape = (self.shape[0] * (CODE_BITS + 1),)

    def _arrange(self, value: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        codes = value.reshape(*leading, 1, -1).astype(self.space.dtype, copy=False)
        planes = codes >> np.arange(CODE_BITS + 1, dtype=codes.dtype)[:, None]
        planes[..., :CODE_BITS, :] &= 1
        return planes.reshape(leading + self.shape)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.space.shape))} grid of codes"


class ObjectField(ObservationField):
    """A fixed-length Text or a OneOf, whose values are not arrays, stored as a flat vector."""

    def __init__(self, path: Path, space: spaces.Text | spaces.OneOf) -> None:
        super().__init__(path, space)
        self.shape = (_flat_size(space),)

    def read(self, observation: Any, leading: tuple[int, ...] = (), source: str = "") -> np.ndarray:
        value = self.find(observation)
        value = self.checked(value, leading, source) if source else value
        return np.stack([_flatten(self.space, each) for each in value]) if leading else _flatten(self.space, value)

    def checked(self, given: Any, leading: tuple[int, ...], source: str, strict: bool = False) -> Any:
        if leading or given in self.space:
            return given
        raise EnvFault(
            f"Observation {self.key!r} {source} is {given!r:.60}, which is not in {self.space}. Correct one of them."
        )


class ObservationLayout:
    """The fields of an observation space, sorted by key. The action mask is not one of them.

    Those of the `grid_keys` that name an array of integers are read as codes.
    """

    def __init__(self, space: spaces.Space, grid_keys: Collection[str] = ()) -> None:
        check_fixed_size(space, "Observation")
        self.space = space
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        fields = [_field(path, leaf) for path, leaf in leaves(space) if path[:1] != (MASK_KEY,)]
        fields = [
            GridField(field.path, field.space) if field.key in grid_keys and field.may_be_grid else field
            for field in fields
        ]
        self.fields = sorted((field for field in fields if math.prod(field.shape)), key=lambda field: field.key)
        if not self.fields:
            raise UsageError("The observation space holds nothing to learn from. Add a value, even a constant one.")
        if len({field.key for field in self.fields}) < len(self.fields):
            raise UsageError("Two observations have the same name once nested keys are joined by '/'. Rename one.")

    @property
    def has_images(self) -> bool:
        return any(field.is_image for field in self.fields)

    def batch_shape_of(self, observation: Any) -> tuple[int, ...]:
        """Return (N,) for a batch of N observations, and () for anything else."""
        field = next((field for field in self.fields if not isinstance(field, ObjectField)), self.fields[0])
        value = field.find(observation)
        if isinstance(field, ObjectField):
            return (len(value),) if isinstance(value, list | tuple) and value not in field.space else ()
        shape = as_array(value).shape
        return shape[:1] if shape and shape[1:] == field.space.shape else ()


def _field(path: Path, space: Any) -> ObservationField:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHotField(path, space)
    if isinstance(space, spaces.Text | spaces.OneOf):
        return ObjectField(path, space)
    # A small table of floats, such as stacked vectors, has no locality for convolutions to use.
    is_picture = len(space.shape) == 2 and min(space.shape) >= (5 if space.dtype == np.uint8 else 32)
    return ImageField(path, space) if is_picture or len(space.shape) > 2 else ObservationField(path, space)


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Guess the axis order. Two equal adjacent sizes are height and width; otherwise channels are the shorter end."""
    return first == middle if (first == middle) != (middle == last) else last < first


def _flat_size(space: Any) -> int:
    if isinstance(space, spaces.Text):
        return space.max_length * len(space.character_set)
    if isinstance(space, spaces.OneOf | spaces.Tuple | spaces.Dict):
        sizes = [_flat_size(part) for _, part in parts_of(space)]
        return sum(sizes) + (len(sizes) if isinstance(space, spaces.OneOf) else 0)
    return spaces.flatdim(space)


def _flatten(space: Any, value: Any) -> np.ndarray:
    """Flatten a value. Unlike Gymnasium, one-hot encode characters and a OneOf's choice, and keep its parts apart."""
    match space:
        case spaces.Text():
            return np.array([letter == each for letter in value for each in sorted(space.character_set)])
        case spaces.OneOf():
            chosen, inner = value
            parts = [
                _flatten(part, inner) if index == chosen else np.zeros(_flat_size(part))
                for index, part in enumerate(space.spaces)
            ]
            return np.concatenate([np.arange(len(parts)) == chosen, *parts])
        case spaces.Tuple() | spaces.Dict():
            return np.concatenate([_flatten(part, value[name]) for name, part in parts_of(space)])
    return np.asarray(spaces.flatten(space, value))
