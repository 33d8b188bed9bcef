"""How large and how deeply nested a run's files may be. They may come from anywhere."""

from collections.abc import Iterator

MOST_CONFIG_BYTES = 1 << 20
MOST_CHECKPOINT_BYTES = 16 << 30
MOST_PICKLE_BYTES = 32 << 20  # all of a checkpoint but its tensors' contents
MOST_VALUES = 2_000_000
MOST_DEPTH = 32


class PastALimit(ValueError):
    """The message says which, and follows a file's name."""


def check_size(what: str, size: int, most: int) -> None:
    if size > most:
        raise PastALimit(f"{what} {size / 2**20:,.1f} MiB, and the limit is {most >> 20:,} MiB")


def leaves_of(tree: object) -> Iterator[object]:
    """A value that is shared counts each time that it is reached, so a small file cannot stand for a huge one."""
    level, count = [tree], 0
    for _ in range(MOST_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict | list | tuple | set):
                if (count := count + len(value)) > MOST_VALUES:
                    raise PastALimit(f"it holds more than {MOST_VALUES:,} values")
                inner += value.values() if isinstance(value, dict) else value
            else:
                yield value
        level = inner
    if level:
        raise PastALimit(f"it is nested more than {MOST_DEPTH} deep")


def check_nesting(tree: object) -> None:
    for _ in leaves_of(tree):
        pass
