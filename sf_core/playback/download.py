"""The `pull` command: a repository on the Hub as a run folder."""

import filecmp
import logging
import re
import shutil
import tempfile
from pathlib import Path

from sf_core.config.sections import LocationConfig
from sf_core.errors import RunError, UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.playback import hub

log = logging.getLogger(__name__)

# A stranger names the files, so only those that a run is known to have are taken.
AGENT = re.compile(r"(config|cfg)\.json|checkpoint_p\d+/\w[\w.+-]*\.pth")
EXTRAS = re.compile(r"README\.md|replay\.mp4|learning_curve\.png|\.summary/\d+/events\.out\.tfevents\.[\w.-]+")


def pull(repository: str, location: LocationConfig) -> None:
    """A different run that is in the way is moved aside, never written over."""

    def choose(names: list[str]) -> list[str]:
        if not any(AGENT.fullmatch(name) and name.endswith(".pth") for name in names):
            raise UsageError(f"{repository} has no checkpoint_p0/*.pth, so it is not an agent of ours. Check the name.")
        return [name for name in names if AGENT.fullmatch(name) or EXTRAS.fullmatch(name)]

    folder, files = RunFolder.at(location), hub.download(repository, choose)
    if all(_same(folder.path / name, file) for name, file in files.items() if AGENT.fullmatch(name)):
        log.info("%s already holds %s.", folder.path, repository)
        return
    try:
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.path.parent, prefix=".pull-") as scratch:
            whole = Path(scratch, "run")
            for name, file in files.items():
                (whole / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, whole / name)
            if moved := folder.clear("restart", Path(location.train_dir)):
                log.info("Moved the run that was there to %s", moved)
            whole.replace(folder.path)
    except OSError as error:
        raise RunError(f"Cannot write {folder.path}: {error.strerror}. Choose another --train_dir.") from None
    log.info("Downloaded %s to %s", repository, folder.path)


def _same(here: Path, downloaded: Path) -> bool:
    return here.is_file() and filecmp.cmp(here, downloaded, shallow=False)
