"""An env's keyword arguments as JSON, so that a saved run passes on exactly what the first one used.

A value that JSON lacks is written as {"$type": "tuple", "value": [3, 4]}. Reading one runs no code.
"""

import base64
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from sf_core.errors import UsageError

Keywords = dict[str, object]  # A flag that holds keyword arguments has this type. Other dicts are plain JSON.

TYPE = "$type"
LONGEST_LISTED_ARRAY = 256  # A larger array is written as its bytes, in Base64.
PLAIN = (bool, int, float, str, type(None))
COLLECTIONS: dict[str, Callable[[Any], Any]] = {each.__name__: each for each in (tuple, set, frozenset, bytes, dict)}
OTHERS: dict[str, Callable[[Any], Any]] = {
    "range": lambda value: range(*value),
    "complex": lambda value: complex(*value),
    "path": Path,
    "array": lambda value: _array_of(*value),
    "scalar": lambda value: _numeric(value[0]).type(value[1]),
    "dtype": lambda value: _numeric(value),
    "numpy type": lambda value: _numeric(value).type,
}


def encode(value: Any) -> Any:
    """Convert a value to what JSON can hold, or raise UsageError. An already encoded value is unchanged."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is list:
        return [encode(each) for each in value]
    if is_array(value):  # Equal arrays must be equal here, however they were written.
        return value if isinstance(value["value"][-1], str) else encode(decode(value))
    if kind is OrderedDict:
        return encode(dict(value))
    if kind is dict and all(type(key) is str for key in value):
        return {key: encode(each) for key, each in value.items()}
    name, contents = _contents(value)
    if name:
        return {TYPE: name, "value": contents}
    raise UsageError(
        f"An env's arguments are saved with the run, and {value!r:.60} cannot be. Pass numbers, text, paths, arrays "
        "and collections of those, or give it to the env yourself: env=lambda: MyEnv(...)."
    )


def decode(value: Any) -> Any:
    """Rebuild the value that `encode` was given."""
    if isinstance(value, list):
        return [decode(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    if TYPE not in value:
        return {key: decode(each) for key, each in value.items()}
    try:
        if value[TYPE] in COLLECTIONS:
            return COLLECTIONS[value[TYPE]](decode(list(value["value"])))
        return OTHERS[value[TYPE]](value["value"])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UsageError(f"An env's argument, {value!r:.100}, is malformed. Type the arguments again.") from None


def _contents(value: Any) -> tuple[str | None, Any]:
    """Return the type tag and JSON contents of a value that JSON lacks, or (None, None) if it is unsupported."""
    kind = type(value)
    if kind is dict:
        return "dict", [[encode(key), encode(each)] for key, each in value.items()]
    if kind in COLLECTIONS.values():
        items = [encode(each) for each in value]
        return kind.__name__, sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if kind is range:
        return "range", [value.start, value.stop, value.step]
    if kind is complex:
        return "complex", [value.real, value.imag]
    if isinstance(value, PurePath):
        return "path", str(value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        flat = value.astype(value.dtype.newbyteorder("<")).ravel()
        numbers = flat.tolist() if flat.size <= LONGEST_LISTED_ARRAY else base64.b64encode(flat.tobytes()).decode()
        return "array", [value.dtype.name, list(value.shape), numbers]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return "scalar", [value.dtype.name, value.item()]
    if isinstance(value, np.dtype) and value.kind in "biuf":
        return "dtype", value.name
    if isinstance(value, type) and issubclass(value, np.integer | np.floating | np.bool_):
        return "numpy type", np.dtype(value).name
    return None, None


def is_array(value: Any) -> bool:
    """Return whether `value` is an encoded array."""
    is_tagged = isinstance(value, dict) and isinstance(value.get(TYPE), str) and value[TYPE] == "array"
    return is_tagged and isinstance(value.get("value"), list) and len(value["value"]) == 3


def _array_of(dtype: str, shape: list[int], numbers: list[Any] | str) -> np.ndarray:
    flat = (
        np.frombuffer(base64.b64decode(numbers), _numeric(dtype).newbyteorder("<"))
        if isinstance(numbers, str)
        else numbers
    )
    return np.array(flat, _numeric(dtype)).reshape(shape)


def _numeric(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).kind not in "biuf":
        raise TypeError(name)
    return dtype
