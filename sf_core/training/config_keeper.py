"""Keeping config.json in a run folder that is deleted or moved during the run."""

import logging

from sf_core.experiment.checkpointer import try_to
from sf_core.experiment.settings import Settings
from sf_core.processes.timing import Timer
from sf_core.training.listener import RunnerListener

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.5


class ConfigKeeper(RunnerListener):
    """Writes the config again if it is gone, since checkpoints without it would be played with the wrong model."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._timer = settings, Timer(CHECK_SECONDS, self._restore_if_missing)

    def on_tick(self) -> None:
        self._timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        self._restore_if_missing()

    def _restore_if_missing(self) -> None:
        folder = self._settings.folder
        if not folder.config.exists():
            log.warning(
                "%s was deleted or moved during the run. Its config.json and later checkpoints are written there "
                "again, but the log and the curves are not.",
                folder.path,
            )
            try_to(lambda: folder.write_config(self._settings.to_save()))
