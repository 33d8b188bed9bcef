"""The plot of a search: the trials' outcomes in their order, and against each flag that was tuned."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from sf_core.atomic import writing
from sf_core.searching.goal import Goal
from sf_core.searching.space import Choices, Range
from sf_core.searching.study import Study
from sf_core.sweeping.plot import plain

COLUMNS = 3

Marks = list[tuple[list[tuple[FrozenTrial, float]], dict[str, Any]]]  # trials with their heights, and their style


def draw_trials(study: Study, goal: Goal, winner: int, path: Path) -> None:
    complete = [(each, goal.sign * each.values[0]) for each in study.trials if each.state is TrialState.COMPLETE]
    # A pruned trial has a last training score, but no time.
    cut = [each for each in study.trials if each.state is TrialState.PRUNED and goal.target is None]
    pruned = [(each, each.intermediate_values[each.last_step]) for each in cut if each.last_step is not None]
    marks: Marks = [
        (pruned, {"marker": "x", "color": "0.65", "s": 18, "label": "Pruned, at its last training score"}),
        (complete, {"color": "C0", "s": 22, "label": "Complete"}),
        (
            [pair for pair in complete if pair[0].number == winner],
            {"marker": "*", "color": "C3", "s": 140, "label": "Winner"},
        ),
    ]
    rows = math.ceil(len(study.space) / COLUMNS)
    figure = Figure(figsize=(10, 3.5 + 2.2 * rows), dpi=110, layout="constrained")
    grid = figure.add_gridspec(1 + rows, COLUMNS, height_ratios=[1.6] + [1] * rows)

    history = figure.add_subplot(grid[0, :])
    for pairs, style in (mark for mark in marks if mark[0]):
        history.scatter([each.number for each, _ in pairs], [height for _, height in pairs], **style)
    best = goal.sign * np.maximum.accumulate([each.values[0] for each, _ in complete])
    history.step([each.number for each, _ in complete], best, where="post", linewidth=1, label="Best so far")
    history.set(title=plain(f"Trials, by {goal}"), xlabel="Trial")
    history.xaxis.set_major_locator(MaxNLocator(integer=True))
    history.legend(fontsize="small")
    history.grid(alpha=0.3)
    for index, (name, dimension) in enumerate(study.space.items()):
        _draw_flag(
            figure.add_subplot(grid[1 + index // COLUMNS, index % COLUMNS], sharey=history), name, dimension, marks
        )
    with writing(path, "Make room on that disk.") as temporary:
        figure.savefig(temporary, format="png")


def _draw_flag(axes: Axes, name: str, dimension: Range | Choices, marks: Marks) -> None:
    for pairs, style in marks:
        params = [each.params[name] for each, _ in pairs]
        places = list(map(dimension.params.index, params)) if isinstance(dimension, Choices) else params
        axes.scatter(places, [height for _, height in pairs], **style)
    if isinstance(dimension, Choices):
        axes.set_xticks(range(len(dimension.params)), [plain(f"{param!s:.20}") for param in dimension.params])
        axes.set_xlim(-0.5, len(dimension.params) - 0.5)
    elif dimension.is_logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.set_xlabel(name)
    axes.grid(alpha=0.3)
