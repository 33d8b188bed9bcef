"""The first stage of a search: running the settings that the study proposes, and pruning the poor ones."""

import logging
import math
import time
from dataclasses import dataclass, field
from statistics import fmean

import optuna
from optuna.trial import FrozenTrial, TrialState

from sf_core.config.sweep import SearchConfig
from sf_core.errors import RunError, UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.summaries import CurveReader, Curves, curve_or_failures
from sf_core.searching.goal import Goal, seconds_of
from sf_core.searching.study import Study
from sf_core.stopping import StopSignals
from sf_core.sweeping.backend import Backend
from sf_core.sweeping.group import RunGroup
from sf_core.sweeping.trial import Trial

log = logging.getLogger(__name__)

DEFAULT_TRIALS = 40
MOST_FAILURES_IN_A_ROW = 10  # then the fault is not in the settings
SLOWER_THAN_FINALISTS = 1.5  # a trial that takes this much longer than the slowest of them is pruned
LAST_PRUNING_SHARE = 0.8  # of the frames. Later, little would be saved and a score would be lost
FINALISTS_MARGIN = 1.25  # on the time that they should need, since a run that the limit cuts short is wasted
BELOW_MEDIAN = "it was below the median"


@dataclass(frozen=True)
class SearchContext:
    """What both stages of a search work with."""

    config: SearchConfig
    group: RunGroup
    goal: Goal
    study: Study
    backend: Backend
    signals: StopSignals
    first_seed: int

    @property
    def seconds_left(self) -> float:
        """What remains of --search_seconds."""
        return (self.config.search_seconds or math.inf) - self.study.seconds

    def run_of(self, trial: optuna.Trial | FrozenTrial) -> Trial:
        """Return the training run of one of the study's trials."""
        own = self.goal.flags | self.study.settings_of(trial) | {"seed": self.first_seed + trial.number}
        return self.group.trial(f"trials/{trial.number:04d}", own)


@dataclass
class _Running:
    drawn: optuna.Trial
    run: Trial
    reader: CurveReader
    reported: set[int]  # the frames of the points that the pruner has
    began: float = field(default_factory=time.monotonic)
    stopped_because: str | None = None


class TrialStage:
    """Keeps every lane of the back end busy with a trial, until the budget of trials or of time is spent."""

    def __init__(self, context: SearchContext) -> None:
        self._context, self._study, self._goal, self._config = context, context.study, context.goal, context.config
        self._most = self._config.trials or (math.inf if self._config.search_seconds else DEFAULT_TRIALS)
        self._running: dict[str, _Running] = {}
        self._interrupted, self._failures = self._study.interrupted(), 0
        self._take_stock()

    def run(self) -> None:
        """Run trials until the budget is spent or a signal comes. Interrupted ones resume from their checkpoints."""
        backend, signals, interrupted = self._context.backend, self._context.signals, self._interrupted
        self._judge_interrupted()
        while not signals.received:
            if self._is_out_of_time():
                self._suspend()
                return
            # A killed search's Slurm jobs run on, and its local trials take a moment to save.
            free = [each for each in interrupted if not RunFolder(self._context.run_of(each).folder).is_in_use]
            if backend.pending + len(interrupted) - len(free) < backend.lanes and (free or self._drawn < self._most):
                self._start(interrupted.pop(interrupted.index(free[0])) if free else self._study.ask())
            elif backend.pending or interrupted:
                ended = backend.poll()
                for trial in () if signals.received else ended:
                    self._finish(self._running.pop(trial.name))
                for running in self._running.values():
                    self._stop_if_decided(running)
            else:
                return

    def _judge_interrupted(self) -> None:
        """Finish the interrupted trials that need no more training. Under a new target, every trial is interrupted."""
        for drawn in list(self._interrupted):
            running = self._follow(drawn)
            if (note := drawn.user_attrs.get("note", "")).startswith(BELOW_MEDIAN):  # whatever the target is
                running.stopped_because = note
            if self._is_decided(running) and not RunFolder(running.run.folder).is_in_use:
                self._interrupted.remove(drawn)
                self._finish(running)

    def _suspend(self) -> None:
        """Stop the trials that are under way. They stay interrupted, so a search with more time resumes them."""
        self._context.backend.close()
        for running in self._running.values():
            if self._is_decided(running):
                self._finish(running)
            else:
                self._count_seconds(running)

    def _is_decided(self, running: _Running) -> bool:
        return bool(running.run.finished or running.stopped_because or self._goal.is_reached(running.reader.read()))

    def _take_stock(self) -> None:
        """Note what is needed of the study at every poll, since reading it is slow."""
        self._drawn = len(self._study.tried)
        self._leaders = self._study.leaders(self._config.finalists)

    def _is_out_of_time(self) -> bool:
        """Return whether the time that is left is needed for the finalists. They get at most half of it all."""
        if not (budget := self._config.search_seconds):
            return False
        rounds = math.ceil(len(self._leaders) * self._config.num_seeds / self._context.backend.lanes)
        needed = rounds * fmean(each.user_attrs["seconds"] for each in self._leaders) if rounds else 0.0
        return self._context.seconds_left <= min(FINALISTS_MARGIN * needed, budget / 2)

    def _follow(self, drawn: optuna.Trial) -> _Running:
        run = self._context.run_of(drawn)
        reported = set(self._study.trials[drawn.number].intermediate_values)
        return _Running(drawn, run, CurveReader(RunFolder(run.folder).summaries), reported)

    def _start(self, drawn: optuna.Trial) -> None:
        running = self._follow(drawn)
        self._take_stock()
        try:
            self._context.group.settings_of(running.run)
        except UsageError as error:
            self._tell(running, TrialState.FAIL, None, str(error))
            return
        if running.run.finished:
            self._finish(running)
        else:
            self._running[running.run.name] = running
            self._context.backend.submit([running.run])

    def _stop_if_decided(self, running: _Running) -> None:
        if running.stopped_because is None and (reason := self._reason_to_stop(running, running.reader.read())):
            running.stopped_because = reason
            self._context.backend.cancel(running.run)

    def _reason_to_stop(self, running: _Running, curves: Curves) -> str | None:
        goal, leaders, env_steps = self._goal, self._leaders, self._report(running, curves)
        if goal.is_reached(curves):
            return "it reached the target"
        budget = running.run.flags.get("train_for_env_steps", math.inf)
        if env_steps and env_steps < LAST_PRUNING_SHARE * budget and running.drawn.should_prune():
            return f"{BELOW_MEDIAN} at {env_steps:,} frames"
        has_finalists = goal.target is not None and len(leaders) == self._config.finalists
        if has_finalists and seconds_of(curves) > -SLOWER_THAN_FINALISTS * leaders[-1].values[0]:
            return "it was slower than the leaders"
        return None

    def _report(self, running: _Running, curves: Curves) -> int | None:
        """Give the pruner the new points of a trial's curve, and return the frames of the last, if there are any."""
        latest = None
        for env_steps, value, _ in self._goal.training_curve(curves):
            if env_steps not in running.reported:
                running.drawn.report(value, latest := env_steps)
                running.reported.add(env_steps)
        return latest

    def _finish(self, running: _Running) -> None:
        goal, run, curves = self._goal, running.run, running.reader.read()
        self._report(running, curves)
        if (outcome := goal.outcome(curves)) is not None and (run.finished or goal.is_reached(curves)):
            self._tell(running, TrialState.COMPLETE, outcome, "")
        elif running.stopped_because:
            self._tell(running, TrialState.PRUNED, None, running.stopped_because)
        elif not run.finished and RunFolder(run.folder).is_in_use:  # a killed search's job has left the queue first
            self._interrupted.append(running.drawn)
        elif not run.finished:
            self._tell(running, TrialState.FAIL, None, f"{run.last_words} (see {run.output})")
        elif goal.target is not None and goal.training_curve(curves):
            self._tell(running, TrialState.PRUNED, None, "it did not reach the target")
        elif curve_or_failures(curves, goal.final_tag):
            self._tell(running, TrialState.FAIL, None, f"Its last {goal.final_tag} is not a finite number.")
        elif goal.training_curve(curves):
            self._tell(
                running, TrialState.FAIL, None, f"Its evaluation gave no score. Try --metric={goal.training_tag}."
            )
        else:
            self._tell(
                running,
                TrialState.FAIL,
                None,
                f"It has no curve {goal.final_tag}. Check --metric, and that episodes end.",
            )

    def _count_seconds(self, running: _Running) -> None:
        earlier = running.drawn.user_attrs.get("seconds", 0.0)
        running.drawn.set_user_attr("seconds", earlier + time.monotonic() - running.began)

    def _tell(self, running: _Running, state: TrialState, outcome: float | None, note: str) -> None:
        drawn = running.drawn
        self._count_seconds(running)
        self._study.tell(drawn, state, None if outcome is None else self._goal.sign * outcome, note)
        self._take_stock()
        if outcome is not None:
            unit, best = " s" * (self._goal.sign < 0), self._goal.sign * self._leaders[0].values[0]
            log.info(f"Trial {drawn.number}: {outcome:.2f}{unit}. The best so far is {best:.2f}{unit}.")
        else:
            log.info(
                f"Trial {drawn.number} " + (f"failed: {note}" if state is TrialState.FAIL else f"was pruned: {note}.")
            )
        self._failures = self._failures + 1 if state is TrialState.FAIL else 0
        if self._failures >= MOST_FAILURES_IN_A_ROW and not self._leaders:
            raise RunError(f"{self._failures} trials in a row failed, and none has a score. The last: {note}")
