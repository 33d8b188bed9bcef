"""The score of an episode, counted the same way in training and in playback."""

from typing import Any

Episode = dict[str, float]  # reward, len (in frames), and true_objective where the env reports one


def episode_record(reward: float, frames: int, last_info: dict[str, Any]) -> Episode:
    episode = {"reward": reward, "len": float(frames)}
    if "true_objective" in last_info:
        episode["true_objective"] = float(last_info["true_objective"])
    return episode
