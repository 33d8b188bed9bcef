"""Episode statistics, computed the same way in training and in playback."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sf_core.envs.infos import EXTRA_STATISTICS, MONITOR, OWN_RETURN
from sf_core.envs.tensors import to_numpy

log = logging.getLogger(__name__)

Episode = dict[str, float]  # reward, len (in frames), and whatever the env reports in its last info

SUCCESS = "is_success"
MONITOR_NAMES = {"r": "RecordEpisodeStatistics_reward", "l": "RecordEpisodeStatistics_len"}  # Sample Factory's


def episode_record(reward: float, frames: int, last_info: Mapping[str, Any]) -> Episode:
    """Build an episode's statistics from its return, its length and what the env reported in its last info."""
    episode = {"reward": reward, "len": float(frames)}
    if not last_info:
        return episode
    if OWN_RETURN in last_info:
        episode |= {"reward": _mean(last_info[OWN_RETURN]), "shaped_reward": reward}
    reported = {name: last_info[name] for name in ("true_objective", SUCCESS) if name in last_info}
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
