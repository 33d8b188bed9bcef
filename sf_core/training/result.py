"""What `train` returns."""

import signal
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. With several policies, the frames and the scores are policy 0's and the speed is of all."""

    run_dir: Path
    env_steps: int = 0
    fps: float = 0.0
    mean_reward: float | None = None  # of the saved agent, over new episodes
    stopped_by: signal.Signals | None = None
    mean_reward_episodes: int | None = None  # how many those are
    mean_reward_age: int | None = None  # the frames that were learned from since they were played, which is 0
    success_rate: float | None = None  # over the same episodes, if the env reports info["is_success"]
    eval_reward: float | None = None  # in the last evaluation during training
    training_reward: float | None = None  # over the last training episodes, so it trails the saved agent
