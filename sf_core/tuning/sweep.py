"""The `sweep` command: expand a grid into trials, check them all, run the unfinished ones, and rank them."""

import contextlib
import hashlib
import itertools
import logging
import math
import re
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from sf_core.config.commands import SWEEP_SECTIONS, RankingConfig, SweepConfig
from sf_core.config.flags import Flag, build_section, check_known_flags
from sf_core.errors import RunError, UsageError
from sf_core.stopping import StopSignals
from sf_core.storage.folder import RunFolder
from sf_core.tuning.group import RunGroup
from sf_core.tuning.trial import BUDGETS, Trial

log = logging.getLogger(__name__)


SLURM_LANES = 256

MOST_RUNS = 10_000
LONGEST_NAME = 120
# A sweep may be resumed with another budget, or with more or fewer points on its curves.
MAY_CHANGE = BUDGETS | {"experiment_summaries_interval"}


def run_sweep(typed: Mapping[str, Any], code: Mapping[str, Any]) -> signal.Signals | None:
    """Run the sweep that the typed flags describe. Return the signal that stopped it early, if any."""
    group = RunGroup("sweep", SWEEP_SECTIONS, typed, code)
    ranking = build_section(RankingConfig, typed)
    trials = plan_trials(group, build_section(SweepConfig, typed))

    with group.locked(), StopSignals() as signals:
        left = [trial for trial in trials if not trial.finished]
        ended = len(trials) - len(left)
        log.info("Sweep in %s: %d of %d runs are finished", group.folder, ended, len(trials))
        if left:
            with group.backend(len(left), SLURM_LANES, left, signals) as backend:
                backend.submit(left)
                while backend.pending and not signals.received:
                    for trial in (trial for trial in backend.poll() if not signals.received):
                        outcome = "finished" if trial.finished else f"failed: see {trial.output}"
                        log.info("%d of %d: %s %s", ended := ended + 1, len(trials), trial.name, outcome)
    if signals.received:
        log.info("Stopped on %s. The same command carries on.", signals.received.name)
        return signals.received

    from sf_core.tuning.report import report

    if finished := [trial.folder for trial in trials if trial.finished]:
        report(finished, ranking.metric, group.folder / "report.png")
    if failed := len(trials) - len(finished):
        raise RunError(f"{failed} of {len(trials)} runs failed, and are not ranked. The same command tries them again.")
    return None


def plan_trials(group: RunGroup, sweep: SweepConfig) -> list[Trial]:
    """Make a trial for each combination of grid values and seed."""
    check_known_flags(sweep.grid or (), group.flags)
    grid = {
        name: parse_choices(group.flags[name], values, "grid") for name, values in sorted((sweep.grid or {}).items())
    }
    _validate_sweep(group.shared, grid, sweep)
    first_seed = group.shared.get("seed")
    seeds = grid.pop("seed", None) or [(1 if first_seed is None else first_seed) + n for n in range(sweep.num_seeds)]

    trials = []
    for seed, values in itertools.product(seeds, itertools.product(*grid.values())):  # Every setting gets a seed first.
        varied = dict(zip(grid, values, strict=True))
        name = "/".join(filter(None, [_folder_name(varied), f"seed={seed}"]))
        trials.append(trial := group.trial(name, varied | {"seed": seed}))
        with _naming(trial):
            group.settings_of(trial)
            _check_unchanged(trial, group.flags)
    return trials


def parse_choices(flag: Flag, values: object, source: str) -> list[Any]:
    """Parse the values that the flag `source` lists for `flag`, dropping duplicates."""
    listed = values if isinstance(values, list) else values.split(",") if isinstance(values, str) else [values]
    parsed = [flag.parse(value.strip() if isinstance(value, str) else value) for value in listed]
    if not parsed:
        raise UsageError(f"--{source} gives {flag.name} no value. Write {flag.name}=A,B.")
    return [value for index, value in enumerate(parsed) if value not in parsed[:index]]


def _validate_sweep(shared: Mapping[str, Any], grid: Mapping[str, list[Any]], sweep: SweepConfig) -> None:
    if name := min(grid.keys() & {"experiment", "train_dir", "restart_behavior"}, default=None):
        raise UsageError(f"--grid cannot vary {name}: the sweep names its own folders. Leave it out.")
    if name := min(grid.keys() & shared.keys(), default=None):
        raise UsageError(f"--{name} is given one value and is also in the grid. Leave out one of them.")
    if "seed" in grid and (sweep.num_seeds > 1 or None in grid["seed"]):
        raise UsageError("--grid lists seeds, so give it numbers alone, and leave out --num_seeds.")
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


def _check_unchanged(trial: Trial, flags: Mapping[str, Flag]) -> None:
    """Raise UsageError if the trial's flags differ from those that its folder was trained with."""
    before = trial.recorded().get("flags", trial.flags) if RunFolder(trial.folder).has_checkpoints else trial.flags
    for name in sorted((before.keys() | trial.flags.keys()) & flags.keys() - MAY_CHANGE):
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
