"""Training and playing from a script, with Sample Factory's observers and statuses."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING, Any

from sf_compat.arguments import Cfg
from sf_compat.names import ExperimentStatus
from sf_compat.translation import translated
from sf_core import RunError
from sf_core.commands import command, enjoy_with, train_with

if TYPE_CHECKING:
    from sf_core.training.progress import TrainingRun

SUCCESS = ExperimentStatus.SUCCESS
FAILURE = ExperimentStatus.FAILURE
INTERRUPTED = ExperimentStatus.INTERRUPTED
TRAINING_INFO_SECONDS = 1.0


class AlgoObserver:
    """Base class for hooks into training. Override the methods that you need.

    They are called in the script's own process, and the first three before any other process starts.
    """

    def on_init(self, runner: "Runner") -> None: ...

    def on_connect_components(self, runner: "Runner") -> None: ...

    def on_start(self, runner: "Runner") -> None: ...

    def on_training_step(self, runner: "Runner", training_iteration_since_resume: int) -> None: ...

    def extra_summaries(self, runner: "Runner", policy_id: int, writer: "Writer", env_steps: int) -> None: ...

    def on_stop(self, runner: "Runner") -> None: ...


class Writer:
    """The part of TensorBoard's SummaryWriter that `AlgoObserver.extra_summaries` can use."""

    def __init__(self, run: "TrainingRun") -> None:
        self._run = run

    def add_scalar(self, tag: str, scalar_value: float, global_step: int | None = None) -> None:
        """Log a value at the current frame count. `global_step` is ignored."""
        self._run.log(tag, scalar_value)


class Runner:
    """Sample Factory's runner interface, implemented as a callback of our own training run."""

    def __init__(self, cfg: Cfg) -> None:
        self.cfg = cfg
        self.env_steps = {0: 0}
        # It holds each statistic's last values, for each policy.
        self.policy_avg_stats: dict[str, list[deque[float]]] = {}
        self._episode_handlers: list[Callable[[Runner, dict[str, Any], int], None]] = []
        self._observers: list[AlgoObserver] = []
        self._shaping: dict[int, dict[str, Any]] = {}
        self._updates = 0
        self._informed_at = -math.inf
        self._summarized_at: dict[int, float] = {}

    def register_observer(self, observer: AlgoObserver) -> None:
        self._observers.append(observer)

    def register_episodic_stats_handler(self, func: Callable[["Runner", dict[str, Any], int], None]) -> None:
        """Have func(runner, msg, policy_id) called for each episode, whose statistics are in msg["episodic"]."""
        self._episode_handlers.append(func)

    def update_reward_shaping(self, policy_id: int, reward_shaping: dict[str, Any]) -> None:
        """Set the reward shaping of one policy's agents. The envs get it at that policy's next update."""
        self._shaping[policy_id] = reward_shaping

    def init(self) -> int:
        """Call the observers' `on_init` and `on_connect_components`, and return SUCCESS."""
        self._notify(lambda observer: observer.on_init(self))
        self._notify(lambda observer: observer.on_connect_components(self))
        return SUCCESS

    def run(self) -> int:
        """Train, and return an ExperimentStatus. Bad settings raise UsageError."""
        try:
            with command(), translated(self.cfg, trains=True) as (flags, code, resolved):
                self._summary_seconds = resolved.experiment_summaries_interval or 0
                self._window = resolved.stats_avg
                self._notify(lambda observer: observer.on_start(self))
                stopped_by = train_with(flags, code | {"callback": self._after_update}).stopped_by
            status = SUCCESS if stopped_by is None else INTERRUPTED
        except RunError as error:
            print(f"Error: {error}", file=sys.stderr)
            status = FAILURE
        self._notify(lambda observer: observer.on_stop(self))
        return status

    def _after_update(self, run: "TrainingRun") -> None:
        self._updates = self._updates + 1
        policy = run.policy_index
        now = time.monotonic()
        self.env_steps[policy] = run.env_steps
        for episode in run._progress.new_episodes:
            self._note_episode(episode, policy)
        self._notify(lambda observer: observer.on_training_step(self, self._updates))
        if now - self._summarized_at.get(policy, -math.inf) >= self._summary_seconds:
            self._summarized_at[policy] = now
            self._notify(lambda observer: observer.extra_summaries(self, policy, Writer(run), run.env_steps))
        if now - self._informed_at >= TRAINING_INFO_SECONDS:
            self._informed_at = now
            run.call_envs("set_training_info", {"approx_total_training_steps": run.env_steps})
        if policy in self._shaping:
            run.set_reward_shaping(self._shaping.pop(policy))

    def _note_episode(self, episode: dict[str, float], policy: int) -> None:
        for name, value in episode.items():
            windows = self.policy_avg_stats.setdefault(name, [])
            windows += [deque(maxlen=self._window) for _ in range(len(windows), max(policy + 1, self.cfg.num_policies))]
            windows[policy].append(value)
        extra = {name: value for name, value in episode.items() if name not in ("reward", "len", "true_objective")}
        stats = {"true_objective": episode["reward"], **episode, "episode_extra_stats": extra}
        for handler in self._episode_handlers:
            handler(self, {"episodic": stats, "policy_id": policy}, policy)

    def _notify(self, call: Callable[[AlgoObserver], None]) -> None:
        for observer in self._observers:
            call(observer)


def make_runner(cfg: Cfg) -> tuple[Cfg, Runner]:
    return cfg, Runner(cfg)


def run_rl(cfg: Cfg) -> int:
    """Train with `cfg`, and return an ExperimentStatus."""
    runner = Runner(cfg)
    return runner.init() or runner.run()


def enjoy(cfg: Cfg) -> tuple[int, float]:
    """Play the trained agent, and return an ExperimentStatus and the mean episode reward."""
    with command(), translated(cfg, trains=False) as (flags, code, _):
        episodes, stopped_by, _ = enjoy_with(flags, code)
    reward = fmean(episode["reward"] for episode in episodes) if episodes else float("nan")
    return SUCCESS if stopped_by is None else INTERRUPTED, reward
