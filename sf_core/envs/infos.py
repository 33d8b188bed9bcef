"""Reading env infos, with the keys that Gymnasium, Stable-Baselines3, SuperSuit and Sample Factory use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sf_core.envs.observations import MASK_KEY

LIFE_LOST = "life_lost"  # learn as if the episode had ended, while the game and its score go on
EXTRA_STATISTICS = "episode_extra_stats"
MONITOR = "episode"  # from RecordEpisodeStatistics or Monitor: the score "r" and the length "l" inside other wrappers
OWN_RETURN = "own_return"  # the score before the wrappers that change rewards for learning
REPORTED_KEYS = ("true_objective", "is_success", EXTRA_STATISTICS, MONITOR, OWN_RETURN)
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
TIME_LIMIT_KEYS = ("TimeLimit.truncated", "time_outs")  # true if an episode's end was a truncation
INFO_KEYS = (MASK_KEY, LIFE_LOST, *REPORTED_KEYS, *FINAL_OBSERVATION_KEYS, *TIME_LIMIT_KEYS, "final_info")

Info = Mapping[str, Any]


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
    if isinstance(infos, (dict, Mapping)):  # a dict is much quicker to recognise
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
