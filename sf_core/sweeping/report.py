"""Ranking run folders. Runs that differ only in their seed count as one setting."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from sf_core.config.flags import flags_of
from sf_core.config.resolve import TYPED_KEY
from sf_core.config.sections import LocationConfig, RecoveryConfig, SavingConfig, WandbConfig, training_flags
from sf_core.envs.registry import installed_options
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import read_saved
from sf_core.experiment.summaries import Point, read_curve
from sf_core.sweeping.plot import draw_settings

log = logging.getLogger(__name__)

IGNORED_FLAGS = {"seed", "restart_behavior", *flags_of(LocationConfig, RecoveryConfig, SavingConfig, WandbConfig)}


@dataclass(frozen=True)
class Run:
    """One run in a report: its flag values, the names of those that were typed, and its curve of the metric."""

    values: dict[str, Any]
    typed: set[str]
    curve: list[Point]


def report(places: Sequence[Path], metric: str, picture: Path) -> None:
    """Rank settings by the last value of `metric`, log a table for each env, and save a plot to `picture`.

    Each place is a run, or a folder with runs somewhere inside it.
    """
    by_env: dict[str, list[Run]] = defaultdict(list)
    folders = {run.path.resolve(): run for place in places for run in _runs_in(place)}
    for folder in folders.values():
        if curve := read_curve(folder.summaries, metric):
            run = _describe(folder, curve)
            by_env[str(run.values.get("env", "An unknown env"))].append(run)
        else:
            log.warning("%s has no curve %s, and is left out.", folder.path, metric)
    if not by_env:
        raise UsageError(f"No run has a curve {metric}. Give --metric a tag that TensorBoard shows for them.")

    panels = {env: _ranked_settings(runs) for env, runs in sorted(by_env.items())}
    for env, settings in panels.items():
        log.info("\n".join([f"\n{env}, by the last {metric} of each run:", *_table(settings)]))
    draw_settings(panels, metric, picture)
    log.info("\nSaved %s", picture)


def _runs_in(place: Path) -> list[RunFolder]:
    found = []
    for parent, inner, _ in os.walk(place.expanduser()):
        inner.sort()
        if (run := RunFolder(Path(parent))).is_run:
            found.append(run)
            inner.clear()
    if not found:
        raise UsageError(f"There is no run in {place}. Name run folders, or folders that hold some.")
    return found


def _describe(folder: RunFolder, curve: list[Point]) -> Run:
    """Read the flags that distinguish a run. Those that are sized for a machine count only if they were typed."""
    saved = read_saved(folder)
    typed = set(saved.get(TYPED_KEY, saved))
    flags = training_flags(*installed_options())
    counted = typed | {name for name, spec in flags.items() if spec.is_inherited}
    return Run({name: saved[name] for name in saved.keys() & counted - IGNORED_FLAGS}, typed, curve)


def _ranked_settings(runs: Sequence[Run]) -> dict[str, list[list[Point]]]:
    """Group the runs' curves by the flags in which they differ, best mean score first."""

    def groups(names: Sequence[str]) -> dict[str, list[list[Point]]]:
        curves = defaultdict(list)
        for run in runs:
            curves[" ".join(f"{name}={_shown(run.values.get(name))}" for name in names) or "all"].append(run.curve)
        return curves

    varied = sorted(name for name in {name for run in runs for name in run.values} if len(groups([name])) > 1)
    names = [name for name in varied if any(name in run.typed for run in runs)]
    for name in varied:  # most of the others merely follow from those
        names += [name] * (len(groups([*names, name])) > len(groups(names)))
    return dict(sorted(groups(names).items(), key=lambda item: -fmean(curve[-1].value for curve in item[1])))


def _shown(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, separators=(",", ":"))


def _table(settings: dict[str, list[list[Point]]]) -> Iterator[str]:
    rows = [["Rank", "Mean", "Deviation", "Lowest", "Highest", "Runs", "Frames", "Setting"]]
    for rank, (label, curves) in enumerate(settings.items(), 1):
        scores = [curve[-1].value for curve in curves]
        spread, frames = (
            f"{stdev(scores):.2f}" if len(scores) > 1 else "-",
            min(curve[-1].env_steps for curve in curves),
        )
        metrics = f"{fmean(scores):.2f}", spread, f"{min(scores):.2f}", f"{max(scores):.2f}"
        rows.append([str(rank), *metrics, str(len(scores)), f"{frames:,}", label])
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return ("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
