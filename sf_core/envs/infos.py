"""Reading env infos and episode statistics, with the keys that the common libraries use."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sf_core.envs.arrays import is_tensor, to_numpy
from sf_core.envs.spaces import MASK_KEY

log = logging.getLogger(__name__)


LIFE_LOST = "life_lost"  # This says to learn as if the episode had ended, while the game and its score go on.
EXTRA_STATISTICS = "episode_extra_stats"
# RecordEpisodeStatistics and Monitor put the score "r" and the length "l" here, from inside other wrappers.
MONITOR = "episode"
OWN_RETURN = "own_return"  # This holds the score before the wrappers that change rewards for learning.
SUCCESS = "is_success"
SUCCESS_KEYS = (SUCCESS, "success")
REPORTED_KEYS = ("true_objective", *SUCCESS_KEYS, EXTRA_STATISTICS, MONITOR, OWN_RETURN)
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
TIME_LIMIT_KEYS = ("TimeLimit.truncated", "time_outs")  # These are true if an episode's end was a truncation.
LOG = "log"  # A batched env puts numbers here that describe all its copies, such as the terms of its reward.
INFO_KEYS = (MASK_KEY, LIFE_LOST, LOG, *REPORTED_KEYS, *FINAL_OBSERVATION_KEYS, *TIME_LIMIT_KEYS, "final_info")

Info = Mapping[str, Any]

Episode = dict[str, float]  # It has the reward, the len in frames, and whatever the env reports in its last info.

MONITOR_NAMES = {"r": "RecordEpisodeStatistics_reward", "l": "RecordEpisodeStatistics_len"}  # Sample Factory's


def first_of(keys: Sequence[str], info: Info) -> Any:
    """Return the value of the first of `keys` that is in `info`, or None."""
    for key in keys:
        if key in info:
            return info[key]
    return None


def only(keys: Sequence[str], info: Info) -> Info:
    """Keep only `keys` and their masks. The mask "_key" says which sub-envs of a vector env gave "key"."""
    return {key: value for key, value in info.items() if str(key).lstrip("_") in keys}


def is_list_of_infos(info: Any) -> bool:
    return isinstance(info, list | tuple) and all(isinstance(each, Mapping) for each in info)


def gathered(infos: Info | Sequence[Info]) -> Info:
    """Convert a list of per-agent infos to Gymnasium's vector form, with an array for each known key."""
    if isinstance(infos, (dict, Mapping)):  # A dict is much quicker to recognise.
        return infos
    arrays = {}
    for key in set().union(*infos).intersection(INFO_KEYS):
        arrays[key] = np.fromiter((info.get(key) for info in infos), object, len(infos))
        arrays[f"_{key}"] = np.array([key in info for info in infos])
    return arrays


def info_of(index: int, count: int, info: Info) -> dict[str, Any]:
    """Extract one agent's info from that of a vector env of `count`. A value without per-agent entries is shared."""

    def own(value: Any) -> Any:
        if isinstance(value, Mapping):
            return info_of(index, count, value)
        has_entries = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return value[index] if has_entries and len(value) == count else value

    given = (key for key in info if not str(key).startswith("_") and own(info.get(f"_{key}", True)))
    return {key: own(info[key]) for key in given}


def episode_record(reward: float, frames: int, last_info: Mapping[str, Any]) -> Episode:
    """Build an episode's statistics from its return, its length and what the env reported in its last info."""
    episode = {"reward": reward, "len": float(frames)}
    if not last_info:
        return episode
    if OWN_RETURN in last_info:
        episode |= {"reward": _mean(last_info[OWN_RETURN]), "shaped_reward": reward}
    reported = {"true_objective": last_info["true_objective"]} if "true_objective" in last_info else {}
    if (success := first_of(SUCCESS_KEYS, last_info)) is not None:
        reported[SUCCESS] = success
    if isinstance(monitor := last_info.get(MONITOR), Mapping):
        reported |= {name: monitor[key] for key, name in MONITOR_NAMES.items() if key in monitor}
    extra = last_info.get(EXTRA_STATISTICS, {})
    for name, value in (
        *_numbers(reported),
        *_numbers(extra if isinstance(extra, Mapping) else {EXTRA_STATISTICS: extra}),
    ):
        episode[f"{EXTRA_STATISTICS}/{name}" if name in episode else name] = value
    return episode


def _numbers(statistics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Flatten statistics to (name, finite number) pairs. Nested names are joined by "/", and arrays are averaged."""
    for key, value in statistics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif math.isfinite(number := _mean(value)):
            yield f"{prefix}{key}", number
        else:
            log.warning("The episode statistic '%s%s' is left out where it is not a finite number.", prefix, key)


def _mean(value: Any) -> float:
    try:
        numbers = np.asarray(to_numpy(value), float)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return float(numbers.mean()) if numbers.size else math.nan


class LogMeans:
    """Averages what a batched env logs at each step. A tensor is summed on its device, and read only in `take`."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, entries: Any, prefix: str = "") -> None:
        for key, value in entries.items() if isinstance(entries, Mapping) else ():
            name = prefix + str(key).lstrip("/")
            if isinstance(value, Mapping):
                self.add(value, f"{name}/")
            elif not str(key).startswith("_"):  # That would be the mask of a Gymnasium vector env.
                total, count = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + (value.float().mean() if is_tensor(value) else _mean(value)), count + 1

    def take(self) -> dict[str, float]:
        """Return the means that are finite numbers, and start afresh."""
        means = {name: float(total) / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def by_statistic(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """List each statistic's values in the episodes that have it. One that reports no success counts as a failure."""
    names = dict.fromkeys(name for episode in episodes for name in episode)
    return {name: [each.get(name, 0.0) for each in episodes if name in each or name == SUCCESS] for name in names}


def mean_episode(episodes: Sequence[Episode]) -> Episode:
    """Average each statistic."""
    return {name: fmean(values) for name, values in by_statistic(episodes).items()}


def objective_of(episode: Episode) -> float:
    """Return the score that policies are compared by: `true_objective` if the env reports it, else the reward."""
    return episode.get("true_objective", episode["reward"])
