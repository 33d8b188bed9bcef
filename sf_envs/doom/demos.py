"""Keeping Doom's own recordings of episodes, which ViZDoom's `replay_episode` plays back."""

import contextlib
import itertools
import uuid
from pathlib import Path

from sf_core import UsageError


class Demos:
    """The engine records into its working directory. Only episodes that were played to the end are kept."""

    def __init__(self, folder: str, scratch: Path) -> None:
        self._folder, self._scratch = Path(folder).expanduser().absolute(), scratch
        self._current, self._finished = "", ""

    def begin(self) -> str:
        self._current = f"{uuid.uuid4().hex}.lmp"
        return self._current

    def finish(self) -> None:
        self._finished = self._current

    def collect(self) -> None:
        """Call it once the engine has moved on or closed, which is when it writes the file."""
        finished, self._finished = self._finished, ""
        if not finished:
            return
        recording = (self._scratch / finished).read_bytes()
        (self._scratch / finished).unlink()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                with contextlib.suppress(FileExistsError), (self._folder / f"e{number:03d}.lmp").open("xb") as file:
                    file.write(recording)
                    return
        except OSError as error:
            raise UsageError(f"Cannot write to {self._folder}: {error.strerror}. Choose another --record_to.") from None
