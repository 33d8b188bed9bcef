"""Keeping a run whole when its folder is deleted or moved during training."""

import contextlib
import dataclasses
import logging

from sf_core.experiment.locks import FolderInUse, locked
from sf_core.experiment.settings import Settings
from sf_core.processes.timing import Timer
from sf_core.training.listener import RunnerListener

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.1


class ConfigKeeper(RunnerListener):
    """Locks the folder again and writes the config there, once a learner's next checkpoint has brought it back.

    If another run has taken its name meanwhile, both go to a folder beside it.
    """

    def __init__(self, settings: Settings, locks: contextlib.ExitStack) -> None:
        self._settings, self._locks, self._folder = settings, locks, settings.folder
        self._timer = Timer(CHECK_SECONDS, self._restore_if_lost)
        self._stamp: int | None = None  # of the config when it was last found to be ours

    def on_tick(self) -> None:
        self._timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        self._restore_if_lost()

    def _restore_if_lost(self) -> None:
        settings = self._settings
        with contextlib.suppress(FileNotFoundError):
            if (stamp := self._folder.config.stat().st_mtime_ns) == self._stamp:
                return
            self._stamp = stamp
        self._folder = settings.folder.home_of(settings.run_id)
        if self._folder.config.exists() or not self._folder.has_checkpoints:
            return
        with contextlib.suppress(FolderInUse):  # by this run, if the config alone was deleted
            self._locks.enter_context(locked(self._folder.lock, "trainer"))
        self._folder.write_config(dataclasses.replace(settings, folder=self._folder).to_save())
        log.warning(
            "%s was deleted or moved during the run. Its config.json and checkpoints are now written to %s, but the "
            "log and the curves are not.",
            *(settings.folder.path, self._folder.path),
        )
