"""The Optuna study of a search. Only the search's own process writes it, so SQLite is never contended."""

import contextlib
import copy
import sqlite3
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DatabaseError

from sf_core.errors import UsageError
from sf_core.searching.space import Space

NAME = "search"
RANDOM_TRIALS = 8  # before the sampler models the scores
UNPRUNED_TRIALS = 5


class Study:
    """Proposes settings by TPE, and prunes by the median rule. Its values are such that higher is better."""

    def __init__(self, storage: optuna.storages.RDBStorage, space: Space, seed: int, warm_up: int) -> None:
        self.space, self._storage, self._seed = space, storage, seed
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, warm_up, n_min_trials=3)
        self._study = optuna.create_study(
            storage=storage, study_name=NAME, direction="maximize", pruner=pruner, load_if_exists=True
        )
        self._first_params: dict[str, Any] = {}
        self._began = time.monotonic() - self._study.user_attrs.get("seconds", 0.0)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    @property
    def seconds(self) -> float:
        """The wall-clock time of this search, its earlier starts included."""
        return time.monotonic() - self._began

    def save_seconds(self) -> None:
        self._study.set_user_attr("seconds", self.seconds)

    def check_same_search(self, terms: Mapping[str, Any]) -> None:
        """Refuse to go on under other terms than the trials that have a score were run with."""
        before = self._study.user_attrs.get("terms", terms)
        has_scores = any(trial.state is not TrialState.FAIL for trial in self.trials)
        for name in sorted(before.keys() | terms.keys()):
            if before.get(name) != terms.get(name) and (has_scores or name == "--search_space"):
                old, new = (each.get(name, "the default") for each in (before, terms))
                raise UsageError(f"This search began with {name} at {old}, not {new}. Choose another --experiment.")
        self._study.set_user_attr("terms", dict(terms))

    def start_with(self, values: Mapping[str, Any]) -> None:
        """Have a new study's first trial take these values, or the nearest that are in a range."""
        params = {name: dimension.to_param(values[name]) for name, dimension in self.space.items()}
        self._first_params = {name: param for name, param in params.items() if param is not None}

    def interrupted(self) -> list[optuna.Trial]:
        """Return the trials that were running when the search last stopped."""
        study = self._storage.get_study_id_from_name(NAME)
        running = (each.number for each in self.trials if each.state is TrialState.RUNNING)
        ids = (self._storage.get_trial_id_from_study_id_trial_number(study, number) for number in running)
        return [self._drawn(optuna.Trial(self._study, each)) for each in ids]

    def ask(self) -> optuna.Trial:
        """Start a trial.

        Its settings are drawn in a copy of the study, in which failed trials count as the worst. TPE would ignore them,
        take their settings for unexplored, and propose those again and again.
        """
        earlier = [copy.copy(each) for each in self.trials if each.state is not TrialState.WAITING]
        for failed in (each for each in earlier if each.state is TrialState.FAIL):
            failed.state, failed.intermediate_values = TrialState.PRUNED, {}
        with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls these options experimental
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS,
                seed=(self._seed * 1_000_003 + len(earlier)) % 2**32,
                multivariate=True,
                constant_liar=True,  # keeps trials that run side by side apart
            )
        scratch = optuna.create_study(direction="maximize", sampler=sampler)
        scratch.add_trials(earlier)
        if not earlier:
            scratch.enqueue_trial(self._first_params)
        self._study.enqueue_trial(self._drawn(scratch.ask()).params)
        return self._drawn(self._study.ask())

    def tell(self, trial: optuna.Trial, state: TrialState, value: float | None, note: str) -> None:
        trial.set_user_attr("note", note)
        self._study.tell(trial, value, state)
        self.save_seconds()

    def settings_of(self, trial: optuna.Trial | FrozenTrial) -> dict[str, Any]:
        """Return the flags that a trial has drawn."""
        return {name: self.space[name].from_param(param) for name, param in sorted(trial.params.items())}

    def leaders(self, count: int) -> list[FrozenTrial]:
        """Return up to `count` of the best complete trials, no two of them with the same settings.

        Where many reach the highest score that there is, those that rose soonest lead.
        """
        complete = [trial for trial in self.trials if trial.state is TrialState.COMPLETE]
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(
            complete, key=lambda each: (-each.values[0], -fmean(each.intermediate_values.values() or [0]))
        ):
            distinct.setdefault(repr(self.settings_of(trial)), trial)
        return list(distinct.values())[:count]

    def _drawn(self, trial: optuna.Trial) -> optuna.Trial:
        for name, dimension in self.space.items():
            dimension.suggest(name, trial)  # a value that was drawn before stays
        return trial


@contextlib.contextmanager
def open_study(path: Path, space: Space, seed: int, warm_up: int) -> Iterator[Study]:
    """Open or create the study in an SQLite file. No trial is pruned in its first `warm_up` frames."""
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:  # a URL could not hold every path
            storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: sqlite3.connect(path)})
        except DatabaseError as error:
            raise UsageError(f"{path} cannot be opened: {error.orig}. Choose another --experiment.") from None
        stack.callback(storage.engine.dispose)
        stack.callback(storage.remove_session)
        study = Study(storage, space, seed, warm_up)
        stack.callback(study.save_seconds)
        yield study
