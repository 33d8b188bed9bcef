"""Writing frames as H.264, which browsers and the Hub can play."""

import contextlib
import math
from collections.abc import Generator, Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from sf_core.errors import RunError
from sf_core.experiment.atomic import replacing

SHORTEST_SIDE = 360  # smaller frames are enlarged by a whole factor


class Video:
    def __init__(self, path: Path, fps: float, most_frames: float) -> None:
        self.frames, self.most_frames = 0, most_frames
        self._path, self._fps = path, fps
        self._encoder: Generator[None, np.ndarray | None, None] | None = None

    def show(self, frame: np.ndarray) -> None:
        if self.frames >= self.most_frames:
            return
        if self._encoder is None:
            self._encoder = self._start_encoder(*frame.shape[:2])
        try:
            self._encoder.send(np.ascontiguousarray(frame))
        except OSError as error:
            raise RunError(f"ffmpeg stopped while writing in {self._path.parent}. Is the disk full?") from error
        self.frames += 1

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()

    def _start_encoder(self, height: int, width: int) -> Generator[None, np.ndarray | None, None]:
        factor = math.ceil(SHORTEST_SIDE / min(height, width))
        size = ":".join(str(side * factor // 2 * 2) for side in (width, height))  # H.264 needs even sides
        options = f"-vf scale={size}:flags=neighbor -preset veryfast -crf 27 -movflags +faststart -f mp4".split()
        encoder = imageio_ffmpeg.write_frames(
            str(self._path), (width, height), fps=self._fps, quality=None, macro_block_size=1, output_params=options
        )
        encoder.send(None)
        return encoder


@contextlib.contextmanager
def recording(path: Path, fps: float, most_frames: float) -> Iterator[Video]:
    """An earlier video is replaced only by a finished one."""
    with replacing(path) as temporary:
        with contextlib.closing(Video(temporary, fps, most_frames)) as video:
            yield video
        if not video.frames:
            raise RunError("No frame was played, so no video was written.")
