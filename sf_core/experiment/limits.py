"""Limits on the size and nesting of a run's files, which may come from an untrusted source."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sf_core.errors import UsageError

MOST_CONFIG_BYTES = 1 << 20
MOST_CHECKPOINT_BYTES = 16 << 30
MOST_PICKLE_BYTES = 32 << 20  # all of a checkpoint but its tensors' contents
MOST_VALUES = 2_000_000
MOST_DEPTH = 32


class LimitExceeded(ValueError):
    """A file exceeds a limit. The message says which, and is worded to follow the file's name."""


def check_size(what: str, size: int, most: int) -> None:
    """Raise LimitExceeded if `size` exceeds `most`, both in bytes. `what` begins the message."""
    if size > most:
        raise LimitExceeded(f"{what} {size / 2**20:,.1f} MiB, and the limit is {most >> 20:,} MiB")


def leaves_of(tree: object) -> Iterator[object]:
    """Yield the leaves of nested containers, and raise LimitExceeded if they are too many or too deep.

    A shared value counts each time that it is reached, so a small file cannot expand into a huge one.
    """
    level, count = [tree], 0
    for _ in range(MOST_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict | list | tuple | set):
                if (count := count + len(value)) > MOST_VALUES:
                    raise LimitExceeded(f"it holds more than {MOST_VALUES:,} values")
                inner += value.values() if isinstance(value, dict) else value
            else:
                yield value
        level = inner
    if level:
        raise LimitExceeded(f"it is nested more than {MOST_DEPTH} deep")


def check_nesting(tree: object) -> None:
    for _ in leaves_of(tree):
        pass


def read_settings_file(path: Path, parse: Callable[[str], Any]) -> Any:
    """Read a text file and `parse` it, within the limits. Any failure raises UsageError.

    A byte-order mark and UTF-16 are accepted, because editors on Windows write them.
    """
    try:
        check_size("it takes", path.stat().st_size, MOST_CONFIG_BYTES)
        data = path.read_bytes()
        values = parse(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
        check_nesting(values)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}. Correct it, or remove it.") from None
    return values
