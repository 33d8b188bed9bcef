"""Reading and writing files of settings, within the limits. Large arrays are kept in a folder beside the file."""

import base64
import hashlib
import io
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sf_core.atomic import writing
from sf_core.config.keywords import TYPE, is_array
from sf_core.errors import UsageError, describe_os_error
from sf_core.experiment.limits import (
    MOST_ARRAY_BYTES,
    MOST_CONFIG_BYTES,
    MOST_DEPTH,
    LimitExceeded,
    check_nesting,
    check_size,
)

ARRAYS = "arrays"
# A part of a dotted TOML key, which is bare or in either kind of quotes. Nothing here backtracks.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?<![\w\\-])(?:{_KEY_PART}){{{MOST_DEPTH}}}")


def read_settings_file(path: Path, parse: Callable[[str], Any]) -> Any:
    """Read a text file and `parse` it, within the limits. Any failure raises UsageError.

    A byte-order mark and UTF-16 are accepted, because editors on Windows write them.
    """
    try:
        check_size("it takes", path.stat().st_size, MOST_CONFIG_BYTES)
        data = path.read_bytes()
        values = parse(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
        check_nesting(values)
        return _with_arrays_read(values, path.parent / ARRAYS)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(
            f"{error.filename or path} cannot be read: {describe_os_error(error, 'Restore it.')}"
        ) from None
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MOST_DEPTH} deep" if isinstance(error, RecursionError) else error
        raise UsageError(f"{path} cannot be read: {cause}. Correct it, or remove it.") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, refusing a deep key first, because the parser's memory grows with the square of its depth."""
    if _DEEP_KEY.search(text):
        raise LimitExceeded(f"it is nested more than {MOST_DEPTH} deep")
    return tomllib.loads(text)


def _as_json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2)


def write_settings_file(path: Path, values: dict[str, Any], as_text: Callable[[Any], str] = _as_json) -> None:
    """Write a text file atomically, unless it would exceed the limits on reading it back."""
    arrays: dict[str, bytes] = {}

    def set_aside(array: dict[str, Any]) -> dict[str, Any]:
        *form, numbers = array["value"]
        if not isinstance(numbers, str):
            return array
        data = base64.b64decode(numbers)
        arrays[name := hashlib.sha256(data).hexdigest()] = data
        return {TYPE: "array", "value": [*form, {"file": name}]}

    try:
        check_nesting(values)
        text = as_text(_map_arrays(set_aside, values)) + "\n"
        check_size("it would take", len(text), MOST_CONFIG_BYTES)
        check_size("its arrays would take", sum(map(len, arrays.values())), MOST_ARRAY_BYTES)
    except LimitExceeded as limit:
        raise UsageError(
            f"{path} could not be read again: {limit}. Give --env_kwargs data as NumPy arrays or paths."
        ) from None
    for file, data in (*((path.parent / ARRAYS / name, data) for name, data in arrays.items()), (path, text.encode())):
        with writing(file, "Choose another --train_dir.") as temporary:
            temporary.write_bytes(data)


def _with_arrays_read(values: Any, folder: Path) -> Any:
    texts: dict[str, str] = {}

    def read(array: dict[str, Any]) -> dict[str, Any]:
        *form, numbers = array["value"]
        if not isinstance(numbers, dict):
            return array
        if not re.fullmatch(r"[0-9a-f]{64}", name := str(numbers.get("file"))):
            raise ValueError("an array's file has a malformed name")
        if name not in texts:
            size = (folder / name).stat().st_size + sum(map(len, texts.values())) * 3 // 4
            check_size("its arrays take", size, MOST_ARRAY_BYTES)
            data = (folder / name).read_bytes() if (folder / name).is_file() else b""
            if hashlib.sha256(data).hexdigest() != name:
                raise ValueError(f"{folder / name} is damaged")
            texts[name] = base64.b64encode(data).decode()
        return {TYPE: "array", "value": [*form, texts[name]]}

    return _map_arrays(read, values)


def _map_arrays(function: Callable[[dict[str, Any]], Any], tree: Any) -> Any:
    if is_array(tree):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _map_arrays(function, value) for key, value in tree.items()}
    return [_map_arrays(function, value) for value in tree] if isinstance(tree, list | tuple) else tree
