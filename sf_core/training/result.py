"""What `train` returns."""

import signal
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. With several policies, the frames and the reward are policy 0's and the speed is of all."""

    run_dir: Path
    env_steps: int = 0
    fps: float = 0.0
    mean_reward: float | None = None  # over the last training episodes
    stopped_by: signal.Signals | None = None
