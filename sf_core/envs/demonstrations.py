"""Recorded episodes, as an env gave them and as a model reads them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from sf_core.envs.observations import Arrays
from sf_core.envs.spaces import MASK_KEY, ObservationKeys, leaves, parts_by_key
from sf_core.envs.spec import LAST_ACTION, LAST_REWARD, EnvSpec
from sf_core.errors import EnvFault, UsageError

log = logging.getLogger(__name__)


class RecordedEpisode(NamedTuple):
    """N steps of one env. Observations and actions are nested as their spaces are, with the steps as the first axis."""

    obs: Any  # N + 1 of them, or N if the final one was not recorded
    actions: Any
    rewards: np.ndarray
    terminated: bool  # Otherwise a time limit, or the end of the recording, cut the episode short.


class Recording(NamedTuple):
    """Episodes, and the observation and action spaces that they came from, if those are known."""

    episodes: Iterable[RecordedEpisode]
    spaces: tuple[Space, Space] | None = None


@dataclass(frozen=True)
class Demonstration:
    """A `RecordedEpisode` as a policy's inputs and rows of actions."""

    obs: Arrays
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool

    def __len__(self) -> int:
        return len(self.actions)


def demonstrations_for(spec: EnvSpec, keys: ObservationKeys, recording: Recording) -> Sequence[Demonstration]:
    """Convert a recording for this env's policy, or raise a UsageError that says what does not fit."""
    if recording.spaces:
        observed = keys.select(_read_part(recording.spaces[0], spec))
        acted = recording.spaces[1]
        if not (_same(observed, spec.observation_space) and _same(acted, spec.action_space)):
            theirs = " ".join(f"observations {observed}, actions {acted}".split())
            raise UsageError(
                f"The demonstrations have {theirs}, but this env has {spec}. "
                "Use the env, wrappers and flags that they were recorded with."
            )
    converted = []
    clipped = 0
    for number, episode in enumerate(recording.episodes):
        if not (steps := len(episode.rewards)):
            continue
        try:
            actions, beyond = spec.actions.encode(episode.actions, steps)
            rewards = np.asarray(episode.rewards, np.float32).reshape(steps)
            obs = _inputs(spec, episode.obs, actions, rewards)
            if not all(np.isfinite(each).all() for each in (actions, rewards, *obs.values())):
                raise ValueError("it has numbers that are not finite")
            if beyond and not recording.spaces:  # `collect` keeps within the bounds, so these are another env's
                raise ValueError("its actions are beyond the bounds")
        except (EnvFault, LookupError, TypeError, ValueError) as error:
            cause = str(error).partition(". ")[0].removesuffix(".")
            raise UsageError(
                f"Episode {number} of the demonstrations does not fit this env, which has {spec}: {cause}. "
                "Correct the data, or use the env that it was recorded in."
            ) from None
        converted.append(Demonstration(obs, actions, rewards, bool(episode.terminated)))
        clipped += beyond
    if not converted:
        raise UsageError("The demonstrations hold no step. Record some episodes first.")
    if clipped:
        log.warning(f"{clipped:,} numbers in the demonstrations' actions are beyond their bounds, and were clipped.")
    return converted


def _read_part(recorded: Space, spec: EnvSpec) -> Space:
    """Return a recorded observation space without the keys that the model does not read."""
    read = parts_by_key(spec.observation_space)
    parts = [(key, part) for key, part in parts_by_key(recorded).items() if key in read]
    return spaces.Dict(parts) if parts else recorded


def _inputs(spec: EnvSpec, obs: Any, actions: np.ndarray, rewards: np.ndarray) -> Arrays:
    """Read an episode's observations. A mask that the env gives in its info is not recorded, so it allows all."""
    steps = len(actions)
    count = len(spec.observations.fields[0].find(obs))
    if count not in (steps, steps + 1):
        raise ValueError(f"it has {count} observations for {steps} actions")
    arrays = spec.allocate(count)
    for key, values in spec.read(obs, {MASK_KEY: None}, (count,), acts=False).items():
        arrays[key][:] = values
    if spec.reads_last_action:
        arrays[LAST_ACTION][1:] = spec.actions.as_input(actions[: count - 1])
    if spec.reads_last_reward:
        arrays[LAST_REWARD][1:, 0] = rewards[: count - 1]
    return arrays


def _same(one: spaces.Space, other: spaces.Space) -> bool:
    """Compare two spaces, whatever their keys' order or their floats' precision."""
    mine = dict(leaves(one))
    theirs = dict(leaves(other))
    return mine.keys() == theirs.keys() and all(_same_leaf(mine[path], theirs[path]) for path in mine)


def _same_leaf(one: spaces.Space, other: spaces.Space) -> bool:
    if not (isinstance(one, spaces.Box) and isinstance(other, spaces.Box)):
        return bool(one == other)
    return one.shape == other.shape and np.allclose([one.low, one.high], [other.low, other.high], atol=0)
