"""The Optuna study of a search: the space of each flag that is tuned, the trials so far, and their file."""

import contextlib
import copy
import json
import sqlite3
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DatabaseError
from sqlalchemy.pool import StaticPool

from sf_core.config.flags import Flag, check_known_flags
from sf_core.errors import UsageError
from sf_core.files import writing
from sf_core.settings.algorithms import algorithm_in
from sf_core.settings.upgrade import upgraded_flags
from sf_core.tuning.sweep import parse_choices
from sf_core.tuning.trial import BUDGETS

SET_BY_THE_SEARCH = {"env", "experiment", "train_dir", "restart_behavior", "seed", "summary_every_env_steps", *BUDGETS}
LOG_SCALE_RATIO = 10

LOAD_SECONDS = 10.0
SAVE_SECONDS = 1.0  # Both are the longest waits for another program's lock.

NAME = "search"
RANDOM_TRIALS = 8  # The sampler models the scores only after this many.
UNPRUNED_TRIALS = 5
TARGET = "--target_score"


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, which are whole if those are."""

    low: Any
    high: Any

    @property
    def examples(self) -> list[Any]:
        return [self.low, self.high]

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= LOG_SCALE_RATIO * self.low

    @property
    def distribution(self) -> BaseDistribution:
        kind = IntDistribution if isinstance(self.low, int) else FloatDistribution
        return kind(self.low, self.high, log=self.is_logarithmic)

    def to_param(self, value: Any) -> Any:
        return min(max(value, self.low), self.high)

    def from_param(self, param: Any) -> Any:
        """Round to three digits of the range's own scale, so that the config file is easy to read."""
        if isinstance(self.low, int):
            return param
        digits = 3 + (
            0 if self.is_logarithmic else len(str(int(max(self.high, -self.low) / (self.high - self.low)))) - 1
        )
        return min(max(float(f"{param:.{digits}g}"), self.low), self.high)


@dataclass(frozen=True)
class Choices:
    """A list of values. Optuna holds only scalars, so any other is given to it as JSON."""

    values: list[Any]

    @property
    def examples(self) -> list[Any]:
        return self.values

    @property
    def params(self) -> list[Any]:
        return [json.dumps(value) if isinstance(value, tuple | dict) else value for value in self.values]

    @property
    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(self.params)

    def to_param(self, value: Any) -> Any:
        return self.params[self.values.index(value)] if value in self.values else None

    def from_param(self, param: Any) -> Any:
        return self.values[self.params.index(param)]


Space = dict[str, Range | Choices]


def parse_space(written: Mapping[str, Any] | None, flags: Mapping[str, Flag], fixed: Mapping[str, Any]) -> Space:
    """Read --search_space. Without one, take the algorithm's built-in space less the flags that are `fixed`."""
    built_in = algorithm_in(fixed).search_space
    written = written or {name: values for name, values in built_in.items() if name not in fixed}
    if not written:
        raise UsageError("Every flag that is tuned by default is given a value. Leave some out, or add --search_space.")
    check_known_flags(written, flags)
    if name := min(written.keys() & SET_BY_THE_SEARCH, default=None):
        raise UsageError(f"--search_space cannot vary {name}, or the trials could not be compared. Leave it out.")
    if name := min(written.keys() & fixed.keys(), default=None):
        raise UsageError(f"--{name} is given one value and is also in --search_space. Leave out one of them.")
    return {name: _dimension(flags[name], values) for name, values in sorted(written.items())}


def including(space: Space, values: Mapping[str, Any]) -> Space:
    """Return the space with each of the flags' `values` among its choices."""
    return {
        name: Choices([*dimension.values, values[name]])
        if isinstance(dimension, Choices) and name in values and values[name] not in dimension.values
        else dimension
        for name, dimension in space.items()
    }


def _dimension(flag: Flag, written: object) -> Range | Choices:
    is_number = flag.type in (int, float) or get_args(flag.type) in ((int, type(None)), (float, type(None)))
    if not (is_number and isinstance(written, str) and ":" in written):
        return Choices(parse_choices(flag, written, "search_space"))
    low, high = (flag.parse(end.strip()) for end in written.split(":", 1))
    if None in (low, high) or low >= high:
        raise UsageError(f"--search_space gives {flag.name} the range {written}. Write LOW:HIGH, the lower first.")
    return Range(low, high)


class StudyFile:
    """An Optuna storage that is read from `path`, if that exists, and written to it whole by `save`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory = sqlite3.connect(":memory:")
        try:
            if path.exists():
                with contextlib.closing(sqlite3.connect(path, LOAD_SECONDS)) as disk:
                    disk.backup(self._memory, progress=_stop_if_locked)
            engine = {"creator": lambda: self._memory, "poolclass": StaticPool}
            self.storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=engine)
        except (sqlite3.Error, DatabaseError) as error:
            self._memory.close()
            advice = (
                "Close the program that writes to it" if isinstance(error, _Locked) else "Choose another --experiment"
            )
            raise UsageError(f"{path} cannot be opened: {getattr(error, 'orig', error)}. {advice}.") from None

    def save(self) -> None:
        """Write in place, which programs that have the file open then see. Failing that, put a new file there."""
        try:
            with contextlib.closing(sqlite3.connect(self._path, SAVE_SECONDS)) as disk:
                self._memory.backup(disk, progress=_stop_if_locked)
        except sqlite3.Error:
            with writing(self._path, "Make room on that disk.") as temporary:
                temporary.write_bytes(self._memory.serialize())
            # SQLite would apply the old file's journal to the new one.
            Path(f"{self._path}-journal").unlink(missing_ok=True)

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()


class _Locked(sqlite3.Error):
    """Another program holds a lock on the file."""


def _stop_if_locked(status: int, *_: int) -> None:
    """End a copy that has waited in vain for a lock, which Python would retry for ever."""
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        raise _Locked("it is locked")


class Study:
    """Proposes settings by TPE, and prunes by the median rule. Its values are such that higher is better."""

    def __init__(self, file: StudyFile, space: Space, seed: int, warm_up: int) -> None:
        self.space = space
        self._file = file
        self._storage = file.storage
        self._seed = seed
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
        before = upgraded_flags(stored.get("terms", terms), "--")
        tag_before = stored.get("score_tag", score_tag)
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
        return [optuna.Trial(self._study, each) for each in ids]

    def ask(self) -> optuna.Trial:
        """Start a trial.

        Its settings are drawn in a copy of the study, in which failed trials count as the worst. TPE would ignore them,
        take their settings for unexplored, and propose those again and again.
        """
        earlier = [copy.copy(each) for each in self.tried]
        for failed in (each for each in earlier if each.state is TrialState.FAIL):
            failed.state = TrialState.PRUNED
            failed.intermediate_values = {}
        with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls these options experimental
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS,
                seed=(self._seed * 1_000_003 + len(earlier)) % 2**32,
                multivariate=True,
                constant_liar=True,  # This keeps trials apart that run side by side.
            )
        scratch = optuna.create_study(direction="maximize", sampler=sampler)
        scratch.add_trials(earlier)
        if not earlier:
            scratch.enqueue_trial(self._first_params)
        distributions = {name: dimension.distribution for name, dimension in self.space.items()}
        self._study.enqueue_trial(scratch.ask(distributions).params)
        trial = self._study.ask(distributions)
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
        trials = self._study.get_trials()
        attributes = self._study.user_attrs
        for trial in trials:
            if trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
                trial.state = TrialState.RUNNING
                trial.values = None
                trial.datetime_complete = None
        optuna.delete_study(study_name=NAME, storage=self._storage)
        self._study = self._load_or_create()
        self._study.add_trials(trials)
        for name, value in attributes.items():
            self._study.set_user_attr(name, value)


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
