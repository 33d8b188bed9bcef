"""The two stages of a search, trials and then finalists, and the goal that both are judged by."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sf_core.config.commands import SearchConfig
from sf_core.config.sections import NO_BUDGET
from sf_core.errors import RunError, UsageError
from sf_core.evaluation.scores import CONFIDENCE, confidence_interval, describe_interval
from sf_core.results import score_text
from sf_core.stopping import StopSignals
from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import (
    EPISODES_TAG,
    SCORE_PREFIX,
    SECONDS_TAG,
    CurveReader,
    Curves,
    Point,
    curve_or_failures,
    tag_of,
)
from sf_core.tuning.backends import Backend
from sf_core.tuning.group import RunGroup
from sf_core.tuning.report import aligned_rows
from sf_core.tuning.study import Study
from sf_core.tuning.trial import Trial

log = logging.getLogger(__name__)


POINTS = 20  # A trial's curve has this many points, and it may be pruned at each.
PERIOD_WITHOUT_BUDGET = 10_000  # frames
EPISODES = 20  # A trial's mean and its evaluation have this many. A longer window would trail a short run too far.

DEFAULT_TRIALS = 40
MOST_FAILURES_IN_A_ROW = 10  # After this many, the fault is not in the settings.
SLOWER_THAN_FINALISTS = 1.5  # A trial that takes this much longer than the slowest of them is pruned.
LAST_PRUNING_SHARE = 0.8  # After this share of the frames, pruning would save little and lose a score.
# The finalists get more time than they should need, since a run that the limit cuts short is wasted.
FINALISTS_MARGIN = 1.25
BELOW_MEDIAN = "it was below the median"

FIRST_SEED = 500_000  # This counts from the seed of the first trial.


@dataclass(frozen=True)
class Goal:
    """The highest last point of `final_tag`, or with a `target`, the least time for `training_tag` to reach it."""

    training_tag: str
    final_tag: str
    target: float | None
    flags: dict[str, Any]  # These make every trial draw those curves, at the same frames.

    @classmethod
    def of(cls, search: SearchConfig, shared: Mapping[str, Any]) -> "Goal":
        budget = shared.get("train_for_env_steps", NO_BUDGET)
        statistic = search.metric.removeprefix("eval/")
        period = PERIOD_WITHOUT_BUDGET if budget == NO_BUDGET else max(1, budget // POINTS)
        flags = {"summary_every_env_steps": shared.get("summary_every_env_steps") or period}
        flags["stats_avg"] = shared.get("stats_avg", EPISODES)
        if "/" in statistic or search.target_score is not None:
            return cls(tag_of(statistic), tag_of(statistic), search.target_score, flags)
        # A run waits for its last evaluation only if its frames end it.
        if shared.get("train_for_seconds") or shared.get("eval_every_env_steps") == 0:
            if shared.get("score_episodes") == 0:
                raise UsageError("With --score_episodes=0, no trial would have a score. Leave it out.")
            return cls(tag_of(statistic), SCORE_PREFIX + statistic, None, flags)
        flags |= {"eval_every_env_steps": budget, "eval_episodes": EPISODES}
        return cls(
            tag_of(statistic), f"eval/{statistic}", None, {name: shared.get(name) or flags[name] for name in flags}
        )

    def __str__(self) -> str:
        if self.target is None:
            return f"the last {self.final_tag}"
        return f"the seconds until {self.training_tag} reaches {self.target:g}"

    @property
    def sign(self) -> int:
        """Turns an outcome into a value for which higher is better, and back."""
        return 1 if self.target is None else -1

    def training_curve(self, curves: Curves) -> list[Point]:
        """Return the finite points of the training curve. No other can be compared, or reach a target."""
        return [point for point in curve_or_failures(curves, self.training_tag) if math.isfinite(point.value)]

    def settled_curve(self, curves: Curves) -> list[Point]:
        """Return the points that can reach a target. A few lucky episodes at the start do not count."""
        early = {point.env_steps for point in curves.get(EPISODES_TAG, ()) if point.value < self.flags["stats_avg"]}
        return [point for point in self.training_curve(curves) if point.env_steps not in early]

    def is_reached(self, curves: Curves) -> bool:
        """Return whether a run can be stopped, because its outcome is known."""
        return self.target is not None and self.outcome(curves) is not None

    def outcome(self, curves: Curves) -> float | None:
        """Return a run's score, or its seconds of training to the target. It is None if there is none."""
        if self.target is None:
            points = curve_or_failures(curves, self.final_tag)
            return points[-1].value if points and math.isfinite(points[-1].value) else None
        for point in self.settled_curve(curves):
            if point.value >= self.target:
                return seconds_of(curves, point.env_steps)
        return None


def seconds_of(curves: Curves, env_steps: float = math.inf) -> float:
    """Return the seconds that a run has trained for, up to `env_steps`. Its clock starts again when it is resumed."""
    earlier = 0.0
    latest = 0.0
    for point in (point for point in curves.get(SECONDS_TAG, ()) if point.env_steps <= env_steps):
        earlier = earlier + latest * (point.value < latest)
        latest = point.value
    return earlier + latest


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
        flags = self.goal.flags | self.study.settings_of(trial) | {"seed": self.first_seed + trial.number}
        return self.group.trial(f"trials/{trial.number:04d}", flags)


@dataclass
class _Running:
    drawn: optuna.Trial
    run: Trial
    reader: CurveReader
    reported: set[int]  # The pruner has the points of these frames.
    began: float = field(default_factory=time.monotonic)
    stopped_because: str | None = None


class TrialStage:
    """Keeps every lane of the back end busy with a trial, until the budget of trials or of time is spent."""

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._study = context.study
        self._goal = context.goal
        self._config = context.config
        self._most = self._config.trials or (math.inf if self._config.search_seconds else DEFAULT_TRIALS)
        self._running: dict[str, _Running] = {}
        self._interrupted = self._study.interrupted()
        self._failures = 0
        self._take_stock()

    def run(self) -> None:
        """Run trials until the budget is spent or a signal comes. Interrupted ones resume from their checkpoints."""
        backend = self._context.backend
        signals = self._context.signals
        interrupted = self._interrupted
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
                if not signals.received:
                    for trial in ended:
                        self._finish(self._running.pop(trial.name))
                for running in self._running.values():
                    self._stop_if_decided(running)
            else:
                return

    def _judge_interrupted(self) -> None:
        """Finish the interrupted trials that need no more training. Under a new target, every trial is interrupted."""
        for drawn in list(self._interrupted):
            running = self._follow(drawn)
            # This holds whatever the target is.
            if (note := drawn.user_attrs.get("note", "")).startswith(BELOW_MEDIAN):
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
        goal = self._goal
        leaders = self._leaders
        env_steps = self._report(running, curves)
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
        goal = self._goal
        run = running.run
        curves = running.reader.read()
        self._report(running, curves)
        if (outcome := goal.outcome(curves)) is not None and (run.finished or goal.is_reached(curves)):
            self._tell(running, TrialState.COMPLETE, outcome, "")
        elif running.stopped_because:
            self._tell(running, TrialState.PRUNED, None, running.stopped_because)
        elif not run.finished and RunFolder(run.folder).is_in_use:  # A killed search's job has left the queue first.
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
            unit = " s" if self._goal.sign < 0 else ""
            best = self._goal.sign * self._leaders[0].values[0]
            log.info(f"Trial {drawn.number}: {score_text(outcome)}{unit}. The best so far is {score_text(best)}{unit}.")
        else:
            log.info(
                f"Trial {drawn.number} " + (f"failed: {note}" if state is TrialState.FAIL else f"was pruned: {note}.")
            )
        self._failures = self._failures + 1 if state is TrialState.FAIL else 0
        if self._failures >= MOST_FAILURES_IN_A_ROW and not self._leaders:
            raise RunError(f"{self._failures} trials in a row failed, and none has a score. The last: {note}")


@dataclass
class Finalist:
    """A leading trial, with its runs on new seeds and the outcomes of those that have one."""

    number: int
    first_outcome: float
    settings: dict[str, Any]
    runs: list[Trial]
    outcomes: dict[Path, float] = field(default_factory=dict)  # The keys are the runs' folders.
    lost_seconds: float = 0.0  # The runs that did not reach the target took this long.

    @property
    def costs(self) -> list[float]:
        """The outcomes, which share the lost seconds. So a setting gains nothing by missing the target."""
        return [outcome + self.lost_seconds / len(self.outcomes) for outcome in self.outcomes.values()]

    @property
    def mean(self) -> float:
        return fmean(self.costs or [0])

    @property
    def interval(self) -> tuple[float, float]:
        return confidence_interval(self.costs)


def run_finalists(context: SearchContext) -> list[Finalist]:
    """Run each leader on the same new seeds. Return them best first: by their number of outcomes, then the mean.

    If the time runs out, only the seeds that all have ended count. Without one, the best trial is the only finalist.
    """
    study = context.study
    goal = context.goal
    config = context.config
    seeds = [context.first_seed + FIRST_SEED + index for index in range(config.num_seeds)]
    finalists = []
    for leader in study.leaders(config.finalists):
        flags = goal.flags | (settings := study.settings_of(leader))
        runs = [
            context.group.trial(f"finalists/{leader.number:04d}/seed={seed}", flags | {"seed": seed}) for seed in seeds
        ]
        finalists.append(Finalist(leader.number, goal.sign * leader.values[0], settings, runs))
    log.info(
        "Running trials %s again, on %d new seeds each", ", ".join(str(each.number) for each in finalists), len(seeds)
    )

    rounds = list(zip(*(each.runs for each in finalists), strict=True))  # Each round has the runs of one seed.
    readers = {run.name: CurveReader(RunFolder(run.folder).summaries) for runs in rounds for run in runs}
    cut_short = _train([run for runs in rounds for run in runs], readers, context)
    rounds = [runs for runs in rounds if not any(run.name in cut_short for run in runs)]
    if rounds:
        for index, finalist in enumerate(finalists):
            finalist.runs = [runs[index] for runs in rounds]
    else:
        finalists = finalists[:1]
        finalists[0].runs = [run for run in finalists[0].runs if run.name not in cut_short]
    if cut_short and not context.signals.received:
        log.info("The time was up when the finalists had all run on %d of those seeds.", len(rounds))
    for finalist in finalists:
        for run in finalist.runs:
            _judge(finalist, run, readers[run.name].read(), goal)
    return sorted(finalists, key=lambda each: (-len(each.outcomes), -goal.sign * each.mean))


def _judge(finalist: Finalist, run: Trial, curves: Curves, goal: Goal) -> None:
    outcome = goal.outcome(curves)
    if outcome is not None and (run.finished or goal.target is not None):
        finalist.outcomes[run.folder] = outcome
        return
    if goal.target is not None:
        finalist.lost_seconds += seconds_of(curves)
    if not run.finished:
        log.info("%s failed: %s", run.folder, run.last_words)


def _train(runs: list[Trial], readers: dict[str, CurveReader], context: SearchContext) -> set[str]:
    """Train the runs that have no outcome yet. Return the names of those that the time or a signal cut short."""
    backend = context.backend
    goal = context.goal

    def is_decided(run: Trial) -> bool:
        return run.finished or goal.is_reached(readers[run.name].read())

    undecided = {run.name: run for run in runs if not is_decided(run)}
    if undecided and context.seconds_left > 0:
        backend.submit(list(undecided.values()))
    while backend.pending and context.seconds_left > 0 and not context.signals.received:
        for run in backend.poll():
            if not context.signals.received:
                undecided.pop(run.name, None)
        for name in list(undecided):
            if goal.target is not None and goal.is_reached(readers[name].read()):
                backend.cancel(undecided.pop(name))
    backend.close()
    return {name for name, run in undecided.items() if not is_decided(run)}


def log_finalists(finalists: list[Finalist], goal: Goal) -> None:
    rows = [["Trial", "At first", "Mean", f"{CONFIDENCE:.0%} interval", "Runs", "Setting"]]
    for each in finalists:
        mean = score_text(each.mean) if each.outcomes else "-"
        runs = f"{len(each.outcomes)} of {len(each.runs)}"
        setting = " ".join(f"{name}={value}" for name, value in each.settings.items())
        rows.append(
            [str(each.number), score_text(each.first_outcome), mean, describe_interval(each.costs), runs, setting]
        )
    log.info("\n".join([f"\nThe finalists on new seeds, by {goal}:", *aligned_rows(rows)]))
