"""Traversal of nested spaces, in the same order for observations, actions and masks."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

from sf_core.errors import UsageError

Path = tuple[str | int, ...]

FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.OneOf)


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
