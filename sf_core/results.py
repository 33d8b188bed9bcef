"""What `train`, `clone` and `search` return, and how a score is written."""

import math
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MOST_DECIMALS = 15


def score_text(score: float, decimals: int = 2) -> str:
    """Write a score without an exponent. One below 0.1 gets more decimals, so that it keeps as many digits."""
    zeros = -math.floor(math.log10(abs(score))) - 1 if 0 < abs(score) < 0.1 else 0
    return f"{score:.{min(decimals + zeros, MOST_DECIMALS)}f}"


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. With several policies, the frames and the scores are policy 0's and the speed is of all."""

    run_dir: Path
    env_steps: int = 0
    fps: float = 0.0
    mean_reward: float | None = None  # This is the saved agent's score, over new episodes.
    stopped_by: signal.Signals | None = None
    mean_reward_episodes: int | None = None  # This counts those episodes.
    # This counts the frames that were learned from since they were played, which is 0.
    mean_reward_age: int | None = None
    success_rate: float | None = None  # It covers the same episodes, if the env reports info["is_success"].
    eval_reward: float | None = None  # This comes from the last evaluation during training.
    training_reward: float | None = None  # It covers the last training episodes, so it trails the saved agent.


@dataclass(frozen=True)
class CloneResult:
    """A clone's run folder, and the losses of the epoch that was kept: mean negative log-probabilities of an action."""

    run_dir: Path
    loss: float
    held_out_loss: float | None  # None if no episode was held out
    stopped_by: signal.Signals | None = None


@dataclass(frozen=True)
class SearchResult:
    """The winner of a search. With a target score, its scores are seconds.

    They come from seeds that no trial used. If the time was up before any of those ended, the trial's own stands alone.
    """

    settings: dict[str, Any]  # These are the flags that were tuned.
    config: Path  # This TOML file has those and the fixed flags, for `config=` and --config.
    mean: float  # With a target score, this is the seconds of all seeds divided by the number that reached it.
    confidence_interval: tuple[float, float]  # Student's, at 95%, over the seeds
    scores: list[float]  # Each seed that has a score is listed.
    run_dirs: list[Path]  # These hold the agents that were trained on those seeds.
    plot: Path
    trials: list[dict[str, Any]] = field(repr=False)  # Each has number, state, score, note, and the flags that it drew.
