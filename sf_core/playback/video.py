"""Writing frames as H.264, which browsers and the Hub can play."""

import contextlib
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from sf_core.errors import RunError
from sf_core.experiment.atomic import replacing, writing_errors

SHORTEST_SIDE = 360  # smaller frames are enlarged by a whole factor
ADVICE = "Make room on that disk, or choose another --video_name."


class Video:
    """Encodes up to `most_frames` frames into an MP4 file.

    It runs ffmpeg itself, because imageio-ffmpeg's writer ignores the exit status.
    """

    def __init__(self, path: Path, fps: float, most_frames: float) -> None:
        self.frames, self.most_frames = 0, most_frames
        self._path, self._fps = path, fps
        self._encoder: subprocess.Popen[bytes] | None = None

    def show(self, frame: np.ndarray) -> None:
        """Append a frame, uint8 [height, width, 3]. One of another size than the first is stretched to match."""
        if self.frames >= self.most_frames:
            return
        if self._encoder is None:
            self._size, self._encoder = frame.shape[:2], self._start_encoder(*frame.shape[:2])
        if frame.shape[:2] != self._size:
            frame = frame[
                np.ix_(*(np.arange(new) * old // new for old, new in zip(frame.shape, self._size, strict=False)))
            ]
        assert self._encoder.stdin
        try:
            self._encoder.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self.finish()
        self.frames += 1

    def finish(self) -> None:
        """Wait for ffmpeg to complete the file, and raise RunError if it failed."""
        encoder, self._encoder = self._encoder, None
        if encoder:
            errors = encoder.communicate()[1].decode(errors="replace").strip()
            if encoder.returncode:
                cause = errors.partition("\n")[0] or f"status {encoder.returncode}"
                raise RunError(f"ffmpeg could not write a video in {self._path.parent} ({cause}). Is the disk full?")

    def abandon(self) -> None:
        """Kill ffmpeg if it is still running."""
        if self._encoder:
            self._encoder.kill()
            self._encoder.communicate()

    def _start_encoder(self, height: int, width: int) -> "subprocess.Popen[bytes]":
        factor = math.ceil(SHORTEST_SIDE / min(height, width))
        size = ":".join(str(side * factor // 2 * 2) for side in (width, height))  # H.264 needs even sides
        source = f"-y -xerror -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        output = f"-vf scale={size}:flags=neighbor -c:v libx264 -pix_fmt yuv420p -preset veryfast -crf 27"
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *f"{source} {output} -movflags +faststart -f mp4".split()]
        # In a session of its own, it finishes the file after Ctrl-C.
        return subprocess.Popen(
            [*command, f"file:{self._path}"], stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )


@contextlib.contextmanager
def recording(path: Path, fps: float, most_frames: float) -> Iterator[Video]:
    """Yield a Video, which replaces any file at `path` only once it is complete."""
    with contextlib.ExitStack() as finishing:
        with writing_errors(path, ADVICE):  # around our own steps alone, since the env may raise an OSError too
            video = Video(finishing.enter_context(replacing(path)), fps, most_frames)
        finishing.callback(video.abandon)
        yield video
        video.finish()
        if not video.frames:
            raise RunError("No frame was played, so no video was written.")
        with writing_errors(path, ADVICE):
            finishing.close()
