"""Expanding a sweep's grid into trials, all of which are checked before any starts."""

import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sf_core.config.flags import Flag, build_section
from sf_core.config.resolve import check_known_flags
from sf_core.config.sample_factory import without_unused_flags
from sf_core.config.sections import LocationConfig, RunConfig, training_flags
from sf_core.config.sweep import SweepConfig
from sf_core.envs.registry import env_factory, installed_options
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import load_settings
from sf_core.sweeping.trial import BUDGETS, Trial

MOST_RUNS = 10_000
LONGEST_NAME = 120
SUMMARY_SECONDS = 1.0  # a sweep's runs are often short, and are compared by their curves


def plan_trials(typed: Mapping[str, Any], sweep: SweepConfig) -> list[Trial]:
    """Make a trial for each combination of grid values and seed. `typed` holds the training flags that all share."""
    flags = training_flags(*installed_options())
    typed = without_unused_flags(typed, flags)
    check_known_flags([*typed, *(sweep.grid or ())], flags)
    shared = {name: flags[name].parse(value) for name, value in typed.items()}
    grid = {name: _choices(flags[name], values) for name, values in sorted((sweep.grid or {}).items())}
    _validate_sweep(shared, grid, sweep)
    location, first_seed = build_section(LocationConfig, shared), shared.get("seed")
    seeds = grid.pop("seed", None) or [(1 if first_seed is None else first_seed) + n for n in range(sweep.num_seeds)]

    trials = []
    for seed, values in itertools.product(seeds, itertools.product(*grid.values())):  # every setting gets a seed first
        varied = dict(zip(grid, values, strict=True))
        name = "/".join(filter(None, [_folder_name(varied), f"seed={seed}"]))
        place = {"train_dir": str(Path(location.train_dir).expanduser().absolute())}
        place["experiment"] = f"{location.experiment.rstrip('/')}/{name}"
        own = {"experiment_summaries_interval": SUMMARY_SECONDS} | shared | varied | place | {"seed": seed}
        given = {key: value for key, value in own.items() if value is not None or flags[key].type != str | None}
        trials.append(trial := Trial(name, json.loads(json.dumps(given)), sweep.train_script))
        with _naming(trial):
            _check(trial, flags)
    return trials


def _choices(flag: Flag, values: object) -> list[Any]:
    """Parse one flag's values in the grid, dropping duplicates."""
    listed = values if isinstance(values, list) else values.split(",") if isinstance(values, str) else [values]
    parsed = [flag.parse(value.strip() if isinstance(value, str) else value) for value in listed]
    if not parsed:
        raise UsageError(f"--grid gives {flag.name} no value. Write {flag.name}=A,B.")
    return [value for index, value in enumerate(parsed) if value not in parsed[:index]]


def _validate_sweep(shared: Mapping[str, Any], grid: Mapping[str, list[Any]], sweep: SweepConfig) -> None:
    for name in grid.keys() & {"experiment", "train_dir", "restart_behavior"}:
        raise UsageError(f"--grid cannot vary {name}: the sweep names its own folders. Leave it out.")
    for name in grid.keys() & shared.keys():
        raise UsageError(f"--{name} is given one value and is also in the grid. Leave out one of them.")
    if "seed" in grid and (sweep.num_seeds > 1 or None in grid["seed"]):
        raise UsageError("--grid lists seeds, so give it numbers alone, and leave out --num_seeds.")
    if build_section(RunConfig, shared).restart_behavior != "resume":
        raise UsageError("A sweep always resumes its runs. Leave out --restart_behavior, and use a new --experiment.")
    if not {*shared, *grid} & BUDGETS:
        raise UsageError("A sweep's runs must end. Add --train_for_env_steps or --train_for_seconds.")
    if (count := sweep.num_seeds * math.prod(map(len, grid.values()))) > MOST_RUNS:
        raise UsageError(f"That is {count:,} runs, and the limit is {MOST_RUNS:,}. Make the grid smaller.")


def _folder_name(varied: Mapping[str, Any]) -> str:
    """Name a combination of values. A name that would be too long or ambiguous ends in a hash."""
    exact = ",".join(f"{name}={_spelled(value)}" for name, value in varied.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:LONGEST_NAME]
    return safe if safe == exact else f"{safe}-{hashlib.sha256(ascii(varied).encode()).hexdigest()[:8]}"


def _spelled(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _check(trial: Trial, flags: Mapping[str, Flag]) -> None:
    """Raise UsageError if the trial's flags are bad, or differ from those that its folder was trained with."""
    if trial.script is None:  # a script may bring its own env
        config = load_settings(trial.flags).config
        env_factory(config.run.env, config.env_options)
    before = trial.recorded().get("flags", trial.flags) if RunFolder(trial.folder).has_checkpoints else trial.flags
    for name in sorted((before.keys() | trial.flags.keys()) & flags.keys() - BUDGETS):
        old, new = (each.get(name, "the default") for each in (before, trial.flags))
        if before.get(name) != trial.flags.get(name) and flags[name].is_inherited:
            raise UsageError(f"It was trained with --{name} at {old}, not {new}. Choose another --experiment.")


@contextlib.contextmanager
def _naming(trial: Trial) -> Iterator[None]:
    """Put the trial's name before the message of any UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the run {trial.name}: {error}") from None
