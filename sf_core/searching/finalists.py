"""The second stage of a search. The best trial was probably lucky, so the leaders are run again on new seeds."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from sf_core.experiment.folder import RunFolder
from sf_core.experiment.intervals import CONFIDENCE, confidence_interval, describe_interval
from sf_core.experiment.summaries import CurveReader, Curves
from sf_core.searching.goal import Goal, seconds_of
from sf_core.searching.trials import SearchContext
from sf_core.sweeping.report import aligned_rows
from sf_core.sweeping.trial import Trial

log = logging.getLogger(__name__)

FIRST_SEED = 500_000  # counted from that of the first trial


@dataclass
class Finalist:
    """A leading trial, with its runs on new seeds and the outcomes of those that have one."""

    number: int
    first_outcome: float
    settings: dict[str, Any]
    runs: list[Trial]
    outcomes: dict[Path, float] = field(default_factory=dict)  # by the run's folder
    lost_seconds: float = 0.0  # of the runs that did not reach the target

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
    study, goal, config = context.study, context.goal, context.config
    seeds = [context.first_seed + FIRST_SEED + index for index in range(config.num_seeds)]
    finalists = []
    for leader in study.leaders(config.finalists):
        own = goal.flags | (settings := study.settings_of(leader))
        runs = [
            context.group.trial(f"finalists/{leader.number:04d}/seed={seed}", own | {"seed": seed}) for seed in seeds
        ]
        finalists.append(Finalist(leader.number, goal.sign * leader.values[0], settings, runs))
    log.info(
        "Running trials %s again, on %d new seeds each", ", ".join(str(each.number) for each in finalists), len(seeds)
    )

    rounds = list(zip(*(each.runs for each in finalists), strict=True))  # the runs of each seed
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
    backend, goal = context.backend, context.goal

    def is_decided(run: Trial) -> bool:
        return run.finished or goal.is_reached(readers[run.name].read())

    undecided = {run.name: run for run in runs if not is_decided(run)}
    if undecided and context.seconds_left > 0:
        backend.submit(list(undecided.values()))
    while backend.pending and context.seconds_left > 0 and not context.signals.received:
        for run in backend.poll():
            if not context.signals.received:
                undecided.pop(run.name, None)
        for name in list(undecided) if goal.target is not None else ():
            if goal.is_reached(readers[name].read()):
                backend.cancel(undecided.pop(name))
    backend.close()
    return {name for name, run in undecided.items() if not is_decided(run)}


def log_finalists(finalists: list[Finalist], goal: Goal) -> None:
    rows = [["Trial", "At first", "Mean", f"{CONFIDENCE:.0%} interval", "Runs", "Setting"]]
    for each in finalists:
        mean = f"{each.mean:.2f}" if each.outcomes else "-"
        runs = f"{len(each.outcomes)} of {len(each.runs)}"
        setting = " ".join(f"{name}={value}" for name, value in each.settings.items())
        rows.append([str(each.number), f"{each.first_outcome:.2f}", mean, describe_interval(each.costs), runs, setting])
    log.info("\n".join([f"\nThe finalists on new seeds, by {goal}:", *aligned_rows(rows)]))
