"""Converting the model's actions, one flat row of numbers per agent, to the env's space, and reading its masks."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sf_core.envs.arrays import Array, Constants, cast, library_of
from sf_core.envs.spaces import check_fixed_size, leaves, parts_of
from sf_core.errors import EnvFault, UsageError

LARGEST_BOUND = 1e9  # A larger bound stands for infinity, as float32's maximum often does.
SQUASHED_LIMIT = 0.995  # A tanh reaches no bound, so an action on one is taken to be this near it.

Decoder = Callable[[Array], Any]  # It turns rows into a batch of actions, as a vector env takes them.


class ActionPart(NamedTuple):
    """One part of an action: a choice among `size` options (one column), or `size` real numbers (`size` columns)."""

    size: int
    continuous: bool = False

    @property
    def columns(self) -> int:
        return self.size if self.continuous else 1


class ActionInput(NamedTuple):
    """Turns rows of actions into a model's input: each choice one-hot, and each real number clipped as the env gets it.

    Each array has an element for each number of that input. They may be NumPy's or PyTorch's.
    """

    columns: Any  # The number is read from this column of a row.
    options: Any  # It is 1 if the column holds this option.
    low: Any  # Both bounds are zero for a choice.
    high: Any

    @property
    def size(self) -> int:
        return len(self.columns)

    def __call__(self, rows: Any) -> Any:
        values = rows[:, self.columns]
        return values.clip(self.low, self.high) + (values == self.options)


class ActionLayout:
    """How an action space maps to a flat row: its parts in the space's order, with choices counted from zero.

    `columns` is the row's length, and `parameters` the number of distribution parameters. With `rescale`, -1 and 1 map
    to a Box's bounds. Either way, the env gets values clipped to the bounds. With `squash`, tanh comes before all that.
    """

    def __init__(self, space: spaces.Space, rescale: bool = True, squash: bool = False) -> None:
        check_fixed_size(space, "Action")
        self.space = space
        self._rescale = rescale
        self._squash = squash
        self.parts = tuple(action_parts(space))
        self.columns = sum(part.columns for part in self.parts)
        self.choices = tuple(part.size for part in self.parts if not part.continuous)
        self.reals = self.columns - len(self.choices)
        self.parameters = sum(2 * part.size if part.continuous else part.size for part in self.parts)
        if not self.columns:
            raise UsageError("The action space is empty, so there is nothing to learn. Give the env an action.")
        self.is_real = np.repeat([part.continuous for part in self.parts], [part.columns for part in self.parts])
        decode = _decoder(space, rescale)
        self._real_columns = Constants(self.is_real)
        self.decode: Decoder = (lambda rows: decode(self._squashed(rows))) if squash else decode

    def __reduce__(self) -> tuple[Any, ...]:
        return ActionLayout, (self.space, self._rescale, self._squash)

    def _squashed(self, rows: Array) -> Array:
        library = library_of(rows)
        return library.where(*self._real_columns.like(rows), library.tanh(rows), rows)

    def decode_each(self, rows: np.ndarray) -> Iterable[Any]:
        """Convert rows, [agents, columns], to one action each, in the form that a single env takes."""
        return _unbatch(self.space, self.decode(rows))

    def encode(self, actions: Any, count: int) -> tuple[np.ndarray, int]:
        """Convert a batch of the env's actions to rows. Also count the numbers that were beyond a Box, and clipped.

        Raises ValueError if they do not fit the space in any other way.
        """
        columns = []
        clipped = 0
        for path, leaf in leaves(self.space):
            values = np.asarray(functools.reduce(operator.getitem, path, actions))
            if isinstance(leaf, spaces.Text | spaces.OneOf):
                raise ValueError(f"a {type(leaf).__name__} action has no form as an array")
            if values.shape != (count, *(leaf.shape or ())):
                raise ValueError(f"its actions have the shape {values.shape[1:]}")
            if isinstance(leaf, spaces.Box):
                centre, radius, low, high, _ = box_mapping(leaf, self._rescale)
                inside = values.clip(low, high)
                clipped += int(np.count_nonzero(~np.isclose(inside, values)))
                encoded = (inside - centre) / np.where(radius, radius, 1)
                encoded = np.arctanh(encoded.clip(-SQUASHED_LIMIT, SQUASHED_LIMIT)) if self._squash else encoded
            else:
                encoded = (values - getattr(leaf, "start", 0)).reshape(count, -1)
                if ((encoded < 0) | (encoded >= [part.size for part in action_parts(leaf)]) | (encoded % 1 != 0)).any():
                    raise ValueError(f"some of its actions are not in {leaf}")
            columns.append(encoded.reshape(count, -1))
        return np.concatenate(columns, 1, dtype=np.float32), clipped

    def bounds(self) -> np.ndarray:
        """Return the values, [2, columns], below and above which a row's numbers are clipped."""
        pairs = []
        for _, leaf in leaves(self.space):
            pair = np.repeat([[-np.inf], [np.inf]], _columns(leaf), 1)
            if isinstance(leaf, spaces.Box) and not self._squash:
                centre, radius, low, high, _ = box_mapping(leaf, self._rescale)
                pair = ((np.stack([low, high]) - centre) / np.where(radius, radius, 1)).reshape(2, -1)
            pairs.append(pair)
        return np.concatenate(pairs, 1)

    @functools.cached_property
    def as_input(self) -> ActionInput:
        """The function from rows, [agents, columns], to the form in which a model reads its last action."""
        widths = [1 if part.continuous else part.size for part in self.parts for _ in range(part.columns)]
        columns = np.repeat(np.arange(self.columns), widths)
        is_real = self.is_real[columns]
        options = np.where(is_real, np.inf, np.concatenate([np.arange(width) for width in widths]))
        low, high = np.where(is_real, self.bounds()[:, columns], 0).clip(-LARGEST_BOUND, LARGEST_BOUND)
        return ActionInput(columns, *(each.astype(np.float32) for each in (options, low, high)))

    def sample(self, random: np.random.Generator, allowed: np.ndarray | None, count: int) -> np.ndarray:
        """Draw uniformly random actions, [count, columns]. `allowed` is an optional action mask."""
        scores = random.random((count, sum(self.choices))) + (0 if allowed is None else allowed)
        bounds = itertools.pairwise(itertools.accumulate(self.choices, initial=0))
        choices = (scores[:, first:end] for first, end in bounds)
        columns = [
            random.uniform(-1, 1, (count, part.size)) if part.continuous else next(choices).argmax(1, keepdims=True)
            for part in self.parts
        ]
        return np.concatenate(columns, 1, dtype=np.float32)

    def __str__(self) -> str:
        sizes = self.choices
        reals = self.reals
        many = f"{len(sizes)} choices" if len(sizes) > 8 else f"one of {' x '.join(map(str, sizes))}"
        parts = [many] if sizes else []
        if reals:
            parts.append(f"a Gaussian of {reals}")
        return " and ".join(parts)


def action_parts(space: spaces.Space) -> Iterator[ActionPart]:
    """Flatten an action space into its discrete and continuous parts."""
    for _, leaf in leaves(space):
        match leaf:
            case spaces.Discrete():
                yield ActionPart(int(leaf.n))
            case spaces.MultiDiscrete():
                yield from map(ActionPart, leaf.nvec.ravel().tolist())
            case spaces.MultiBinary():
                yield from [ActionPart(2)] * math.prod(leaf.shape)
            case spaces.Text():
                yield from [ActionPart(len(leaf.character_set))] * leaf.max_length
            case spaces.OneOf():  # The first column says which part applies, and every part follows.
                yield ActionPart(len(leaf.spaces))
                yield from action_parts(spaces.Tuple(leaf.spaces))
            case spaces.Box():
                yield ActionPart(math.prod(leaf.shape), continuous=True)


def _decoder(space: Any, rescale: bool, first: int = 0) -> Decoder:
    """Build the decoder for a subspace whose columns begin at `first`."""
    span = slice(first, first + _columns(space))
    match space:
        case spaces.Dict() | spaces.Tuple():
            inner = {}
            for name, part in parts_of(space):
                inner[name] = _decoder(part, rescale, first)
                first += _columns(part)
            if isinstance(space, spaces.Dict):
                return lambda rows: {name: decode(rows) for name, decode in inner.items()}
            return lambda rows: tuple(decode(rows) for decode in inner.values())
        case spaces.OneOf():
            parts = spaces.Tuple(space.spaces)
            decode = _decoder(parts, rescale, first + 1)
            return lambda rows: tuple(
                (chosen, every[chosen])
                for chosen, every in zip(rows[:, first].astype(np.int64), _unbatch(parts, decode(rows)), strict=True)
            )
        case spaces.Text():
            letters = np.array(sorted(space.character_set))
            return lambda rows: tuple("".join(word) for word in letters[rows[:, span].astype(int)])
        case spaces.Box():
            return _box_decoder(space, rescale, span)
    start = getattr(space, "start", 0)
    if not space.shape and not start:
        return lambda rows: cast(rows[:, first], space.dtype)
    starts = Constants(start)
    return lambda rows: cast(rows[:, span], space.dtype).reshape(-1, *space.shape) + starts.like(rows)[0]


class BoxMapping(NamedTuple):
    """Maps a model output x into a Box: centre + radius * x, clipped to [low, high], and rounded if `is_whole`."""

    centre: Any
    radius: Any
    low: np.ndarray
    high: np.ndarray
    is_whole: bool


def box_mapping(space: spaces.Box, rescale: bool) -> BoxMapping:
    """Compute the mapping into a Box. Without `rescale`, it only clips and rounds."""
    is_whole = not np.issubdtype(space.dtype, np.floating)
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    if is_whole:  # The limits of int64 overflow when they are converted to float and back.
        low = low.clip(-(2.0**62), 2.0**62)
        high = high.clip(-(2.0**62), 2.0**62)
    # Rounding gives each whole number the half on either side of it.
    bottom, top = np.clip([low - is_whole / 2, high + is_whole / 2], -LARGEST_BOUND, LARGEST_BOUND)
    bounded = (bottom > -LARGEST_BOUND) & (top < LARGEST_BOUND)
    # With one bound, the scale stays 1 and the centre is at least 1 inside the bound.
    centre = np.where(bounded, (bottom + top) / 2, np.minimum(np.maximum(0, low + 1), high - 1)) if rescale else 0.0
    radius = np.where(bounded, (top - bottom) / 2, 1) if rescale else 1.0
    return BoxMapping(centre, radius, low, high, is_whole)


def _box_decoder(space: spaces.Box, rescale: bool, span: slice) -> Decoder:
    *numbers, is_whole = box_mapping(space, rescale)
    constants = Constants(*numbers)

    def decode(rows: Array) -> Array:
        library = library_of(rows)
        centre, radius, low, high = constants.like(rows)
        values = library.minimum(library.maximum(centre + radius * rows[:, span].reshape(-1, *space.shape), low), high)
        return cast(values.round() if is_whole else values, space.dtype)

    return decode


def _columns(space: spaces.Space) -> int:
    return sum(part.columns for part in action_parts(space))


def _unbatch(space: spaces.Space, batch: Any) -> Iterable[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        names = [name for name, _ in parts_of(space)]
        rows = zip(*(_unbatch(part, batch[name]) for name, part in parts_of(space)), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows] if isinstance(space, spaces.Dict) else rows
    if isinstance(space, spaces.Box) and not space.shape:
        return [np.asarray(value) for value in batch]  # A Box holds arrays, even of no axes.
    return batch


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
        can_choose = np.logical_or.reduceat(allowed, self._firsts, 1)
        if 0 in can_choose.tobytes():  # This is quicker than `all` on a small array.
            stuck = ~can_choose.all(1)
            if (stuck & required).any():
                raise EnvFault(
                    "The action_mask allows no action, yet the episode is not over. End it, or allow an action that "
                    "passes."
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
    if values.dtype == object:  # A vector env gathers nested masks from its infos in this form.
        return np.concatenate([_flatten(space, each, 1) for each in values])
    values = values.reshape(rows, -1)
    if isinstance(space, spaces.MultiBinary) and values.shape[1] == math.prod(space.shape):
        return np.stack([values != 1, values != 0], -1).reshape(rows, -1)  # 0 or 1 fixes a bit; 2 leaves it free
    return values != 0
