"""What the runner does during training: keep the figures, show them, and say when to save and when to stop."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sf_core.evaluation.listener import EvaluationCurve
from sf_core.experiment.hyperparameters import initial_hyperparameters
from sf_core.experiment.summaries import SummaryWriter
from sf_core.launch.wiring import EVALUATOR, LEARNER, learner_name
from sf_core.monitor.bottleneck_advice import bottleneck_advice
from sf_core.monitor.display import Display
from sf_core.monitor.time_report import WAITING, describe_times
from sf_core.population.elo import Ratings
from sf_core.population.pbt import PBT
from sf_core.processes.cpus import release_freed_memory
from sf_core.processes.hosts import Host, ProcessHost
from sf_core.processes.restarts import Restarts
from sf_core.processes.supervisor import supervise
from sf_core.stopping import StopSignals
from sf_core.training.callback import TrainingRun
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.records import Records
from sf_core.workers.messages import (
    CallEnvs,
    Digested,
    Evaluated,
    Failed,
    Finished,
    ForLearner,
    GameResults,
    Heartbeat,
    OpponentAdded,
    RanksSynced,
    Report,
    RequestStop,
    Sampled,
    SetRating,
    ShapeRewards,
    ShareStats,
    Updated,
    WeightsExported,
)

log = logging.getLogger(__name__)

REDRAW_SECONDS = 0.5
LOG_LINE_SECONDS = 5.0
LAST_EVALUATION_SECONDS = 120.0  # an episode may never end


@dataclass
class PeriodicTask:
    interval: float
    action: Callable[[], None]
    done_at: float


class Runner:
    """`progress` and `curves` have an item for each policy."""

    def __init__(
        self,
        host: Host,
        progress: Sequence[Progress],
        curves: Sequence[Sequence[SummaryWriter]],
        job: Job,
        callback: Callable[[TrainingRun], object] | None,
        keep_config: Callable[[], None],
    ) -> None:
        config, saving = job.config, job.config.saving
        self._host, self._progress, self._remedies = host, progress, bottleneck_advice(job)
        self._records = Records(progress, curves, saving.save_best_metric, self._send)
        self._calls_spoil_repeats = config.layout.deterministic and not config.layout.serial_mode
        self._callback, self._display = callback, Display(progress, job.store_address.rank.is_main)
        self._has_peers, self._concluded = job.store_address.rank.size > 1, False
        self._keep_config = keep_config
        self.digest: str | None = None
        self._callback_views = [TrainingRun(own, self._send, policy) for policy, own in enumerate(progress)]
        self._evaluations = [
            EvaluationCurve(own, f" of policy {policy}" * (len(progress) > 1)) for policy, own in enumerate(progress)
        ]
        self._restarts = Restarts(config.recovery.max_restarts, config.recovery.restart_window_sec)
        self._env_calls: dict[str | int, CallEnvs | ShapeRewards] = {}  # the latest of each, for a worker's replacement
        self._ratings = Ratings(progress, job.mapping.kinds)
        hyperparameters_of = (
            initial_hyperparameters(config, job.spec.reward_shaping),
            [policy.start.hyperparameters for policy in job.policies],
        )
        self._evolution = PBT(config.pbt, config.run, job.mapping, *hyperparameters_of, progress, self._send)
        self._last_frame_at: float | None = None
        self._times: dict[str, dict[str, float]] = {}
        self._began, self._cpu_before = time.monotonic(), time.process_time()
        self._starting = self._display.starting = dict.fromkeys(host.names, "launching")
        chores: list[tuple[float, Callable[[], None]]] = [
            (REDRAW_SECONDS, self._display.redraw),
            (LOG_LINE_SECONDS, self._display.log_line),
            (REDRAW_SECONDS, keep_config),
            (saving.experiment_summaries_interval, self._records.summarize),
            (saving.save_best_every_sec, self._records.offer_scores),
            (saving.save_every_sec, lambda: self._records.save("latest")),
            (saving.save_milestones_sec, lambda: self._records.save("milestone")),
        ]
        self._chores = [PeriodicTask(interval, action, time.monotonic()) for interval, action in chores if interval > 0]

    def run(self, signals: StopSignals) -> None:
        release_freed_memory()
        try:
            with self._display:
                supervise(self._host, signals, self._handle, lambda: self._tick(signals), self._recover)
                self._display.log_line()
        finally:
            self._keep_config()
            self._records.summarize()
            if self._times:
                self._report_times()

    def _report_times(self) -> None:
        times = {name: self._times[name] for name in self._host.names if name in self._times}
        if len(self._host.names) > 1:  # otherwise this process does all the work, and has reported it
            busy = time.process_time() - self._cpu_before
            times["runner"] = {"supervising": busy, WAITING: time.monotonic() - self._began - busy}
        log.info(describe_times(times, self._remedies))

    def _handle(self, name: str, report: Report) -> None:
        match report:
            case Heartbeat(None, seconds):
                self._times[name] = seconds
                self._starting.pop(name, None)
                for own in () if self._starting else self._progress:
                    own.start_clock()
            case Heartbeat(str(state)):
                self._starting[name] = state
            case Sampled() if self._has_peers:
                self._send(ShareStats(0, report))
            case RanksSynced(sampled, concluded):
                self._concluded = concluded
                self._progress[0].record_sampling(sampled)
            case Digested(digest):
                self.digest = digest
            case Sampled():
                self._progress[report.policy].record_sampling(report)
            case GameResults(games):
                for game in games:
                    self._ratings.record(game)
            case Updated():
                self._note_update(report)
            case OpponentAdded():
                self._ratings.note_frozen(report)
            case WeightsExported():
                self._evolution.on_weights_exported(report)
            case Evaluated():
                self._evaluations[report.policy].record(report)
            case Finished(seconds):
                self._times[name] = seconds

    def _note_update(self, report: Updated) -> None:
        progress = self._progress[report.policy]
        progress.record_update(report)
        if report.to_be_evaluated:
            self._evaluations[report.policy].expect(report.env_steps)
        if progress.has_competed:
            self._send(SetRating(report.policy, progress.rating))
        self._evolution.after_update(report.policy)
        if self._callback and not self._stop_requested:
            callback, self._callback = self._callback, None  # one that raises is not called again
            callback(self._callback_views[report.policy])
            self._callback = callback
        progress.new_episodes.clear()

    @property
    def _stop_requested(self) -> bool:
        return any(own.stop_requested for own in self._progress)

    def _send(self, command: ForLearner | CallEnvs | ShapeRewards) -> None:
        if isinstance(command, ForLearner):
            self._host.send(learner_name(command.policy, len(self._progress)), command)
            return
        if self._calls_spoil_repeats and not self._env_calls:
            log.warning("call_envs reaches the envs at no fixed step, so this run will not repeat exactly.")
        key = command.method if isinstance(command, CallEnvs) else command.policy
        self._env_calls.pop(key, None)
        self._env_calls[key] = command
        for name in self._host.names:
            self._host.send(name, command)

    def _recover(self, name: str, failure: Failed) -> bool:
        host = self._host
        replaceable = isinstance(host, ProcessHost) and not name.startswith(LEARNER)
        replaceable &= failure.kind in ("crash", "signal")
        if not replaceable and failure.kind != "recovered":
            return False
        self._restarts.spend(f"The {name} {failure.cause}")
        for own in self._progress:
            own.record_restart()
        if replaceable:
            assert isinstance(host, ProcessHost)
            host.replace(name)
            for call in self._env_calls.values():
                host.send(name, call)
            if name.startswith(EVALUATOR):
                self._evaluations[int(name.removeprefix(EVALUATOR))].start_again()
        return True

    def _tick(self, signals: StopSignals) -> bool:
        if signals.take_request_for_report():
            self._report_times()
        now = time.monotonic()
        for chore in self._chores:
            if now - chore.done_at >= chore.interval:
                chore.done_at = now
                chore.action()
        if done := self._is_done(now):
            self._records.offer_scores()
        return done

    def _is_done(self, now: float) -> bool:
        """A learner stops by itself at its last frame, so the last evaluation can finish. Time limits do not wait."""
        if all(own.env_steps >= own.step_budget for own in self._progress):
            return self._stop_requested or not self._awaits_evaluation(now)
        wants_to_end = self._stop_requested or all(own.budget_spent for own in self._progress)
        if wants_to_end and self._has_peers:
            self._send(RequestStop(0))
        return self._concluded if self._has_peers else wants_to_end

    def _awaits_evaluation(self, now: float) -> bool:
        if not any(curve.pending for curve in self._evaluations):
            return False
        self._last_frame_at = self._last_frame_at or now
        if gave_up := now - self._last_frame_at > LAST_EVALUATION_SECONDS:
            log.warning("The last evaluation did not end within %g s. Run `eval` for it.", LAST_EVALUATION_SECONDS)
        return not gave_up
