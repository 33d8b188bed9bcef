"""Choosing the keys of a Dict observation. An env goes on returning the others, which are never read."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sf_core.config.sections import ModelConfig
from sf_core.envs.observations import MASK_KEY
from sf_core.errors import UsageError

PRIVILEGED = ("critic", "privileged_state")  # where simulators of robots put what a real one cannot sense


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
