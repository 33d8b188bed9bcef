"""Sorting the batches that `collect` gives into episodes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sf_core.envs.demonstrations import RecordedEpisode, Recording
from sf_core.errors import UsageError
from sf_core.playback.collection import Transitions


def recording_of_batches(batches: object) -> Recording:
    """Return the episodes in consecutive batches. Those that are unfinished at the end count as cut short."""
    batches = [batches] if isinstance(batches, Transitions) else batches
    if not (isinstance(batches, Sequence) and batches and all(isinstance(each, Transitions) for each in batches)):
        raise UsageError(
            "demonstrations= takes the folder or id of a Minari data set, or a list of batches, "
            "such as list(sf_core.collect(run_dir, steps=10_000))."
        )
    return Recording(list(_episodes(batches)))


def _episodes(batches: Sequence[Transitions]) -> Iterator[RecordedEpisode]:
    for env in range(max(batch.rewards.shape[1] for batch in batches)):
        own = [vars(batch) for batch in batches if env < batch.rewards.shape[1]]
        steps = _mapped(lambda *arrays, env=env: np.concatenate([array[:, env] for array in arrays]), *own)
        ends = steps["terminated"] | steps["truncated"]
        ends[-1] = True
        # Batches of two collections may be joined. The env then jumps, with no episode's end.
        ends[:-1] |= functools.reduce(np.logical_or, _jumps(steps["next_obs"], steps["obs"]))
        first = 0
        for last in ends.nonzero()[0]:
            episode = _mapped(lambda array, own=slice(first, last + 1): array[own], steps)
            obs = _mapped(lambda seen, next: np.concatenate([seen, next[-1:]]), episode["obs"], episode["next_obs"])
            yield RecordedEpisode(obs, episode["actions"], episode["rewards"], bool(episode["terminated"][-1]))
            first = last + 1


def _jumps(next_obs: Any, obs: Any) -> list[np.ndarray]:
    """For each leaf, mark the steps whose next observation is not the one that the following step begins with."""
    jumps: list[np.ndarray] = []
    _mapped(lambda one, other: jumps.append((one[:-1] != other[1:]).any(tuple(range(1, one.ndim)))), next_obs, obs)
    return jumps


def _mapped(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the matching leaves of nested dicts and tuples."""
    if isinstance(trees[0], dict):
        return {key: _mapped(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_mapped(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)
