"""Sending a copy of the summaries to Weights & Biases."""

import contextlib
import hashlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sf_core.config.sections import WandbConfig
from sf_core.errors import UsageError
from sf_core.files import replacing
from sf_core.storage.folder import RunFolder

log = logging.getLogger(__name__)

STEP = "global_step"
FINISHING_SECONDS = 30.0  # Left alone, the client waits for a lost network for ever.
# By itself, the client would send the command line, the console, paths, the git remote, the packages and the host.
NOTHING_UNASKED: dict[str, Any] = {
    **dict.fromkeys(("disable_git", "disable_code", "disable_job_creation", "sagemaker_disable"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    **dict.fromkeys(("host", "program", "program_abspath", "program_relpath"), "withheld"),
    "console": "off",
}


class WandbWriter:
    """Writes one policy's summaries to a W&B run, with `prefix` before each name."""

    def __init__(self, run: Any, prefix: str) -> None:
        self._run = run
        self._prefix = prefix
        self._defined: set[str] = set()

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        """Log points of (tag, value, step). A failure loses the points, and does not raise."""
        for step, group in itertools.groupby(points, lambda point: point[2]):
            values = {self._prefix + tag: value for tag, value, _ in group}
            try:
                # They are defined one by one, since "*" would match other policies' too.
                for name in values.keys() - self._defined:
                    self._run.define_metric(name, step_metric=self._prefix + STEP)
                    self._defined.add(name)
                self._run.log(values | {self._prefix + STEP: step})
            except Exception as error:  # Its helper process may have died, which must not end the training.
                log.debug("Weights & Biases lost points: %s", error)


@contextlib.contextmanager
def wandb_summaries(
    config: WandbConfig, folder: RunFolder, name: str, settings: Mapping[str, Any], policies: int
) -> Iterator[list[WandbWriter]]:
    """Start or resume one W&B run, and yield a writer for each policy. Call it once the folder has an event file."""
    import wandb

    try:
        run = wandb.init(
            entity=config.wandb_user,
            project=config.wandb_project,
            group=config.wandb_group or settings["env"],
            job_type=config.wandb_job_type,
            tags=config.wandb_tags,
            dir=Path(config.wandb_dir).expanduser(),
            name=name,
            id=_run_id(folder),
            resume="allow",
            reinit="create_new",  # A script's own run is left alone.
            config=dict(settings),
            settings=wandb.Settings(**NOTHING_UNASKED, quiet=True, finish_timeout=FINISHING_SECONDS),
        )
    except (wandb.Error, ValueError, OSError) as error:
        raise UsageError(
            f"Weights & Biases did not start: {error} Or set WANDB_MODE=offline, or leave out --with_wandb."
        ) from None
    prefixes = [f"p{policy}/" if policy else "" for policy in range(policies)]
    status = 1
    try:
        yield [WandbWriter(run, prefix) for prefix in prefixes]
        status = 0
    finally:
        run.finish(status)


def _run_id(folder: RunFolder) -> str:
    """Return the W&B run's id, creating it if needed.

    It is stored in the run folder, so a resumed run continues the same W&B run even after a move, and a restarted one
    does not.
    """
    path = folder.path / "wandb_id.txt"
    if path.is_file() and re.fullmatch(rb"[0-9a-f]{16}", stored := path.read_bytes()[:100].strip()):
        return stored.decode()
    # Runs from before that file existed have this id.
    first = min(folder.summaries.glob("events.*"), default=folder.summaries)
    with replacing(path) as temporary:
        temporary.write_text(f"{(run_id := hashlib.sha256(bytes(first)).hexdigest()[:16])}\n")
    return run_id
