"""The `sweep` command: run the unfinished trials, then rank them all."""

import contextlib
import logging
import signal
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sf_core.config.flags import build_section, flags_of
from sf_core.config.resolve import without_unused
from sf_core.config.sections import LocationConfig
from sf_core.config.sweep import SWEEP_SECTIONS, RankingConfig, SlurmConfig, SweepConfig
from sf_core.errors import RunError, UsageError
from sf_core.experiment.folder import RunFolder, locked
from sf_core.extras import require_extra
from sf_core.stopping import StopSignals
from sf_core.sweeping.local import run_locally
from sf_core.sweeping.plan import plan_trials
from sf_core.sweeping.trial import Trial

log = logging.getLogger(__name__)


def run_sweep(typed: Mapping[str, Any]) -> signal.Signals | None:
    """Run the sweep that the typed flags describe. Return the signal that stopped it early, if any."""
    typed = {"experiment": "sweep", **typed}
    sweep, slurm, ranking = (
        build_section(SweepConfig, typed),
        build_section(SlurmConfig, typed),
        build_section(RankingConfig, typed),
    )
    if sweep.backend == "slurm":
        require_extra("slurm", "submitit", "--backend=slurm")
    else:
        typed = without_unused(typed, dict.fromkeys(flags_of(SlurmConfig), "--backend is local"))
    own = flags_of(*SWEEP_SECTIONS)
    trials = plan_trials({name: value for name, value in typed.items() if name not in own}, sweep)
    folder = RunFolder.at(build_section(LocationConfig, typed))
    if folder.is_run:
        raise UsageError(f"{folder.path} is a run, and a sweep needs a folder of its own. Choose another --experiment.")

    with locked(folder.path / ".sweep.lock", "sweep"), StopSignals() as signals:
        left = [trial for trial in trials if not trial.finished]
        log.info("Sweep in %s: %d of %d runs are finished", folder.path, len(trials) - len(left), len(trials))
        if left:
            endings = _start(left, sweep, slurm, folder.path, lambda: signals.received is not None)
            with contextlib.closing(endings):
                for number, trial in enumerate(endings, len(trials) - len(left) + 1):
                    outcome = "finished" if trial.finished else f"failed: see {trial.output}"
                    log.info("%d of %d: %s %s", number, len(trials), trial.name, outcome)
    if signals.received:
        log.info("Stopped on %s. The same command carries on.", signals.received.name)
        return signals.received

    from sf_core.sweeping.report import report

    if finished := [trial.folder for trial in trials if trial.finished]:
        report(finished, ranking.metric, folder.path / "report.png")
    if failed := len(trials) - len(finished):
        raise RunError(f"{failed} of {len(trials)} runs failed, and are not ranked. The same command tries them again.")
    return None


def _start(
    trials: Sequence[Trial], sweep: SweepConfig, slurm: SlurmConfig, folder: Path, must_stop: Callable[[], bool]
) -> Generator[Trial, None, None]:
    if sweep.backend == "local":
        yield from run_locally(trials, sweep.max_parallel, must_stop)
    else:
        from sf_core.sweeping.slurm import run_on_slurm

        yield from run_on_slurm(trials, sweep.max_parallel, must_stop, slurm, folder)
