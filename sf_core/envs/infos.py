"""What an env's info may say, in the words of Gymnasium, Stable-Baselines3, SuperSuit or Sample Factory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sf_core.envs.observations import MASK_KEY

LIFE_LOST = "life_lost"  # learn as if the episode had ended, while the game and its score go on
EXTRA_STATISTICS = "episode_extra_stats"
MONITOR = "episode"  # from RecordEpisodeStatistics or Monitor: the score "r" and the length "l" inside other wrappers
REPORTED_KEYS = ("true_objective", "is_success", EXTRA_STATISTICS, MONITOR)
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
TIME_LIMIT_KEYS = ("TimeLimit.truncated", "time_outs")  # an episode that has ended was only cut short
INFO_KEYS = (MASK_KEY, LIFE_LOST, *REPORTED_KEYS, *FINAL_OBSERVATION_KEYS, *TIME_LIMIT_KEYS, "final_info")

Info = Mapping[str, Any]


def first_of(keys: Sequence[str], info: Info) -> Any:
    return next((info[key] for key in keys if key in info), None)


def only(keys: Sequence[str], info: Info) -> Info:
    """With each key's mask, "_key", which says which slots of a vector env gave it."""
    return {key: value for key, value in info.items() if str(key).lstrip("_") in keys}


def is_list_of_infos(info: Any) -> bool:
    return isinstance(info, list | tuple) and all(isinstance(each, Mapping) for each in info)


def gathered(infos: Info | Sequence[Info]) -> Info:
    """A vector env's info as Gymnasium has it, with an array for each key, even if it came as a dict for each slot."""
    if isinstance(infos, Mapping):
        return infos
    arrays = {}
    for key in set().union(*infos).intersection(INFO_KEYS):
        arrays[key] = np.fromiter((info.get(key) for info in infos), object, len(infos))
        arrays[f"_{key}"] = np.array([key in info for info in infos])
    return arrays


def info_of(index: int, count: int, info: Info) -> dict[str, Any]:
    """One slot's part of a vector env's info. A value without an entry for each slot is that of all."""

    def own(value: Any) -> Any:
        if isinstance(value, Mapping):
            return info_of(index, count, value)
        has_entries = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        return value[index] if has_entries and len(value) == count else value

    given = (key for key in info if not str(key).startswith("_") and own(info.get(f"_{key}", True)))
    return {key: own(info[key]) for key in given}
