"""The running metrics of a training run, and the view of them that a user's callback gets."""

import copy
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from statistics import fmean
from typing import Any

from sf_core.config.sections import NO_BUDGET
from sf_core.envs.infos import SUCCESS, Episode
from sf_core.learning.algorithm import UpdateStats
from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.storage.summaries import AGE_TAG, EPISODES_TAG, SECONDS_TAG, tag_of
from sf_core.workers.messages import CallEnvs, Sampled, ShapeRewards, Updated

SPEED_WINDOWS = (10, 60, 300)  # seconds
MOST_SAVED_EPISODES = 200
RESTARTS_TAG = "perf/restarts"


class Progress:
    """One policy's frames, speed and recent episodes, and how much of its budget is spent."""

    def __init__(
        self,
        env_steps: int,
        step_budget: int,
        time_budget: float | None,
        episode_window: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.env_steps = env_steps
        self.step_budget = step_budget
        self.last_update: UpdateStats | None = None
        self.feature_scalars: dict[str, float] = {}  # Optional features keep the latest points of their curves here.
        self.env_log: dict[str, float] = {}  # This is the latest that the envs have logged under each name.
        self.points: list[tuple[str, float, int]] = []  # (tag, value, frames) that await the next summary
        self.stop_requested = False
        self.restarts = 0
        self._first_env_steps = env_steps
        self._time_budget = time_budget
        self._clock = clock
        self._started_at: float | None = None
        self._history: deque[tuple[float, int]] = deque()  # (time, frames) after each update
        self.sampled = 0  # This counts the steps since this start.
        self.evaluation: dict[str, float] = {}  # These are the latest evaluation's metrics.
        self.new_episodes: list[Episode] = []  # These ended since the last update.
        # These are in the order in which they were counted.
        self.recent_episodes: deque[Episode] = deque(maxlen=min(episode_window, MOST_SAVED_EPISODES))
        self.longest_episode = 0.0  # This is in frames.
        self._episodes: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=episode_window))
        # Every episode is here, and one that reports no success has failed.
        self._successes: deque[float] = deque(maxlen=episode_window)
        self._ended_at: deque[int] = deque(maxlen=episode_window)  # These are the frames at which the episodes ended.

    def start_clock(self) -> None:
        if self._started_at is None:
            self._started_at = self._clock()
            self._history.append((self._started_at, self.env_steps))

    def record_sampling(self, report: Sampled) -> None:
        self.sampled += report.steps
        self.recent_episodes += report.episodes
        for episode in report.episodes:
            self._ended_at.append(self.env_steps)
            self._successes.append(episode.get(SUCCESS, 0.0))
            for name, value in episode.items():
                if name == SUCCESS:
                    self._episodes[name] = self._successes
                else:
                    self._episodes[name].append(value)

    def record_ends(self, episodes: Collection[Episode]) -> None:
        """Note episodes that have ended, which may not count towards the scores yet."""
        self.new_episodes += episodes
        self.longest_episode = max([self.longest_episode, *(episode["len"] for episode in episodes)])

    def record_update(self, report: Updated) -> None:
        self.start_clock()
        self.env_steps = report.env_steps
        self.last_update = report.stats
        now = self._clock()
        self._history.append((now, self.env_steps))
        while len(self._history) > 2 and self._history[1][0] < now - max(SPEED_WINDOWS):
            self._history.popleft()

    def forget_episodes(self) -> None:
        for kept in (self._episodes, self._successes, self._ended_at, self.recent_episodes):
            kept.clear()

    def rewind(self, env_steps: int) -> None:
        """Go back to the checkpoint that a restart resumes from. The clock runs on."""
        if env_steps < self.env_steps:  # The scores were those of weights that are lost.
            self.forget_episodes()
        self.env_steps = env_steps
        self.feature_scalars.clear()
        if self._started_at is not None:
            self._history = deque([(self._clock(), env_steps)])

    def record_restart(self) -> None:
        self.restarts += 1
        self.points.append((RESTARTS_TAG, self.restarts, self.env_steps))

    @property
    def learner_stats(self) -> dict[str, float]:
        """The last update's statistics, by the names of their curves."""
        return self.last_update.scalars() if self.last_update else {}

    @property
    def seconds(self) -> float:
        """Time spent training, start-up left out."""
        return 0.0 if self._started_at is None else self._clock() - self._started_at

    @property
    def has_an_end(self) -> bool:
        return self.step_budget != NO_BUDGET or self._time_budget is not None

    @property
    def step_budget_spent(self) -> bool:
        return self.env_steps >= self.step_budget

    @property
    def budget_spent(self) -> bool:
        return self.step_budget_spent or self.seconds >= (self._time_budget or float("inf"))

    def fps(self, window: float) -> float:
        """Frames learned from per second, between updates, so that large batches do not make it swing."""
        if len(self._history) < 2:
            return 0.0
        end, last = self._history[-1]
        if self._clock() - end > max(window, 2 * (end - self._history[-2][0])):  # The run has stalled.
            return 0.0
        start, first = next((point for point in reversed(self._history) if point[0] <= end - window), self._history[0])
        return (last - first) / max(end - start, 1e-9)

    def overall_fps(self) -> float:
        if self._started_at is None:
            return 0.0
        return self.new_env_steps / max(self._history[-1][0] - self._started_at, 1e-9)

    def seconds_left(self) -> float | None:
        estimates = [self._time_budget - self.seconds] if self._time_budget else []
        if speed := self.fps(60):
            estimates.append((self.step_budget - self.env_steps) / speed)
        return max(0.0, min(estimates)) if estimates else None

    def share_done(self) -> float:
        return min(1.0, max(self.env_steps / self.step_budget, self.seconds / (self._time_budget or float("inf"))))

    def mean(self, statistic: str) -> float | None:
        values = self._episodes.get(statistic)
        return fmean(values) if values else None

    def settled_mean(self, statistic: str) -> float | None:
        """The mean once the window of episodes is full, so that a few lucky ones do not pass for a best score."""
        values = self._episodes.get(statistic)
        return fmean(values) if values and len(values) == values.maxlen else None

    @property
    def episode_count(self) -> int:
        """How many episodes the means are over."""
        return len(self._ended_at)

    @property
    def new_env_steps(self) -> int:
        """Frames learned from since this start."""
        return self.env_steps - self._first_env_steps

    @property
    def statistics(self) -> list[str]:
        return list(self._episodes)

    def scalars(self) -> dict[str, float]:
        """Return every metric, under Sample Factory's TensorBoard tags."""
        scalars = {"perf/_fps": self.fps(10), "perf/_sample_throughput": self.sampled / max(self.seconds, 1e-9)}
        scalars |= {RESTARTS_TAG: self.restarts, SECONDS_TAG: self.seconds}
        if self._ended_at:
            scalars |= {EPISODES_TAG: self.episode_count, AGE_TAG: self.env_steps - self._ended_at[0]}
        scalars |= self.feature_scalars
        scalars |= {f"env/{name}": value for name, value in self.env_log.items()}
        scalars |= {f"train/{name}": value for name, value in self.learner_stats.items()}
        for name, values in self._episodes.items():
            scalars |= episode_scalars(tag_of(name), values)
        return scalars


def episode_scalars(tag: str, values: Collection[float]) -> dict[str, float]:
    return {tag: fmean(values), f"{tag}_min": min(values), f"{tag}_max": max(values)}


class TrainingRun:
    """A view of the run, passed to the callback after every update, in the process that called `train`."""

    def __init__(self, progress: Progress, broadcast: Callable[[CallEnvs | ShapeRewards], None], policy: int) -> None:
        self.policy_index = policy  # This policy was just updated, and the metrics are its own.
        self._progress = progress
        self._broadcast = broadcast

    @property
    def env_steps(self) -> int:
        """Frames learned from so far."""
        return self._progress.env_steps

    @property
    def stats(self) -> Mapping[str, float]:
        """The last update's statistics, named as under train/ in TensorBoard."""
        return self._progress.learner_stats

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
