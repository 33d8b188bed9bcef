"""What the runner does during training: keep the figures, show them, and say when to save and when to stop."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from sf_core.config.sections import SavingConfig
from sf_core.experiment.summaries import Summaries
from sf_core.runtime.display import Display, describe_times
from sf_core.runtime.hosts import Host
from sf_core.runtime.messages import Finished, Heartbeat, Report, Sampled, Save, SaveIfBest, Updated
from sf_core.runtime.progress import Progress
from sf_core.runtime.supervisor import supervise
from sf_core.runtime.wiring import LEARNER
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)

REDRAW_SECONDS = 0.5
LOG_LINE_SECONDS = 5.0


@dataclass
class Chore:
    interval: float
    action: Callable[[], None]
    done_at: float


class Runner:
    def __init__(self, host: Host, progress: Progress, summaries: Summaries, saving: SavingConfig) -> None:
        self._host, self._progress, self._summaries, self._saving = host, progress, summaries, saving
        self._display = Display(progress)
        self._times: dict[str, dict[str, float]] = {}
        self._summarized_at = progress.env_steps
        self._warned_of_metric = False
        progress.starting = dict.fromkeys(host.names, "launching")
        chores: list[tuple[float, Callable[[], None]]] = [
            (REDRAW_SECONDS, self._display.redraw),
            (LOG_LINE_SECONDS, self._display.log_line),
            (saving.experiment_summaries_interval, self._summarize),
            (saving.save_best_every_sec, self._offer_score),
            (saving.save_every_sec, lambda: host.send(LEARNER, Save("latest"))),
            (saving.save_milestones_sec, lambda: host.send(LEARNER, Save("milestone"))),
        ]
        self._chores = [Chore(interval, action, time.monotonic()) for interval, action in chores if interval > 0]

    def run(self, signals: StopSignals) -> None:
        began, cpu_before = time.monotonic(), time.process_time()
        try:
            with self._display:
                supervise(self._host, signals, self._handle, self._tick)
                self._display.log_line()
            self._summarize()
        finally:
            if self._times:
                lines = [describe_times(name, self._times[name]) for name in self._host.names if name in self._times]
                if len(self._host.names) > 1:  # otherwise this process did all the work, and has reported it
                    busy = time.process_time() - cpu_before
                    lines.append(
                        describe_times("runner", {"supervising": busy, "waiting": time.monotonic() - began - busy})
                    )
                log.info("\n".join(["Where the time went:", *lines]))

    def _handle(self, name: str, report: Report) -> None:
        match report:
            case Heartbeat(None):
                self._progress.starting.pop(name, None)
                if not self._progress.starting:
                    self._progress.start_clock()
            case Heartbeat(str(state)):
                self._progress.starting[name] = state
            case Sampled():
                self._progress.record_sampling(report)
            case Updated():
                self._progress.record_update(report)
            case Finished(seconds):
                self._times[name] = seconds

    def _tick(self) -> bool:
        now = time.monotonic()
        for chore in self._chores:
            if now - chore.done_at >= chore.interval:
                chore.done_at = now
                chore.action()
        if done := self._progress.budget_spent:
            self._offer_score()
        return done

    def _summarize(self) -> None:
        if self._progress.env_steps > self._summarized_at:
            self._summarized_at = self._progress.env_steps
            self._summaries.write(self._progress.scalars(), self._summarized_at)

    def _offer_score(self) -> None:
        metric, known = self._saving.save_best_metric, self._progress.statistics
        if (score := self._progress.settled_mean(metric)) is not None:
            self._host.send(LEARNER, SaveIfBest(score))
        elif known and metric not in known and not self._warned_of_metric:
            self._warned_of_metric = True
            log.warning(
                "No best checkpoint is saved: --save_best_metric=%s is not one of %s.", metric, ", ".join(known)
            )
