"""The `search` command: try settings, run the leaders again on new seeds, and write and plot the result."""

import itertools
import json
import logging
import math
import shlex
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from sf_core.config.commands import SEARCH_SECTIONS, SearchConfig
from sf_core.config.flags import build_section, flags_of
from sf_core.config.sections import NO_BUDGET, LocationConfig, RecoveryConfig, WandbConfig
from sf_core.envs.registry import is_label, name_of
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.files import writing
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.spawning import fork_server
from sf_core.results import SearchResult, score_text
from sf_core.settings.config_file import write_config_file
from sf_core.settings.loading import Settings
from sf_core.stopping import Interrupted, StopSignals
from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import CurveReader
from sf_core.tuning.group import RunGroup
from sf_core.tuning.report import plain
from sf_core.tuning.stages import POINTS, Finalist, Goal, SearchContext, TrialStage, log_finalists, run_finalists
from sf_core.tuning.study import Choices, Range, Space, Study, including, open_study, parse_space
from sf_core.tuning.trial import BUDGETS, Trial
from sf_core.workers.env_probe import EnvProbe

log = logging.getLogger(__name__)


DEFAULT_FRAMES = 100_000  # A trial has this budget if the env has none of its own.
WARM_UP_POINTS = POINTS // 4  # No trial is pruned before this many points.
SEEDS_PER_SEARCH = 1_000_000  # So no trial's seed is among the small ones that a user goes on to choose.
SLURM_LANES = 8  # More would leave the sampler few results to learn from.
# A search may be resumed with other values of these.
MAY_CHANGE = flags_of(LocationConfig, RecoveryConfig, WandbConfig).keys()
STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
SMALL_ENV = EnvSpec(spaces.Box(-1, 1), spaces.Discrete(2))

COLUMNS = 3

# Each item is some trials with their heights, and their style.
Marks = list[tuple[list[tuple[FrozenTrial, float]], dict[str, Any]]]


def run_search(typed: Mapping[str, Any], code: Mapping[str, Any]) -> SearchResult | signal.Signals:
    """Run or resume the search that the typed flags describe. Return its result, or the signal that stopped it."""
    group = RunGroup("search", SEARCH_SECTIONS, typed, code)
    config = build_section(SearchConfig, typed)
    seed = group.shared.pop("seed", None) or 0
    space = parse_space(config.search_space, group.flags, group.shared)
    untuned = _checked_settings(group, space)
    if not group.shared.keys() & BUDGETS:
        budget = untuned.config.run.train_for_env_steps if untuned else NO_BUDGET
        group.shared["train_for_env_steps"] = DEFAULT_FRAMES if budget == NO_BUDGET else budget
        untuned = _checked_settings(group, space)  # The defaults depend on the budget.
    # The env is not tried here, so these are the defaults of one that observes a short vector.
    defaults = untuned.for_env(SMALL_ENV).config.flat() if untuned and not config.search_space else {}
    space = including(space, defaults)
    goal = Goal.of(config, group.shared)
    first_seed = (1 + seed) * SEEDS_PER_SEARCH
    warm_up = WARM_UP_POINTS * goal.flags["summary_every_env_steps"]

    with group.locked(), StopSignals() as signals, open_study(group.folder / "study.db", space, seed, warm_up) as study:
        terms = {f"--{name}": value for name, value in group.shared.items() if name not in MAY_CHANGE}
        own_terms = {
            "search_space": repr(space),
            "metric": goal.training_tag,
            "target_score": goal.target,
            "seed": seed,
        }
        terms |= {f"--{name}": value for name, value in own_terms.items()}
        try:
            terms |= _describe_code(code, untuned, signals)
        except Interrupted:
            return signals.received or signal.SIGINT
        study.adopt_terms(json.loads(json.dumps(terms)), goal.final_tag)
        log.info(
            "Search in %s, with %d trials so far. It tunes %s, by %s.",
            group.folder,
            len(study.trials),
            ", ".join(space),
            goal,
        )
        if defaults:
            study.start_with(defaults)
        with group.backend(config.trials or SEEDS_PER_SEARCH, SLURM_LANES, _examples(group, space), signals) as backend:
            context = SearchContext(config, group, goal, study, backend, signals, first_seed)
            TrialStage(context).run()
            finalists = run_finalists(context) if study.leaders(1) and not signals.received else []
        if signals.received:
            log.info("Stopped on %s. The same command carries on.", signals.received.name)
            return signals.received
        return _conclude(context, finalists)


def _examples(group: RunGroup, space: Space) -> Iterator[Trial]:
    """Yield a trial with every tuned flag at its default, and then some from the corners of the space."""
    corners = itertools.product(*(dimension.examples for dimension in space.values()))
    for values in ({}, *(dict(zip(space, each, strict=True)) for each in itertools.islice(corners, 64))):
        yield group.trial("untuned", values)


def _checked_settings(group: RunGroup, space: Space) -> Settings | None:
    """Return the settings with every tuned flag at its default or, if that is invalid, at some value of the space."""
    errors = []
    for trial in _examples(group, space):
        try:
            return group.settings_of(trial)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _describe_code(code: Mapping[str, Any], settings: Settings | None, signals: StopSignals) -> dict[str, str]:
    """Name the user's code, so that no search of another env or model is taken for this one."""
    terms = {f"your {name}": name_of(each) for name, each in code.items() if callable(each)}
    if settings and "your env" in terms:
        config = settings.config
        make_env = CloudpickledEnvFactory(settings.env_factory(code["env"]))
        probe = EnvProbe(config.model, False, config.recovery.heartbeat_reporting_interval, signals, "cpu")
        with fork_server():
            terms["your env"] = probe.spec_of(make_env).signature
    return terms


def _why_no_trial_counts(context: SearchContext) -> str:
    """Say why no trial is complete, and what would help."""
    goal = context.goal
    trials = context.study.tried
    if context.seconds_left <= 0 and (not trials or any(each.state is TrialState.RUNNING for each in trials)):
        return (
            f"The {context.config.search_seconds:g} s of --search_seconds were up before any trial had a result. "
            "Raise it to carry on, or give the trials a smaller budget under another --experiment."
        )
    if goal.target is None or all(each.state is TrialState.FAIL for each in trials):
        return f"No trial has a score. The last one failed: {trials[-1].user_attrs.get('note')}"
    readers = (CurveReader(RunFolder(context.run_of(each).folder).summaries) for each in trials)
    if scores := [point.value for reader in readers for point in goal.settled_curve(reader.read())]:
        return f"No trial reached {goal.target:g}. The best was {score_text(max(scores))}. Lower --target_score."
    return (
        f"No trial ended the {goal.flags['stats_avg']} episodes whose mean must reach the target. "
        "Give the trials a larger budget under another --experiment."
    )


def _check_winner(winner: Finalist, goal: Goal) -> None:
    """Refuse a winner whose mean would hide a run that has no result."""
    lacking = [run for run in winner.runs if run.folder not in winner.outcomes]
    if not lacking or (goal.target is not None and winner.outcomes):
        return
    run = lacking[0]
    if goal.target is not None and run.finished:
        raise RunError(f"No finalist reached {goal.target:g} on a new seed. Lower --target_score, or raise --trials.")
    cause = f"It has no finite {goal.final_tag}." if run.finished else run.last_words
    raise RunError(
        f"No finalist has a result on every new seed. Run this again, or raise --finalists. In {run.folder}: {cause}"
    )


def _conclude(context: SearchContext, finalists: list[Finalist]) -> SearchResult:
    group = context.group
    goal = context.goal
    study = context.study
    if not finalists:
        raise RunError(_why_no_trial_counts(context))
    winner = finalists[0]
    file = group.folder / "best.toml"
    plot = group.folder / "search.png"
    if winner.runs:
        log_finalists(finalists, goal)
        _check_winner(winner, goal)
        evidence = f"Over {len(winner.runs)} new seeds, the mean of {goal} was {score_text(winner.mean)}."
    else:
        winner.outcomes = {context.run_of(study.trials[winner.number]).folder: winner.first_outcome}
        evidence = f"There was no time for a new seed. On its own, {goal} was {score_text(winner.mean)}."
        log.info("Trial %d is the best. %s Raise --search_seconds to check it.", winner.number, evidence)

    left_out = {
        *flags_of(LocationConfig),
        *(name for name in ("env", "eval_env") if is_label(group.shared.get(name, ""))),
    }
    fixed = {name: value for name, value in group.shared.items() if name not in left_out}
    heading = f"Trial {winner.number} of a search. {evidence}"
    write_config_file(file, group.as_json(fixed | winner.settings), heading)
    draw_trials(study, goal, winner.number, plot)
    log.info("\nSaved %s\nSaved %s. To use it, run: sample-forge train --config=%s", plot, file, shlex.quote(str(file)))

    trials = []
    for each in (each for each in study.trials if each.state in STATES):
        score = goal.sign * each.values[0] if each.state is TrialState.COMPLETE else None
        about = {
            "number": each.number,
            "state": STATES[each.state],
            "score": score,
            "note": each.user_attrs.get("note"),
        }
        trials.append(about | study.settings_of(each))
    scores = list(winner.outcomes.values())
    run_dirs = list(winner.outcomes)
    return SearchResult(winner.settings, file, winner.mean, winner.interval, scores, run_dirs, plot, trials)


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
