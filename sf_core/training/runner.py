"""The runner: it keeps a run's metrics, replaces failed processes, and says when to save and when to stop."""

import logging
from collections.abc import Callable, Sequence

from sf_core.errors import UsageError
from sf_core.experiment.summaries import SummaryWriter
from sf_core.processes.cpus import release_freed_memory
from sf_core.processes.hosts import Host, ProcessHost
from sf_core.processes.messages import Failed, Heartbeat, Report
from sf_core.processes.process_id import ProcessId, Role, learner_id
from sf_core.processes.restarts import RestartRun, Restarts
from sf_core.processes.supervisor import supervise
from sf_core.processes.timing import Timer
from sf_core.sampling.episode_order import EpisodeOrder
from sf_core.stopping import StopSignals
from sf_core.training.callback import TrainingRun
from sf_core.training.job import Job
from sf_core.training.listener import RunnerListener
from sf_core.training.progress import Progress
from sf_core.training.records import Records
from sf_core.workers.env_calls import SHAPING
from sf_core.workers.messages import CallEnvs, Digested, Filled, ForLearner, Sampled, ShapeRewards, Updated

log = logging.getLogger(__name__)


class Runner:
    """Supervises training from the process that called `train`. `progress` and `writers` have an item per policy."""

    def __init__(
        self,
        job: Job,
        progress: Sequence[Progress],
        writers: Sequence[Sequence[SummaryWriter]],
        callback: Callable[[TrainingRun], object] | None,
    ) -> None:
        self.digest: str | None = None  # of the final weights, if the learner reports one
        config, saving = job.config, job.config.saving
        self._progress, self._callback = progress, callback
        self._callback_views = [TrainingRun(own, self.send, policy) for policy, own in enumerate(progress)]
        self._records = Records(job, progress, writers, self.send)
        self._restarts = Restarts(config.recovery.max_restarts, config.recovery.restart_window_sec)
        self._may_restart_run = job.rank.size == 1  # several ranks can start only together, which is up to torchrun
        self._job, self._unrepeated = job, set(job.unsaved_env_calls)
        self._env_calls: dict[str | int, CallEnvs | ShapeRewards] = {}  # the latest of each, for a worker's replacement
        self._calls_spoil_repeats = config.layout.deterministic and not config.layout.serial_mode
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
        self._host, self._listeners, self._starting = host, listeners, set(host.processes)
        self._records.start()
        sizes = self._job.layout.groups, self._job.layout.buffers_per_group, self._job.config.batch.rollout
        self._orders = [EpisodeOrder(*sizes) for _ in self._progress]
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
        self._env_calls[key] = command
        for process in self._host.processes:
            self._host.send(process, command)

    def _handle(self, process: ProcessId, report: Report) -> None:
        if any(listener.on_report(process, report) for listener in self._listeners):
            return
        match report:
            case Heartbeat(None):
                self._starting.discard(process)
                for own in () if self._starting else self._progress:
                    own.start_clock()
            case Filled(policy, buffer, steps, episodes):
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

    def _on_update(self, report: Updated) -> None:
        progress = self._progress[report.policy]
        progress.record_update(report)
        for listener in self._listeners:
            listener.on_update(report)
        if self._callback and not self.stop_requested:
            callback, self._callback = self._callback, None  # one that raises is not called again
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
        return any(own.stop_requested for own in self._progress)

    def _tick(self) -> bool:
        """Do the periodic work, and return whether the run is over."""
        for listener in self._listeners:
            listener.on_tick()
        for timer in self._timers:
            timer.tick()
        self._records.write_pending()
        wants_to_stop = self.stop_requested or all(own.budget_spent for own in self._progress)
        if done := wants_to_stop and all(listener.can_stop() for listener in self._listeners):
            self._records.offer_scores()
        return done

    def _recover(self, process: ProcessId, failure: Failed) -> bool:
        """Recover from a fault by the smallest means that will do, and return whether there is any."""
        host, is_learner = self._host, process.role is Role.LEARNER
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
        for order in self._orders if process.role is Role.ROLLOUT else ():
            order.forget_reports()
        self._repeat_env_calls(process)
        for listener in self._listeners:
            listener.on_replaced(process)
        return True

    def _count_fault(self, process: ProcessId, failure: Failed) -> None:
        self._restarts.spend(f"The {process} {failure.cause}")
        for own in self._progress:
            own.record_restart()

    def _repeat_env_calls(self, process: ProcessId) -> None:
        for call in self._env_calls.values():
            self._host.send(process, call)
