"""The second stage of a search. The best trial was probably lucky, so the leaders are run again on new seeds."""

import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sf_core.experiment.folder import RunFolder
from sf_core.experiment.intervals import CONFIDENCE, describe_interval
from sf_core.experiment.summaries import CurveReader
from sf_core.searching.goal import Goal
from sf_core.searching.trials import SearchContext
from sf_core.sweeping.report import aligned_rows
from sf_core.sweeping.trial import Trial

log = logging.getLogger(__name__)

FIRST_SEED = 500_000  # counted from that of the first trial


@dataclass(frozen=True)
class Finalist:
    """A leading trial, with the outcomes of those of its new runs that have one."""

    number: int
    first_outcome: float
    settings: dict[str, Any]
    runs: list[Trial]
    outcomes: dict[Path, float]  # by the run's folder


def run_finalists(context: SearchContext) -> list[Finalist]:
    """Run each leader on the same new seeds. Return them best first: by their number of outcomes, then the mean."""
    study, goal, config = context.study, context.goal, context.config
    seeds = [context.first_seed + FIRST_SEED + index for index in range(config.num_seeds)]
    finalists = []
    for leader in study.leaders(config.finalists):
        own = goal.flags | (settings := study.settings_of(leader))
        runs = [
            context.group.trial(f"finalists/{leader.number:04d}/seed={seed}", own | {"seed": seed}) for seed in seeds
        ]
        finalists.append(Finalist(leader.number, goal.sign * leader.values[0], settings, runs, {}))
    log.info(
        "Running trials %s again, on %d new seeds each", ", ".join(str(each.number) for each in finalists), len(seeds)
    )

    readers = {run.name: CurveReader(RunFolder(run.folder).summaries) for each in finalists for run in each.runs}
    _train([run for finalist in finalists for run in finalist.runs], readers, context)
    for finalist in finalists:
        for run in finalist.runs:
            outcome = goal.outcome(readers[run.name].read())
            if outcome is not None and (run.finished or goal.target is not None):
                finalist.outcomes[run.folder] = outcome
            elif not (run.finished or context.signals.received):
                log.warning("%s failed: %s", run.folder, run.last_words)
    return sorted(finalists, key=lambda each: (-len(each.outcomes), -goal.sign * fmean(each.outcomes.values() or [0])))


def _train(runs: list[Trial], readers: dict[str, CurveReader], context: SearchContext) -> None:
    backend, goal = context.backend, context.goal
    undecided = {run.name: run for run in runs if not (run.finished or goal.is_reached(readers[run.name].read()))}
    if undecided:
        backend.submit(list(undecided.values()))
    while backend.pending and not context.signals.received:
        for run in backend.poll():
            undecided.pop(run.name, None)
        for name in list(undecided) if goal.target is not None else ():
            if goal.is_reached(readers[name].read()):
                backend.cancel(undecided.pop(name))


def log_finalists(finalists: list[Finalist], goal: Goal) -> None:
    rows = [["Trial", "At first", "Mean", f"{CONFIDENCE:.0%} interval", "Runs", "Setting"]]
    for each in finalists:
        outcomes = list(each.outcomes.values())
        mean, runs = (
            f"{fmean(outcomes):.2f}" if each.outcomes else "-",
            f"{len(each.outcomes)} of {len(each.runs)}",
        )
        setting = " ".join(f"{name}={value}" for name, value in each.settings.items())
        rows.append([str(each.number), f"{each.first_outcome:.2f}", mean, describe_interval(outcomes), runs, setting])
    log.info("\n".join([f"\nThe finalists on new seeds, by {goal}:", *aligned_rows(rows)]))
