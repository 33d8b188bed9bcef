"""Reporting the scores of played episodes."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from sf_core.envs.episodes import Episode, objective_of
from sf_core.experiment.atomic import writing

CONFIDENCE = 0.95
IF_ENDLESS = "If the env has no time limit, give it one, as --env_kwargs max_episode_steps=N does for a Gymnasium id."
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")  # to a spreadsheet


def average_line(episodes: Sequence[Episode]) -> str:
    """Format the mean reward and the mean true objective."""
    if not episodes:
        return "No episode finished, so there is no score."
    reward = fmean(episode["reward"] for episode in episodes)
    objective = fmean(map(objective_of, episodes))
    return f"Avg episode reward: {reward:.3f}, avg true_objective: {objective:.3f}"


def player_lines(episodes: Sequence[Episode], names: Sequence[str]) -> list[str]:
    """Format each player's mean reward and wins. A lone player gets no line.

    The other score lines are about the first player only.
    """
    lines = []
    for number, name in enumerate(names if len(names) > 1 and episodes else (), 1):
        reward, wins = (sum(episode[f"{key}_{number}"] for episode in episodes) for key in ("reward", "wins"))
        who = f"Policy {name}" if name.isdecimal() else name
        lines.append(f"{who}: reward {reward / len(episodes):.3f}, won {wins:.0f} of {len(episodes)} games")
    return lines


def interval_line(episodes: Sequence[Episode]) -> str:
    """Format Student's confidence interval for the mean reward."""
    rewards = [episode["reward"] for episode in episodes]
    if len(rewards) < 2:
        return "A confidence interval needs two episodes or more."
    mean, spread = fmean(rewards), stdev(rewards)
    margin = student_quantile(len(rewards) - 1) * spread / math.sqrt(len(rewards))
    return (
        f"{CONFIDENCE:.0%} confidence interval: {mean - margin:.3f} to {mean + margin:.3f} "
        f"({len(rewards)} episodes, standard deviation {spread:.3f})"
    )


def student_quantile(degrees: int) -> float:
    """Compute the t for which CONFIDENCE of Student's distribution lies between -t and t."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is proportional to cos(angle)^(degrees - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def write_csv(path: Path, episodes: Sequence[Episode]) -> None:
    """Write one row per episode. Column names that a spreadsheet would read as formulas are escaped."""
    names = dict.fromkeys(name for episode in episodes for name in episode)
    with (
        writing(path, "Choose another --csv_folder_name.") as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.DictWriter(file, list(names))
        writer.writerow({name: f"'{name}" if name.lstrip(" ").startswith(FORMULA_STARTS) else name for name in names})
        writer.writerows(episodes)
