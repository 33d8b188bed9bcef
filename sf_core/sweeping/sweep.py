"""The `sweep` command: run the unfinished trials, then rank them all."""

import logging
import signal
from collections.abc import Mapping
from typing import Any

from sf_core.config.flags import build_section
from sf_core.config.sweep import SWEEP_SECTIONS, RankingConfig, SweepConfig
from sf_core.errors import RunError
from sf_core.stopping import StopSignals
from sf_core.sweeping.group import RunGroup
from sf_core.sweeping.plan import plan_trials

log = logging.getLogger(__name__)

SLURM_LANES = 256


def run_sweep(typed: Mapping[str, Any], code: Mapping[str, Any]) -> signal.Signals | None:
    """Run the sweep that the typed flags describe. Return the signal that stopped it early, if any."""
    group, ranking = RunGroup("sweep", SWEEP_SECTIONS, typed, code), build_section(RankingConfig, typed)
    trials = plan_trials(group, build_section(SweepConfig, typed))

    with group.locked(), StopSignals() as signals:
        left = [trial for trial in trials if not trial.finished]
        ended = len(trials) - len(left)
        log.info("Sweep in %s: %d of %d runs are finished", group.folder, ended, len(trials))
        if left:
            with group.backend(len(left), SLURM_LANES) as backend:
                backend.submit(left)
                while backend.pending and not signals.received:
                    for trial in (trial for trial in backend.poll() if not signals.received):
                        outcome = "finished" if trial.finished else f"failed: see {trial.output}"
                        log.info("%d of %d: %s %s", ended := ended + 1, len(trials), trial.name, outcome)
    if signals.received:
        log.info("Stopped on %s. The same command carries on.", signals.received.name)
        return signals.received

    from sf_core.sweeping.report import report

    if finished := [trial.folder for trial in trials if trial.finished]:
        report(finished, ranking.metric, group.folder / "report.png")
    if failed := len(trials) - len(finished):
        raise RunError(f"{failed} of {len(trials)} runs failed, and are not ranked. The same command tries them again.")
    return None
