"""Nested spaces: walking them in one order, choosing a Dict's keys, and storing them as plain values."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces

from sf_core.config.sections import ModelConfig
from sf_core.errors import UsageError

Path = tuple[str | int, ...]
Item = TypeVar("Item")

# The mask comes in a Dict observation or in an info. It is not an input of the network.
MASK_KEY = "action_mask"
FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.OneOf)

PRIVILEGED = ("critic", "privileged_state")  # Simulators of robots use these keys for what a real robot cannot sense.

MOST_ELEMENTS = 2**26


def parts_of(space: spaces.Dict | spaces.Tuple | spaces.OneOf) -> list[tuple[Any, spaces.Space]]:
    """List a composite space's direct children as (key or index, subspace)."""
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Yield (path, subspace) for everything nested in Dicts and Tuples, depth first."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in parts_of(space):
            yield from leaves(part, (*path, name))
    else:
        yield path, space


def nested(space: spaces.Space, by_path: Mapping[Path, Any], path: Path = ()) -> Any:
    """Put values for the paths of `leaves` into the space's Dicts and Tuples."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return by_path[path]
    parts = {name: nested(part, by_path, (*path, name)) for name, part in parts_of(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Gather the items that have the same key. Both the groups and their items keep their order."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def getter_of(paths: Sequence[Path]) -> Callable[[Any], Sequence[Any]]:
    """Return a function that lists what a nested value has at these paths. It takes siblings with one call."""
    if not paths[0]:
        return lambda value: (value,)
    branches = [(name, [path[1:] for path in run]) for name, run in itertools.groupby(paths, operator.itemgetter(0))]
    if len(paths) > 1 and all(len(path) == 1 for path in paths):
        return operator.itemgetter(*(name for name, _ in branches))
    getters = [(name, getter_of(rests)) for name, rests in branches]
    return lambda value: [leaf for name, get in getters for leaf in get(value[name])]


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to each leaf of nested dicts, tuples and lists, along with the matching leaves of `others`."""
    if type(tree) is np.ndarray:  # This is the usual leaf, and the checks below take longer than most functions.
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        values = [map_leaves(function, *parts) for parts in zip(tree, *others, strict=True)]
        return values if isinstance(tree, list) else tuple(values)
    return function(tree, *others)


def stacked(space: spaces.Space | None, values: Sequence[Any], stack_leaf: Callable[[Any, Sequence[Any]], Any]) -> Any:
    """Turn a list of a space's values into one nested value. `stack_leaf` is given each leaf's space and values.

    A part that some value lacks is left out, for the caller's own check to name.
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return stack_leaf(space, values)
    parts = {}
    for name, part in parts_of(space):
        with contextlib.suppress(LookupError, TypeError):
            parts[name] = stacked(part, [value[name] for value in values], stack_leaf)
    return tuple(parts.values()) if isinstance(space, spaces.Tuple) and len(parts) == len(space) else parts


def as_gymnasium(space: Any) -> spaces.Space | None:
    """Convert a space of another library's classes, such as the old Gym's or mjlab's. Return None if it has no like."""
    kinds = [kind.__name__ for kind in type(space).__mro__]
    if isinstance(space, spaces.Space):
        return space
    if "Box" in kinds:
        low, high = (np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds or "Dict" in kinds:
        held = space.spaces.items() if "Dict" in kinds else enumerate(space.spaces)
        parts: dict[Any, Any] = {name: as_gymnasium(part) for name, part in held}
        if all(part is not None for part in parts.values()):
            return spaces.Dict(list(parts.items())) if "Dict" in kinds else spaces.Tuple(parts.values())
    return None


def check_fixed_size(space: spaces.Space, role: str, within: Path = ()) -> None:
    """Raise if any subspace has a variable size. `role` is "Observation" or "Action", for the message."""
    for path, leaf in leaves(space, within):
        if isinstance(leaf, spaces.OneOf):
            check_fixed_size(spaces.Tuple(leaf.spaces), role, path)
        elif not isinstance(leaf, FIXED_SIZE) and not (
            isinstance(leaf, spaces.Text) and leaf.min_length == leaf.max_length
        ):
            where = f"{role} {'/'.join(map(str, path))!r}" if path else f"The {role.lower()} space"
            drop = ""
            if role == "Observation" and isinstance(space, spaces.Dict):
                others = " ".join(str(key) for key in space.spaces if key != path[0])
                drop = f" If the agent can do without it, choose the other keys: --obs_keys {others}"
            raise UsageError(
                f"{where} is a {type(leaf).__name__} space, which has no fixed size. "
                f"Wrap the env so that it uses a Box or a discrete space, padded to its largest size.{drop}"
            )


class ObservationKeys(NamedTuple):
    """The keys that the model reads. Without `chosen` ones, it reads all but text. An env may lack the critic's."""

    chosen: tuple[str, ...] = ()
    critics: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: ModelConfig) -> "ObservationKeys":
        return cls(config.obs_keys, config.critic_obs_keys)

    def select(self, space: spaces.Space) -> spaces.Space:
        """Return the part of an observation space that is read. An action mask always is."""
        if not self.chosen:
            ignored = self.ignored_in(space)
            parts = [(key, part) for key, part in parts_by_key(space).items() if key not in ignored]
            return spaces.Dict(parts) if ignored else space
        require_keys("obs_keys", [key for key in self.chosen if key not in self.critics], space)
        kept = {*self.chosen, *self.critics, MASK_KEY}
        return spaces.Dict([(key, part) for key, part in parts_by_key(space).items() if key in kept])

    def ignored_in(self, space: spaces.Space) -> list[str]:
        """List the keys that are left out unasked: text in a space of the env's own, as MiniGrid's mission is."""
        parts = {} if self.chosen else parts_by_key(space)
        return [key for key, part in parts.items() if part.dtype == np.dtype(str) and not isinstance(part, spaces.Text)]


def privileged_keys(space: spaces.Space) -> tuple[str, ...]:
    """Return the keys that by convention only the critic sees, unless the actor would be left with none."""
    keys = [key for key in parts_by_key(space) if key != MASK_KEY]
    privileged = tuple(key for key in keys if key in PRIVILEGED)
    return privileged if len(privileged) < len(keys) else ()


def parts_by_key(space: spaces.Space) -> dict[str, spaces.Space]:
    """Return a Dict space's parts, or none for another kind of space."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def require_keys(flag: str, keys: Collection[str], *among: spaces.Space) -> None:
    """Raise UsageError unless one of the observation spaces has each of the keys, which `flag` names."""
    present = dict.fromkeys(str(key) for space in among for key in parts_by_key(space))
    for key in (key for key in keys if key not in present):
        remedy = f"Choose from: {' '.join(present)}." if present else "Leave it out, since the observation is no Dict."
        raise UsageError(f"--{flag} names {key!r}, which is not observed. {remedy}")


def to_plain(space: Any) -> dict[str, Any]:
    """Describe a space with only dicts, lists, strings and numbers."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "parts": [[_plain_key(key), to_plain(part)] for key, part in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [to_plain(part) for part in space.spaces]}
        case spaces.OneOf():
            return {"type": "OneOf", "parts": [to_plain(part) for part in space.spaces]}
        case spaces.Text():
            return {"type": "Text", "length": space.max_length, "characters": "".join(sorted(space.character_set))}
        case spaces.Box():
            bounds = {"low": _compact(space.low), "high": _compact(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), **ranges}
        case _:
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    """Rebuild a space from the result of `to_plain`."""
    if (size := _size(plain)) > MOST_ELEMENTS:
        raise UsageError(f"A space has {size:,} elements, and the limit is {MOST_ELEMENTS:,}. Make it smaller.")
    match plain["type"]:
        case "Dict":
            return spaces.Dict([(key, from_plain(part)) for key, part in plain["parts"]])
        case "Tuple":
            return spaces.Tuple([from_plain(part) for part in plain["parts"]])
        case "OneOf":
            return spaces.OneOf([from_plain(part) for part in plain["parts"]])
        case "Text":
            return spaces.Text(plain["length"], min_length=plain["length"], charset=plain["characters"])
        case "Box":
            low, high = (np.full(plain["shape"], plain[bound], plain["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=plain["dtype"])
        case "Discrete":
            dtype = {} if plain["dtype"] == "int64" else {"dtype": plain["dtype"]}  # Gymnasium 1.1 takes none
            return spaces.Discrete(plain["n"], start=plain["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(plain["nvec"], plain["dtype"], start=plain["start"])
        case _:
            return spaces.MultiBinary(plain["n"])


def _size(plain: dict[str, Any]) -> int:
    """Count a space's elements without allocating them, because a checkpoint can claim any shape."""
    if "parts" in plain:
        return sum(_size(part[1] if plain["type"] == "Dict" else part) for part in plain["parts"])
    if "nvec" in plain:
        return sum(abs(int(count)) for count in np.ravel(plain["nvec"]))
    if "length" in plain:
        return abs(int(plain["length"])) * len(plain["characters"])
    sides: list[int] = [abs(int(side)) for side in np.ravel(plain["shape" if "shape" in plain else "n"])]
    return math.prod(sides)


def _plain_key(key: Any) -> str | int:
    """Convert a Dict key to a built-in str or int. A checkpoint with an enum or a NumPy scalar could not be loaded."""
    if isinstance(key, str):
        return "".join(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise UsageError(f"A Dict space has the key {key!r}. Use text or whole numbers as keys.")


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
