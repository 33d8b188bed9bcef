"""The `pull` command: download a repository from the Hub as a run folder."""

import filecmp
import logging
import re
import shutil
import tempfile
from pathlib import Path

import torch

from sf_core.config.sections import LocationConfig
from sf_core.errors import RunError, UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.playback import hub

log = logging.getLogger(__name__)

# The file names are untrusted, so only those that a run is known to have are downloaded.
AGENT = re.compile(r"(config|cfg)\.json|checkpoint_p\d+/\w[\w.+-]*\.pth")
EXTRAS = re.compile(r"README\.md|replay\.mp4|learning_curve\.png|\.summary/\d+/events\.out\.tfevents\.[\w.-]+")
SAFE_TORCH = "2.10"  # before it, a crafted checkpoint can run code despite weights_only=True


def pull(repository: str, location: LocationConfig, trust_author: bool) -> None:
    """Download a run into `location`. A different run that is already there is moved aside, never overwritten."""
    _require_safe_loading(repository, trust_author)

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


def _require_safe_loading(repository: str, trust_author: bool) -> None:
    is_safe = torch.__version__ >= SAFE_TORCH  # PyTorch's own class compares them as versions
    if is_safe and trust_author:
        log.warning("--trust_author has no effect, because PyTorch %s reads checkpoints safely.", torch.__version__)
    if not (is_safe or trust_author):
        raise UsageError(
            f"{repository} was not downloaded: with PyTorch {torch.__version__}, opening a crafted checkpoint can run "
            f"its author's code (GHSA-63cw-57p8-fm3p). Upgrade to PyTorch {SAFE_TORCH} or newer, or add --trust_author "
            "if you trust whoever published it."
        )


def _same(here: Path, downloaded: Path) -> bool:
    return here.is_file() and filecmp.cmp(here, downloaded, shallow=False)
