"""What `sf_core.clone` returns."""

import signal
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CloneResult:
    """A clone's run folder, and the losses of the epoch that was kept: mean negative log-probabilities of an action."""

    run_dir: Path
    loss: float
    held_out_loss: float | None  # None if no episode was held out
    stopped_by: signal.Signals | None = None
