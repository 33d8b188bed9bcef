"""The score of an episode, counted the same way in training and in playback."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from sf_core.errors import EnvFault

Episode = dict[str, float]  # reward, len (in frames), and whatever the env reports in its last info

LIFE_LOST = "life_lost"  # in an info: learn as if the episode had ended, while the game and its score go on
EXTRA_STATISTICS = "episode_extra_stats"
REPORTED_KEYS = ("true_objective", EXTRA_STATISTICS)


def episode_record(reward: float, frames: int, last_info: Mapping[str, Any]) -> Episode:
    episode = {"reward": reward, "len": float(frames)}
    if not last_info:
        return episode
    try:
        if "true_objective" in last_info:
            episode["true_objective"] = float(last_info["true_objective"])
        for name, value in last_info.get(EXTRA_STATISTICS, {}).items():
            episode.setdefault(str(name), float(value))
    except (TypeError, ValueError, AttributeError):
        reported = {key: last_info[key] for key in REPORTED_KEYS if key in last_info}
        raise EnvFault(
            f"An episode reported {reported}. Make true_objective a number, and {EXTRA_STATISTICS} a dict of numbers."
        ) from None
    return episode


def mean_episode(episodes: Sequence[Episode]) -> Episode:
    names = dict.fromkeys(name for episode in episodes for name in episode)
    return {name: fmean(episode[name] for episode in episodes if name in episode) for name in names}


def objective_of(episode: Episode) -> float:
    return episode.get("true_objective", episode["reward"])
