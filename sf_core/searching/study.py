"""The Optuna study of a search."""

import contextlib
import copy
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sf_core.config.resolve import with_native_renamed
from sf_core.errors import UsageError
from sf_core.searching.space import Space
from sf_core.searching.study_file import StudyFile

NAME = "search"
RANDOM_TRIALS = 8  # before the sampler models the scores
UNPRUNED_TRIALS = 5
TARGET = "--target_score"


class Study:
    """Proposes settings by TPE, and prunes by the median rule. Its values are such that higher is better."""

    def __init__(self, file: StudyFile, space: Space, seed: int, warm_up: int) -> None:
        self.space, self._file, self._storage, self._seed = space, file, file.storage, seed
        self._pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, warm_up, n_min_trials=3)
        self._study = self._load_or_create()
        self._first_params: dict[str, Any] = {}
        self._began = time.monotonic() - self._study.user_attrs.get("seconds", 0.0)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    @property
    def tried(self) -> list[FrozenTrial]:
        """The trials that have begun under the present terms. Any before them all failed."""
        first = self._study.user_attrs.get("first_trial", 0)
        return [trial for trial in self.trials[first:] if trial.state is not TrialState.WAITING]

    @property
    def seconds(self) -> float:
        """The wall-clock time of this search, its earlier starts included."""
        return time.monotonic() - self._began

    def save(self) -> None:
        self._study.set_user_attr("seconds", self.seconds)
        self._file.save()

    def adopt_terms(self, terms: Mapping[str, Any], score_tag: str) -> None:
        """Go on under these terms, or refuse if the trials so far could not be compared with new ones.

        Another target is accepted, since the trials' curves say when they reached it.
        """
        stored = self._study.user_attrs
        before, tag_before = with_native_renamed(stored.get("terms", terms), "--"), stored.get("score_tag", score_tag)
        changes = {
            name: (before.get(name), terms.get(name))
            for name in sorted(before.keys() | terms.keys())
            if before.get(name) != terms.get(name)
        }
        has_new_target = TARGET in changes and terms[TARGET] is not None
        if tag_before != score_tag and not has_new_target:
            changes.setdefault("--metric", (tag_before, score_tag))
        has_scores = any(trial.state is not TrialState.FAIL for trial in self.trials)
        for name, values in changes.items():
            if name == "--search_space" or (has_scores and not (name == TARGET and has_new_target)):
                old, new = ("the default" if value is None else value for value in values)
                raise UsageError(f"This search began with {name} at {old}, not {new}. Choose another --experiment.")
        if changes and not has_scores:
            self._study.set_user_attr("first_trial", len(self.trials))
        elif has_new_target:
            self._reopen_trials()
        self._study.set_user_attr("terms", dict(terms))
        self._study.set_user_attr("score_tag", score_tag)
        self.save()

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
        earlier = [copy.copy(each) for each in self.tried]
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
        trial = self._drawn(self._study.ask())
        self.save()
        return trial

    def tell(self, trial: optuna.Trial, state: TrialState, value: float | None, note: str) -> None:
        trial.set_user_attr("note", note)
        self._study.tell(trial, value, state)
        self.save()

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

    def _load_or_create(self) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage, study_name=NAME, direction="maximize", pruner=self._pruner, load_if_exists=True
        )

    def _reopen_trials(self) -> None:
        """Make the complete and the pruned trials count as interrupted, so that they are judged again.

        Optuna never changes a finished trial, so the study is built anew.
        """
        trials, attributes = self._study.get_trials(), self._study.user_attrs
        for trial in trials:
            if trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
                trial.state, trial.values, trial.datetime_complete = TrialState.RUNNING, None, None
        optuna.delete_study(study_name=NAME, storage=self._storage)
        self._study = self._load_or_create()
        self._study.add_trials(trials)
        for name, value in attributes.items():
            self._study.set_user_attr(name, value)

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
        file = stack.enter_context(contextlib.closing(StudyFile(path)))
        study = Study(file, space, seed, warm_up)
        stack.callback(study.save)
        yield study
