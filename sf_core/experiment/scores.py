"""Reporting the scores of played episodes."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from sf_core.atomic import writing
from sf_core.envs.episodes import SUCCESS, Episode, mean_episode, objective_of
from sf_core.experiment.intervals import CONFIDENCE, confidence_interval

IF_ENDLESS = "If the env has no time limit, give it one, as --env_kwargs max_episode_steps=N does for a Gymnasium id."
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")  # to a spreadsheet


@dataclass(frozen=True)
class Score:
    """The result of evaluating one checkpoint."""

    mean: float  # of the episodes' rewards
    std: float  # their standard deviation, or NaN for one episode
    confidence_interval: tuple[float, float]  # Student's, at 95%, for the mean. It is infinite for one episode
    success_rate: float | None  # if the env reports info["is_success"]
    env_steps: int  # that the checkpoint was trained for
    episodes: list[Episode] = field(repr=False)  # the statistics of each, such as "reward" and "len"


def score_of(episodes: list[Episode], env_steps: int) -> Score:
    rewards = [episode["reward"] for episode in episodes]
    spread, success_rate = stdev(rewards) if len(rewards) > 1 else math.nan, mean_episode(episodes).get(SUCCESS)
    return Score(fmean(rewards), spread, confidence_interval(rewards), success_rate, env_steps, episodes)


def average_line(episodes: Sequence[Episode]) -> str:
    """Format the mean reward and the mean true objective, after the success rate if there is one."""
    if not episodes:
        return "No episode finished, so there is no score."
    reward = fmean(episode["reward"] for episode in episodes)
    objective = fmean(map(objective_of, episodes))
    line, rate = (
        f"Avg episode reward: {reward:.3f}, avg true_objective: {objective:.3f}",
        mean_episode(episodes).get(SUCCESS),
    )
    return line if rate is None else f"Success rate: {rate:.1%}\n{line}"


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


def interval_line(score: Score) -> str:
    """Format the confidence interval for the mean reward."""
    if len(score.episodes) < 2:
        return "A confidence interval needs two episodes or more."
    low, high = score.confidence_interval
    return (
        f"{CONFIDENCE:.0%} confidence interval: {low:.3f} to {high:.3f} "
        f"({len(score.episodes)} episodes, standard deviation {score.std:.3f})"
    )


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
