"""The scores of played episodes, and Student's confidence interval for a mean over episodes or seeds."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from sf_core.envs.infos import SUCCESS, Episode, mean_episode, objective_of
from sf_core.files import writing
from sf_core.results import score_text

IF_ENDLESS = "If the env has no time limit, give it one, as --env_kwargs max_episode_steps=N does for a Gymnasium id."
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")  # A spreadsheet reads text that starts with these as a formula.

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Score:
    """The result of evaluating one checkpoint."""

    mean: float  # This is the mean of the episodes' rewards.
    std: float  # It is NaN for one episode.
    confidence_interval: tuple[float, float]  # Student's, at 95%, for the mean. It is infinite for one episode
    success_rate: float | None  # It is None unless the env reports info["is_success"].
    env_steps: int  # The checkpoint was trained for this many frames.
    episodes: list[Episode] = field(repr=False)  # Each has its statistics, such as "reward" and "len".


def score_of(episodes: list[Episode], env_steps: int) -> Score:
    rewards = [episode["reward"] for episode in episodes]
    spread = stdev(rewards) if len(rewards) > 1 else math.nan
    success_rate = mean_episode(episodes).get(SUCCESS)
    return Score(fmean(rewards), spread, confidence_interval(rewards), success_rate, env_steps, episodes)


def average_line(episodes: Sequence[Episode]) -> str:
    """Format the mean reward and the mean true objective, after the success rate if there is one."""
    if not episodes:
        return "No episode finished, so there is no score."
    reward = fmean(episode["reward"] for episode in episodes)
    objective = fmean(map(objective_of, episodes))
    line = f"Avg episode reward: {score_text(reward, 3)}, avg true_objective: {score_text(objective, 3)}"
    rate = mean_episode(episodes).get(SUCCESS)
    return line if rate is None else f"Success rate: {rate:.1%}\n{line}"


def player_lines(episodes: Sequence[Episode], names: Sequence[str]) -> list[str]:
    """Format each player's mean reward and wins. A lone player gets no line.

    The other score lines are about the first player only.
    """
    lines = []
    for number, name in enumerate(names if len(names) > 1 and episodes else (), 1):
        reward, wins = (sum(episode[f"{key}_{number}"] for episode in episodes) for key in ("reward", "wins"))
        who = f"Policy {name}" if name.isdecimal() else name
        lines.append(f"{who}: reward {score_text(reward / len(episodes), 3)}, won {wins:.0f} of {len(episodes)} games")
    return lines


def interval_line(score: Score) -> str:
    """Format the confidence interval for the mean reward."""
    if len(score.episodes) < 2:
        return "A confidence interval needs two episodes or more."
    low, high = score.confidence_interval
    return (
        f"{CONFIDENCE:.0%} confidence interval: {score_text(low, 3)} to {score_text(high, 3)} "
        f"({len(score.episodes)} episodes, standard deviation {score_text(score.std, 3)})"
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


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the interval for the mean of `values`. One value alone gives an infinite one."""
    mean = fmean(values)
    half = float(margin(np.array(values)))
    return mean - half, mean + half


def describe_interval(values: Sequence[float]) -> str:
    return " to ".join(map(score_text, confidence_interval(values))) if len(values) > 1 else "-"


def margin(samples: np.ndarray) -> np.ndarray:
    """Return half the interval's width for the mean of `samples` along their first axis."""
    if len(samples) < 2:
        return np.full(samples.shape[1:], math.inf)
    return student_quantile(len(samples) - 1) * samples.std(0, ddof=1) / math.sqrt(len(samples))


def student_quantile(degrees: int) -> float:
    """Compute the t for which CONFIDENCE of Student's distribution lies between -t and t."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is proportional to cos(angle)^(degrees - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
