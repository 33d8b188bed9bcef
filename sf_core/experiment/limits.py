"""Limits on the size and nesting of a run's files, which may come from an untrusted source."""

from collections.abc import Iterator

MOST_CONFIG_BYTES = 1 << 20
MOST_ARRAY_BYTES = 1 << 30  # of all the arrays that a config refers to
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
