"""Ranking run folders, and plotting their curves. Runs that differ only in their seed count as one setting."""

import itertools
import json
import logging
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter

from sf_core.config.flags import flags_of
from sf_core.config.sections import ConsoleConfig, LocationConfig, RecoveryConfig, SavingConfig, WandbConfig
from sf_core.envs.registry import family_of, is_label
from sf_core.envs.signature import short_hash
from sf_core.errors import UsageError
from sf_core.evaluation.scores import CONFIDENCE, describe_interval, margin
from sf_core.files import writing
from sf_core.results import score_text
from sf_core.settings.algorithms import training_flags
from sf_core.settings.identity import saved_identity
from sf_core.settings.loading import OF_THE_ORIGIN, read_saved
from sf_core.storage.folder import CODE_KEY, TYPED_KEY, RunFolder, find_runs
from sf_core.storage.summaries import CurveReader, Point, curve_or_failures, saved_score, tag_of

log = logging.getLogger(__name__)


_BOOKKEEPING = flags_of(LocationConfig, RecoveryConfig, SavingConfig, ConsoleConfig, WandbConfig)
IGNORED_FLAGS = {"seed", "restart_behavior", "next_stage", "score_episodes", *_BOOKKEEPING} - {
    "stats_avg",
    "summaries_use_frameskip",
}
LONGEST_VALUE = 200  # characters

MOST_DRAWN = 10  # There are no more colours.

SeedCurves = Sequence[Sequence[Point]]


@dataclass(frozen=True)
class Run:
    """One run in a report: its env, its flag values, the names of those that were typed, its curve and its score."""

    env: str
    values: dict[str, Any]
    typed: set[str]
    curve: list[Point]
    score: Point


def report(places: Sequence[Path], metric: str, picture: Path) -> None:
    """Rank settings by `metric`, log a table for each env, and save a plot to `picture`.

    Each place is a run, or a folder with runs somewhere inside it.
    """
    runs = {folder: CurveReader(folder.summaries).read() for folder in find_runs(places)}
    tag = next((each for each in (metric, tag_of(metric)) if any(each in curves for curves in runs.values())), "")
    by_title: dict[str, list[Run]] = defaultdict(list)
    for folder, curves in runs.items():
        curve = curve_or_failures(curves, tag)
        score = saved_score(curves, metric)
        if not (curve or score):
            log.warning("%s has no curve %s, and is left out.", folder.path, metric)
            continue
        last = score or curve[-1]
        run = _describe(folder, curve or [last], last)
        # A training curve trails its agent, so runs without a score are not ranked beside those that have one.
        basis = f"the {metric} of each saved agent" if score else f"the last {tag} of each run"
        by_title[f"{run.env}, by {basis}"].append(run)
    if not by_title:
        raise UsageError(f"No run has a curve {metric}. Give --metric a tag that TensorBoard shows for them.")

    panels = {title: _ranked_settings(group) for title, group in sorted(by_title.items())}
    for title, settings in panels.items():
        log.info("\n".join([f"\n{title}:", *_table(settings)]))
    drawn = {
        title: {label: [run.curve for run in group] for label, group in settings.items()}
        for title, settings in panels.items()
    }
    draw_settings(drawn, tag or metric, picture)
    log.info("\nSaved %s", picture)


def _describe(folder: RunFolder, curve: list[Point], score: Point) -> Run:
    """Read what distinguishes a run. Flags that are sized for a machine count only if they were typed."""
    saved = read_saved(folder)
    env = str(saved.get("env", "An unknown env"))
    typed = set(saved.get(TYPED_KEY, saved))
    flags = [spec for spec in training_flags(family_of(env).options).values() if spec.is_inherited]
    values = {spec.name: saved.get(spec.name, spec.default) for spec in flags}
    values |= {name: saved[name] for name in typed & saved.keys()}
    values |= {name: saved.get(name) or "" for name in OF_THE_ORIGIN}
    code = dict(saved[CODE_KEY]) if isinstance(saved.get(CODE_KEY), dict) else {}
    if env_code := saved_identity(saved).get("env_code"):
        code["env_code"] = env_code
    if is_label(env):
        env, _, code["env"] = str(code.get("env") or f"{env} ").rpartition(" ")
        values["env"] = env
    code = {f"your_{part}": signature for part, signature in code.items()}
    return Run(
        env, {name: values[name] for name in values.keys() - IGNORED_FLAGS} | code, typed | code.keys(), curve, score
    )


def _ranked_settings(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group the runs by the flags in which they differ, best mean score first, and any that is not a number last."""

    def groups(names: Sequence[str]) -> dict[str, list[Run]]:
        grouped = defaultdict(list)
        for run in runs:
            grouped[" ".join(f"{name}={_shown(run.values.get(name))}" for name in names) or "all"].append(run)
        return grouped

    varied = sorted(name for name in {name for run in runs for name in run.values} if len(groups([name])) > 1)
    names = [name for name in varied if any(name in run.typed for run in runs)]
    for name in varied:  # Most of the others merely follow from those.
        if len(groups([*names, name])) > len(groups(names)):
            names.append(name)
    return dict(sorted(groups(names).items(), key=lambda item: -fmean(_scores(item[1]) or [-math.inf])))


def _shown(value: object) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}... {short_hash(text)}"


def _scores(runs: Sequence[Run]) -> list[float]:
    """Return the runs' scores, or none if any is not finite, since the rest would flatter their setting."""
    scores = [run.score.value for run in runs]
    return scores if all(map(math.isfinite, scores)) else []


def _table(settings: dict[str, list[Run]]) -> Iterator[str]:
    rows = [
        ["Rank", "Mean", "Deviation", "Lowest", "Highest", "Runs", "Frames", f"{CONFIDENCE:.0%} interval", "Setting"]
    ]
    for rank, (label, runs) in enumerate(settings.items(), 1):
        scores = _scores(runs)
        frames = min(run.score.env_steps for run in runs)
        spread = score_text(stdev(scores)) if len(scores) > 1 else "-"
        metrics = (
            [score_text(fmean(scores)), spread, score_text(min(scores)), score_text(max(scores))]
            if scores
            else ["nan", *"---"]
        )
        interval = describe_interval(scores)
        rows.append([str(rank), *metrics, str(len(runs)), f"{frames:,}", interval, label])
    return aligned_rows(rows)


def aligned_rows(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Format a table, with every column but the last aligned to the right."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    return ("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)


def draw_settings(panels: Mapping[str, Mapping[str, SeedCurves]], metric: str, path: Path) -> None:
    """Save a plot with one panel per env. `panels` maps each env to its settings' curves, best setting first."""
    figure = Figure(figsize=(9, 4.5 * len(panels)), dpi=110)
    for axes, (env, settings) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        bands = []
        for rank, (label, curves) in enumerate(itertools.islice(settings.items(), MOST_DRAWN), 1):
            frames, values = aligned(curves)
            values[~np.isfinite(values)] = np.nan  # Matplotlib draws NaN as a gap.
            (line,) = axes.plot(
                frames,
                values.mean(0),
                marker="o",
                markevery=[-1],
                label=plain(f"{rank}. {textwrap.shorten(label, 110, placeholder=' ...')}"),
            )
            if len(values) > 1 and np.isfinite(values).all():
                bands.append((frames, values.mean(0), margin(values), line.get_color()))
                axes.update_datalim([(frames[0], values.min()), (frames[0], values.max())])
        # The axis fits the runs themselves, since the band of two seeds can be far wider.
        axes.set_ylim(axes.get_ylim())
        for frames, mean, half, colour in bands:
            axes.fill_between(frames, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
        title = f"{env}, the best {MOST_DRAWN} of {len(settings)}" if len(settings) > MOST_DRAWN else env
        axes.set(title=plain(title), xlabel="Frames", ylabel=plain(metric), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.14),
            fontsize="small",
            title=f"Mean over seeds, and its {CONFIDENCE:.0%} confidence interval",
            title_fontsize="small",
        )
    # A figure that keeps its layout engine is drawn twice when it is saved.
    ConstrainedLayoutEngine().execute(figure)
    # A long, noisy line is drawn several times sooner in pieces.
    with rc_context({"agg.path.chunksize": 500}), writing(path, "Choose another --output.") as temporary:
        figure.savefig(temporary, format=path.suffix[1:])


def aligned(curves: SeedCurves) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate curves over the range that all of them span. Return frames [points] and values [curves, points]."""
    end = min(curve[-1].env_steps for curve in curves)
    start = min(end, max(curve[0].env_steps for curve in curves))
    columns = [np.array([*zip(*curve, strict=True)]) for curve in curves]
    frames = np.unique(np.concatenate([each[0] for each in columns]).clip(start, end))
    return frames, np.array([np.interp(frames, *each[:2]) for each in columns])


def plain(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read a formula."""
    return text.replace("$", r"\$")
