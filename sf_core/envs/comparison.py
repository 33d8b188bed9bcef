"""Checks that an env's spaces mean what they meant in training, since equal sizes are all that a model needs."""

import logging
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from sf_core.envs.leaves import Path, leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError

log = logging.getLogger(__name__)


def check_meanings(trained: EnvSpec, now: EnvSpec) -> None:
    """Raise if Dict keys have changed order since training, and warn of any other difference in the spaces."""
    for then, here in zip(_positional_parts(trained), _positional_parts(now), strict=False):
        before, after = _names(then), _names(here)
        if any(name in after and after.index(name) != place for place, name in enumerate(before)):
            raise UsageError(
                f"The agent learned a Dict's keys in the order {', '.join(before)}, and this env has "
                f"{', '.join(after)}. Give gymnasium.spaces.Dict a list of (key, space) pairs in the agent's order."
            )
    for role in ("observation_space", "action_space"):
        if not _mean_the_same(then := getattr(trained, role), here := getattr(now, role)):
            log.warning(
                "The agent was trained with the %s %s, and this env has %s, so the same numbers may mean other things.",
                *(" ".join(str(each).split())[:200] for each in (role, then, here)),
            )


def _mean_the_same(then: spaces.Space, here: spaces.Space) -> bool:
    """Compare two spaces, but for the precision of their floats."""
    if isinstance(then, spaces.Box) and isinstance(here, spaces.Box) and then.low.dtype.kind == here.low.dtype.kind:
        return then.shape == here.shape and np.allclose(then.low, here.low) and np.allclose(then.high, here.high)
    return then == here


def _positional_parts(spec: EnvSpec) -> Iterator[spaces.Space]:
    """Yield the spaces that are read by position. Observations are read by name, except inside a OneOf."""
    yield spec.action_space
    yield from (field.space for field in spec.observations.fields if isinstance(field.space, spaces.OneOf))


def _names(space: spaces.Space, within: Path = ()) -> list[str]:
    names = []
    for path, leaf in leaves(space, within):
        names += (
            _names(spaces.Tuple(leaf.spaces), path) if isinstance(leaf, spaces.OneOf) else ["/".join(map(str, path))]
        )
    return names
