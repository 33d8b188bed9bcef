"""The report's plot: each setting's mean curve, in a band that is its confidence interval."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sf_core.atomic import writing
from sf_core.experiment.intervals import CONFIDENCE, margin
from sf_core.experiment.summaries import Point

MOST_DRAWN = 10  # there are no more colours

Curves = Sequence[Sequence[Point]]


def draw_settings(panels: Mapping[str, Mapping[str, Curves]], metric: str, path: Path) -> None:
    """Save a plot with one panel per env. `panels` maps each env to its settings' curves, best setting first."""
    figure = Figure(figsize=(9, 4.5 * len(panels)), dpi=110, layout="constrained")
    for axes, (env, settings) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        bands = []
        for rank, (label, curves) in enumerate(itertools.islice(settings.items(), MOST_DRAWN), 1):
            frames, values = aligned(curves)
            values[~np.isfinite(values)] = np.nan  # which is drawn as a gap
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
        axes.set_ylim(axes.get_ylim())  # to the runs themselves, since the band of two seeds can be far wider
        for frames, mean, half, colour in bands:
            axes.fill_between(frames, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
        title = env + f", the best {MOST_DRAWN} of {len(settings)}" * (len(settings) > MOST_DRAWN)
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
    with writing(path, "Choose another --output.") as temporary:
        figure.savefig(temporary, format=path.suffix[1:])


def aligned(curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate curves over the range that all of them span. Return frames [points] and values [curves, points]."""
    end = min(curve[-1].env_steps for curve in curves)
    start = min(end, max(curve[0].env_steps for curve in curves))
    frames = np.unique(np.clip([point.env_steps for curve in curves for point in curve], start, end))
    return frames, np.array([np.interp(frames, points[:, 0], points[:, 1]) for points in map(np.array, curves)])


def plain(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read a formula."""
    return text.replace("$", r"\$")
