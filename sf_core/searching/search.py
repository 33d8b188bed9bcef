"""The `search` command: try settings, run the leaders again on new seeds, and write the winner as a config file."""

import json
import logging
import shlex
import signal
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from optuna.trial import TrialState

from sf_core.config.flags import build_section, flags_of
from sf_core.config.sections import NO_BUDGET, LocationConfig
from sf_core.config.sweep import SEARCH_SECTIONS, SearchConfig
from sf_core.envs.registry import is_label
from sf_core.errors import RunError
from sf_core.experiment.config_file import write_config_file
from sf_core.experiment.intervals import confidence_interval
from sf_core.searching.finalists import Finalist, log_finalists, run_finalists
from sf_core.searching.goal import POINTS, Goal
from sf_core.searching.plot import draw_trials
from sf_core.searching.result import SearchResult
from sf_core.searching.space import parse_space
from sf_core.searching.study import Study, open_study
from sf_core.searching.trials import SearchContext, TrialStage
from sf_core.stopping import StopSignals
from sf_core.sweeping.group import RunGroup
from sf_core.sweeping.trial import BUDGETS

log = logging.getLogger(__name__)

DEFAULT_FRAMES = 100_000  # of a trial, for an env with no budget of its own
WARM_UP_POINTS = POINTS // 4  # before a trial may be pruned
SEEDS_PER_SEARCH = 1_000_000  # so that none is among the small ones that a user goes on to choose
SLURM_LANES = 8  # more would leave the sampler few results to learn from


def run_search(typed: Mapping[str, Any], code: Mapping[str, Any]) -> SearchResult | signal.Signals:
    """Run or resume the search that the typed flags describe. Return its result, or the signal that stopped it."""
    group, config = RunGroup("search", SEARCH_SECTIONS, typed, code), build_section(SearchConfig, typed)
    seed = group.shared.pop("seed", None) or 0
    space = parse_space(config.search_space, group.flags, group.shared)
    untuned = group.settings_of(group.trial("untuned", {}))
    if not group.shared.keys() & BUDGETS:
        own = untuned.config.run.train_for_env_steps if untuned else NO_BUDGET
        group.shared["train_for_env_steps"] = DEFAULT_FRAMES if own == NO_BUDGET else own
    goal, first_seed = Goal.of(config, group.shared), (1 + seed) * SEEDS_PER_SEARCH
    warm_up = WARM_UP_POINTS * goal.flags["summary_every_env_steps"]

    with group.locked(), StopSignals() as signals, open_study(group.folder / "study.db", space, seed, warm_up) as study:
        terms = {
            name: value for name, value in group.shared.items() if group.flags[name].is_inherited or name in BUDGETS
        }
        terms |= {"search_space": repr(space), "metric": goal.training_tag, "target_score": goal.target, "seed": seed}
        study.check_same_search(json.loads(json.dumps(terms)))
        log.info(
            "Search in %s, with %d trials so far. It tunes %s, by %s.",
            group.folder,
            len(study.trials),
            ", ".join(space),
            goal,
        )
        if untuned and not config.search_space:
            study.start_with(untuned.config.flat())
        with group.backend(config.trials or SEEDS_PER_SEARCH, SLURM_LANES) as backend:
            context = SearchContext(config, group, goal, study, backend, signals, first_seed)
            TrialStage(context).run()
            finalists = run_finalists(context) if study.leaders(1) and not signals.received else []
        if signals.received:
            log.info("Stopped on %s. The same command carries on.", signals.received.name)
            return signals.received
        return _conclude(group, goal, study, finalists)


def _conclude(group: RunGroup, goal: Goal, study: Study, finalists: list[Finalist]) -> SearchResult:
    if not finalists:
        scores = [value for trial in study.trials for value in trial.intermediate_values.values()]
        if goal.target is not None and scores:
            raise RunError(f"No trial reached {goal.target:g}. The best was {max(scores):.2f}. Lower --target_score.")
        raise RunError(f"No trial has a score. The last one failed: {study.trials[-1].user_attrs.get('note')}")
    log_finalists(finalists, goal)
    winner, file, plot = finalists[0], group.folder / "best.toml", group.folder / "search.png"
    if not winner.outcomes:
        raise RunError("No finalist got a result on a new seed. Raise --trials or --num_seeds, and run this again.")

    stays = (name for name in group.shared if name not in flags_of(LocationConfig))
    fixed = {name: group.shared[name] for name in stays if not (name.endswith("env") and is_label(group.shared[name]))}
    mean = fmean(winner.outcomes)
    heading = (
        f"Trial {winner.number} of a search. Over {len(winner.outcomes)} new seeds, the mean of {goal} was {mean:.2f}."
    )
    write_config_file(file, group.as_json(fixed | winner.settings), heading)
    draw_trials(study, goal, winner.number, plot)
    log.info("\nSaved %s\nSaved %s. To use it, run: sample-forge train --config=%s", plot, file, shlex.quote(str(file)))

    states = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
    trials = [
        {"number": each.number, "state": states[each.state], "score": each.value and goal.sign * each.value}
        | {"note": each.user_attrs.get("note", ""), **study.settings_of(each)}
        for each in study.trials
        if each.state in states
    ]
    interval, run_dirs = confidence_interval(winner.outcomes), [run.folder for run in winner.runs]
    return SearchResult(winner.settings, file, mean, interval, winner.outcomes, run_dirs, plot, trials)
