"""The runner: it keeps a run's metrics, replaces failed processes, and says when to save and when to stop."""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from sf_core.envs.infos import Episode
from sf_core.errors import RunError, UsageError
from sf_core.processes.event_loop import Timer
from sf_core.processes.hosts import Host, ProcessHost
from sf_core.processes.machine import release_freed_memory
from sf_core.processes.messages import Failed, Heartbeat, ProcessId, Report, Role, learner_id
from sf_core.processes.supervisor import RestartRun, Restarts, supervise
from sf_core.sampling.episode_order import EpisodeOrder
from sf_core.stopping import StopSignals
from sf_core.storage.folder import RunFolder, read_settings_file, write_settings_file
from sf_core.storage.summaries import SummaryWriter
from sf_core.training.job import Job
from sf_core.training.progress import Progress, TrainingRun
from sf_core.workers.messages import (
    SHAPING,
    CallEnvs,
    Digested,
    EnvCallMade,
    Filled,
    ForLearner,
    Sampled,
    Save,
    SaveIfBest,
    ShapeRewards,
    StoreEnvCall,
    Updated,
    stored_form,
)

log = logging.getLogger(__name__)


Send = Callable[[ForLearner | CallEnvs | ShapeRewards], None]  # `Runner.send`

POINTS = 100  # A curve has this many points by default.
MOST_BATCHES_PER_POINT = 10


class RunnerListener:
    """Hooks that the `Runner` calls, on each of its listeners in turn."""

    def on_start(self, processes: Sequence[ProcessId]) -> None:
        """Called once the processes have been launched, and can be sent commands."""

    def on_report(self, process: ProcessId, report: Report) -> bool:
        """Look at a report. Return true to keep it from the later listeners and the runner."""
        return False

    def on_update(self, report: Updated) -> None:
        """Called once the policy's `Progress` includes this update, and before the user's callback."""

    def on_tick(self) -> None:
        """Called between polls, at least ten times a second."""

    def on_replaced(self, process: ProcessId) -> None:
        """Called when one process has been replaced. A full restart makes new listeners instead."""

    def can_stop(self) -> bool:
        """Return whether the run may end now. It is asked at each tick once a budget is spent or a stop requested."""
        return True

    def on_end(self, error: BaseException | None) -> None:
        """Called when the processes have stopped, with the reason if that was a failure."""


def summary_period(job: Job) -> int:
    """Return the frames between two points of the curves, or 0 if frames do not decide. Every seed has the same."""
    config = job.config
    if config.saving.summary_every_env_steps is not None:
        return config.saving.summary_every_env_steps
    batch = job.steps_per_batch * job.rank.size * job.frames_per_step
    return batch * min(math.ceil(config.run.train_for_env_steps / POINTS / batch), MOST_BATCHES_PER_POINT)


class Records:
    """Writes each policy's metrics to its summary writers, and asks its learner for checkpoints."""

    def __init__(
        self,
        job: Job,
        progress: Sequence[Progress],  # This and `writers` have an item for each policy.
        writers: Sequence[Sequence[SummaryWriter]],
        send: Callable[[Save | SaveIfBest], None],
    ) -> None:
        self._progress = progress
        self._writers = writers
        self._send = send
        self._folder_of = job.folder_of
        self._period = summary_period(job)
        self._best_metric = job.config.saving.save_best_metric
        self._evaluation_chooses_best = job.config.evaluation.eval_every_env_steps > 0
        self._warned_of_metric = False

    def start(self) -> None:
        """Note the frames that training starts from, or starts again from, which need no summary."""
        self._summarized_at = [progress.env_steps for progress in self._progress]

    def after_update(self, policy: int) -> None:
        """Write a policy's metrics at the multiple of the period that it has just passed, if any."""
        progress = self._progress[policy]
        if self._period and not progress.step_budget_spent:  # The last point waits for the last episodes.
            self._write_metrics(policy, progress.env_steps // self._period * self._period)

    def summarize(self) -> None:
        """Write the current metrics of each policy that has learned since the last time."""
        for policy, progress in enumerate(self._progress):
            self._write_metrics(policy, progress.env_steps)
        self.write_pending()

    def write_pending(self) -> None:
        """Write the points that wait in each policy's `Progress`."""
        for progress, writers in zip(self._progress, self._writers, strict=True):
            points = progress.points
            progress.points = []
            if points:
                for writer in writers:
                    writer.write(points)

    def _write_metrics(self, policy: int, env_steps: int) -> None:
        if env_steps > self._summarized_at[policy] and self._writers[policy]:
            self._summarized_at[policy] = env_steps
            progress = self._progress[policy]
            progress.points += [(tag, value, env_steps) for tag, value in progress.scalars().items()]
            self.write_pending()

    def save(self, kind: Literal["latest", "milestone"]) -> None:
        for policy in range(len(self._progress)):
            self._send(Save(policy, kind))
        self.save_episodes()

    def offer_scores(self) -> None:
        """Send each learner its training score, so that it can save a best checkpoint, unless evaluation decides."""
        if self._evaluation_chooses_best:
            return
        for policy, progress in enumerate(self._progress):
            metric = self._best_metric
            known = progress.statistics
            if (score := progress.settled_mean(metric)) is not None:
                self._send(SaveIfBest(policy, score))
            elif known and metric not in known and not self._warned_of_metric:
                self._warned_of_metric = True
                warn_of_unknown_metric(metric, known)

    def save_episodes(self) -> None:
        """Keep each policy's latest episodes, so that its scores carry on after a resume. Losing them costs little."""
        for policy, progress in enumerate(self._progress):
            with contextlib.suppress(RunError, UsageError):
                folder = self._folder_of(policy)
                if self._writers[policy] and progress.recent_episodes and folder.summaries.is_dir():
                    write_settings_file(folder.episodes, {"episodes": list(progress.recent_episodes)})


def saved_episodes(folder: RunFolder) -> list[Episode]:
    """Read what `Records.save_episodes` kept, or nothing if it is missing or malformed."""
    with contextlib.suppress(UsageError, AttributeError, LookupError, TypeError, ValueError, OverflowError):
        saved = read_settings_file(folder.episodes, json.loads)["episodes"] if folder.episodes.is_file() else []
        episodes = [{name: float(each[name]) for name in ("reward", "len", *each)} for each in saved]
        return episodes if all(math.isfinite(value) for each in episodes for value in each.values()) else []
    return []


def warn_of_unknown_metric(metric: str, known: Collection[str]) -> None:
    log.warning(
        f"No best checkpoint is saved: --save_best_metric={metric} is not one of {', '.join(known)}. "
        "An env reports a statistic of its own in info['episode_extra_stats']."
    )


class Runner:
    """Supervises training from the process that called `train`. `progress` and `writers` have an item per policy."""

    def __init__(
        self,
        job: Job,
        progress: Sequence[Progress],
        writers: Sequence[Sequence[SummaryWriter]],
        callback: Callable[[TrainingRun], object] | None,
    ) -> None:
        self.digest: str | None = None  # This hashes the final weights, if the learner reports it.
        config = job.config
        saving = job.config.saving
        self._progress = progress
        self._callback = callback
        self._callback_views = [TrainingRun(each, self.send, policy) for policy, each in enumerate(progress)]
        self._records = Records(job, progress, writers, self.send)
        self._restarts = Restarts(config.recovery.max_restarts, config.recovery.restart_window_sec)
        self._may_restart_run = job.rank.size == 1  # Several ranks can start only together, which is up to torchrun.
        self._job = job
        self._unrepeated = set(job.unsaved_env_calls)
        # The latest call of each kind is kept for a worker's replacement.
        self._env_calls: dict[str | int, CallEnvs | ShapeRewards] = {}
        # A checkpoint stores a call only once an env has accepted it, since a resume would repeat one that is refused.
        self._unaccepted: list[CallEnvs | ShapeRewards] = []
        self._call_numbers = itertools.count(1)
        self._calls_spoil_repeats = job.deterministic and not config.layout.serial_mode
        self._timers = [
            Timer(saving.experiment_summaries_interval or 0, self._records.summarize),
            Timer(saving.save_best_every_sec, self._records.offer_scores),
            Timer(saving.save_every_sec, lambda: self._records.save("latest")),
            Timer(saving.save_milestones_sec, lambda: self._records.save("milestone")),
        ]

    def run(self, host: Host, listeners: Sequence[RunnerListener], signals: StopSignals) -> None:
        """Supervise the host's processes until the run is over, and stop them.

        If it raises `RestartRun`, call it again with a new host and new listeners.
        """
        release_freed_memory()
        self._host = host
        self._listeners = listeners
        self._starting = set(host.processes)
        self._unaccepted = list(self._env_calls.values())  # The checkpoint of a full restart may be older.
        self._records.start()
        job = self._job
        self._orders = [
            EpisodeOrder(job.layout.groups, job.buffers_per_group, job.config.batch.rollout) for _ in job.policies
        ]
        failure = None
        try:
            for process in host.processes:
                self._repeat_env_calls(process)
            for listener in listeners:
                listener.on_start(host.processes)
            supervise(host, signals, self._handle, self._tick, self._recover)
        except BaseException as error:
            failure = error
            raise
        finally:
            self._records.summarize()
            self._records.save_episodes()
            for listener in listeners:
                listener.on_end(failure)

    def send(self, command: ForLearner | CallEnvs | ShapeRewards) -> None:
        """Send a command to its policy's learner, or to every env."""
        if isinstance(command, ForLearner):
            self._host.send(learner_id(command.policy, len(self._progress)), command)
            return
        if self._calls_spoil_repeats and not self._env_calls:
            log.info("The callback's calls reach the envs at no fixed step, so this run will not repeat exactly.")
        self._unrepeated.discard(command.method if isinstance(command, CallEnvs) else SHAPING)
        key = command.method if isinstance(command, CallEnvs) else command.policy
        self._env_calls.pop(key, None)
        self._env_calls[key] = call = dataclasses.replace(command, number=next(self._call_numbers))
        self._unaccepted.append(call)
        for process in self._host.processes:
            self._host.send(process, call)

    def _handle(self, process: ProcessId, report: Report) -> None:
        if any(listener.on_report(process, report) for listener in self._listeners):
            return
        match report:
            case Heartbeat(None):
                self._starting.discard(process)
                if not self._starting:
                    for progress in self._progress:
                        progress.start_clock()
            case Filled(policy, buffer, steps, episodes, env_log):
                self._progress[policy].env_log |= env_log
                self._orders[policy].add(buffer, episodes)
                self._handle(process, Sampled(steps, [], policy))
            case Sampled():
                self._progress[report.policy].record_sampling(report)
            case Updated():
                ended, counted = self._orders[report.policy].take(report.buffers)
                self._progress[report.policy].record_ends(ended)
                self._handle(process, Sampled(0, counted, report.policy))
                self._on_update(report)
            case Digested(digest):
                self.digest = digest
            case EnvCallMade(number):
                while self._unaccepted and self._unaccepted[0].number <= number:
                    self._store_env_call(self._unaccepted.pop(0))

    def _store_env_call(self, call: CallEnvs | ShapeRewards) -> None:
        for policy in [call.policy] if isinstance(call, ShapeRewards) else range(len(self._progress)):
            self.send(StoreEnvCall(policy, *stored_form(call)))

    def _on_update(self, report: Updated) -> None:
        progress = self._progress[report.policy]
        progress.record_update(report)
        for listener in self._listeners:
            listener.on_update(report)
        if self._callback and not self.stop_requested:
            callback = self._callback
            self._callback = None  # A callback that raises is not called again.
            callback(self._callback_views[report.policy])
            self._callback = callback
        if self._unrepeated:
            raise UsageError(
                f"The run had called its envs' {min(self._unrepeated)} with arguments that cannot be saved. Have the "
                "callback make that call again at its first update, or start a new run with --warm_start."
            )
        progress.new_episodes.clear()
        self._records.after_update(report.policy)

    @property
    def stop_requested(self) -> bool:
        return any(progress.stop_requested for progress in self._progress)

    def _tick(self) -> bool:
        """Do the periodic work, and return whether the run is over."""
        for listener in self._listeners:
            listener.on_tick()
        for timer in self._timers:
            timer.tick()
        self._records.write_pending()
        wants_to_stop = self.stop_requested or all(progress.budget_spent for progress in self._progress)
        if done := wants_to_stop and not self._unaccepted and all(listener.can_stop() for listener in self._listeners):
            self._records.offer_scores()
        return done

    def _recover(self, process: ProcessId, failure: Failed) -> bool:
        """Recover from a fault by the smallest means that will do, and return whether there is any."""
        host = self._host
        is_learner = process.role is Role.LEARNER
        if failure.kind == "recovered":
            self._count_fault(process, failure)
            return True
        # An env's exception may not come again with another seed. One in the learner would.
        curable = failure.kind in ("crash", "signal") or (failure.kind == "error" and not is_learner)
        if not (curable and isinstance(host, ProcessHost)):
            return False
        if is_learner or not host.transport.can_reconnect:
            if not self._may_restart_run:
                return False
            self._count_fault(process, failure)
            raise RestartRun
        self._count_fault(process, failure)
        host.replace(process)
        if process.role is Role.ROLLOUT:
            for order in self._orders:
                order.forget_reports()
        self._repeat_env_calls(process)
        for listener in self._listeners:
            listener.on_replaced(process)
        return True

    def _count_fault(self, process: ProcessId, failure: Failed) -> None:
        self._restarts.spend(f"The {process} {failure.cause}")
        for progress in self._progress:
            progress.record_restart()

    def _repeat_env_calls(self, process: ProcessId) -> None:
        for call in self._env_calls.values():
            self._host.send(process, call)
