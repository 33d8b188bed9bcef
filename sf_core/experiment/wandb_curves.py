"""A copy of the curves on Weights & Biases."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sf_core.config.sections import WandbConfig
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder

log = logging.getLogger(__name__)

STEP = "global_step"
FINISHING_SECONDS = 30.0  # left alone, the client waits for a lost network for ever


class WandbCurves:
    def __init__(self, run: Any, prefix: str) -> None:
        self._run, self._prefix = run, prefix

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        for step, group in itertools.groupby(points, lambda point: point[2]):
            values = {self._prefix + tag: value for tag, value, _ in group}
            try:
                self._run.log(values | {self._prefix + STEP: step})
            except Exception as error:  # its helper process may have died, which must not end the training
                log.debug("Weights & Biases lost points: %s", error)


@contextlib.contextmanager
def wandb_curves(
    config: WandbConfig, folder: RunFolder, name: str, settings: Mapping[str, Any], policies: int
) -> Iterator[list[WandbCurves]]:
    """One run there, with a writer for each policy. Call it once the folder has an event file."""
    import wandb

    # The first event file lasts as long as the run, so a resume carries on the same run there and a new start does not.
    first = min(folder.summaries.glob("events.*"), default=folder.summaries)
    try:
        run = wandb.init(
            entity=config.wandb_user,
            project=config.wandb_project,
            group=config.wandb_group or settings["env"],
            job_type=config.wandb_job_type,
            tags=config.wandb_tags,
            dir=Path(config.wandb_dir).expanduser(),
            name=name,
            id=hashlib.sha256(bytes(first)).hexdigest()[:16],
            resume="allow",
            reinit="create_new",  # a script's own run is left alone
            config=dict(settings),
            settings=wandb.Settings(console="off", quiet=True, finish_timeout=FINISHING_SECONDS),
        )
    except (wandb.Error, ValueError, OSError) as error:
        raise UsageError(
            f"Weights & Biases did not start: {error} Or set WANDB_MODE=offline, or leave out --with_wandb."
        ) from None
    prefixes = [f"p{policy}/" if policy else "" for policy in range(policies)]
    status = 1
    try:
        for prefix in prefixes:
            run.define_metric(f"{prefix}*", step_metric=prefix + STEP)
        yield [WandbCurves(run, prefix) for prefix in prefixes]
        status = 0
    finally:
        run.finish(status)
