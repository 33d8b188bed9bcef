"""Keeping Doom's own recordings of episodes, which ViZDoom's `replay_episode` plays back."""

import contextlib
import itertools
import uuid
from pathlib import Path

from sf_core import UsageError


class Demos:
    """Moves the recordings of finished episodes from the engine's working directory, `scratch`, into `folder`."""

    def __init__(self, folder: str, scratch: Path) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._scratch = scratch
        self._current = ""
        self._finished = ""

    def begin(self) -> str:
        """Return a new file name for the engine to record an episode to."""
        self._current = f"{uuid.uuid4().hex}.lmp"
        return self._current

    def finish(self) -> None:
        """Mark the current episode as played to the end, so that it is kept."""
        self._finished = self._current

    def collect(self) -> None:
        """Move the finished episode's recording, if any, into the folder.

        Call it after the engine starts another episode or closes, which is when it writes the file.
        """
        finished = self._finished
        self._finished = ""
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
