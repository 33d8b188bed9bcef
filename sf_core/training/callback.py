"""What a user's callback can see and do."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.training.progress import Progress
from sf_core.workers.messages import CallEnvs, ShapeRewards


class TrainingRun:
    """A view of the run, passed to the callback after every update, in the process that called `train`."""

    def __init__(self, progress: Progress, broadcast: Callable[[CallEnvs | ShapeRewards], None], policy: int) -> None:
        self.policy_index = policy  # the one that was just updated, whose metrics these are
        self._progress, self._broadcast = progress, broadcast

    @property
    def env_steps(self) -> int:
        """Frames learned from so far."""
        return self._progress.env_steps

    @property
    def stats(self) -> Mapping[str, float]:
        """The last update's statistics, named as under train/ in TensorBoard."""
        return dict(self._progress.learner_stats)

    def mean(self, statistic: str = "reward") -> float | None:
        """An episode statistic's mean over the last `stats_avg` episodes, or None before any has reported it."""
        return self._progress.mean(statistic)

    def log(self, tag: str, value: float) -> None:
        """Add a point to a TensorBoard curve, at the current frame."""
        self._progress.points.append((tag, float(value), self.env_steps))

    def call_envs(self, method: str, *arguments: Any) -> None:
        """Have every training env call one of its methods, between two of its steps. This does not wait.

        An env that is rebuilt after a fault is given the latest call of each method.
        """
        self._broadcast(CallEnvs(method, CloudpickleWrapper(arguments, f"An argument of {method}")))

    def set_reward_shaping(self, scheme: Any) -> None:
        """Have the envs call `set_reward_shaping(scheme, agent_idx)` for each agent that this policy plays."""
        self._broadcast(ShapeRewards(self.policy_index, copy.deepcopy(scheme)))

    def stop(self) -> None:
        """End the run with a checkpoint, as if its budget were spent."""
        self._progress.stop_requested = True
