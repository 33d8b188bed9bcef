"""Spaces as plain values, so that a checkpoint can hold them without pickled objects."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.errors import UsageError

MOST_ELEMENTS = 2**26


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
