"""Writing an env's rendered frames as H.264, which browsers and the Hub can play."""

import contextlib
import hashlib
import json
import math
import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import imageio_ffmpeg
import numpy as np
import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import Config
from sf_core.envs.arrays import is_tensor, to_numpy
from sf_core.errors import RunError, UsageError
from sf_core.files import replacing, writing_errors
from sf_core.learning.weights import bits_of
from sf_core.settings.trust import keyed_hash

CHANNELS = (1, 3, 4)  # These stand for grey, RGB and RGBA.

SHORTEST_SIDE = 360  # Smaller frames are enlarged by a whole factor.
LONGEST_SIDE = 1920  # No frame is enlarged beyond this.
ADVICE = "Choose another --video_name."


def as_rgb(drawn: Any) -> np.ndarray:
    """Convert a frame to uint8 [height, width, 3]. Floats are read as 0 to 1, or as 0 to 255 if any is larger.

    Of a simulator's tensor with a frame for each copy, the first is taken.
    """
    frame = np.asarray(to_numpy(drawn))
    is_batch = frame.ndim == 4 and (len(frame) == 1 or is_tensor(drawn))
    frame = frame[0] if is_batch else frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim == 3 and frame.shape[2] not in CHANNELS and len(frame) in CHANNELS:
        frame = frame.transpose(1, 2, 0)
    if frame.ndim != 3 or frame.shape[2] not in CHANNELS or frame.dtype.kind not in "biuf" or not frame.size:
        found = "None" if drawn is None else f"{frame.dtype} of shape {frame.shape}"
        raise UsageError(f"The env's render gives {found}. Return one picture, as uint8 of height x width x 3.")
    frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
    if frame.dtype != np.uint8:
        lowest = frame.min()
        highest = frame.max()
        is_share = frame.dtype.kind in "bf" and highest < 1.01
        if not (lowest > -0.01 and highest < 256):
            raise UsageError(f"The env's render gives values from {lowest:g} to {highest:g}. Scale them to 0 to 255.")
        frame = np.rint(frame * (255.0 if is_share else 1.0)).clip(0, 255)
    return np.ascontiguousarray(frame, np.uint8)


class Screen(Protocol):
    """A destination for frames, uint8 [height, width, 3]: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


def enlargement(height: int, width: int) -> int:
    """Return the whole factor by which a small frame is enlarged."""
    return max(1, min(math.ceil(SHORTEST_SIDE / min(height, width)), LONGEST_SIDE // max(height, width)))


def label_of_agent(weights: Mapping[str, torch.Tensor], config: Config) -> str:
    """Return the comment that marks a video as one of these weights, acting in this way in this env."""
    digest = hashlib.sha256(b"".join(bits_of(weights[name]).numpy().tobytes() for name in sorted(weights)))
    values = config.flat()
    settings = [values.get(name) for name in ("env", "env_kwargs", "env_wrappers", "eval_deterministic")]
    settings += [values[name] for name, each in flags_of(type(config.env_options)).items() if each.shared]
    return f"sample-forge agent {keyed_hash(json.dumps([digest.hexdigest(), settings]))}"


class Video:
    """Encodes up to `most_frames` frames into an MP4 file.

    It runs ffmpeg itself, because imageio-ffmpeg's writer ignores the exit status.
    """

    def __init__(self, path: Path, fps: float, most_frames: float, label: str = "") -> None:
        self.frames = 0
        self.most_frames = most_frames
        self._path = path
        self._fps = fps
        self._label = label
        self._encoder: subprocess.Popen[bytes] | None = None

    def show(self, frame: np.ndarray) -> None:
        """Append a frame, uint8 [height, width, 3]. One of another size than the first is stretched to match."""
        if self.frames >= self.most_frames:
            return
        if self._encoder is None:
            self._size = frame.shape[:2]
            self._encoder = self._start_encoder(*frame.shape[:2])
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
        encoder = self._encoder
        self._encoder = None
        if encoder:
            errors = encoder.communicate()[1].decode(errors="replace").strip()
            if encoder.returncode:
                cause = errors.partition("\n")[0] or f"status {encoder.returncode}"
                is_full = "No space left" in errors or "too large" in errors or encoder.returncode == -signal.SIGXFSZ
                remedy = "Make room on that disk." if is_full else "Check the size of the env's frames, and --fps."
                raise RunError(f"ffmpeg could not write a video in {self._path.parent} ({cause}). {remedy}")

    def abandon(self) -> None:
        """Kill ffmpeg if it is still running."""
        if self._encoder:
            self._encoder.kill()
            self._encoder.communicate()

    def _start_encoder(self, height: int, width: int) -> "subprocess.Popen[bytes]":
        factor = enlargement(height, width)
        size = ":".join(str(max(2, side * factor // 2 * 2)) for side in (width, height))  # H.264 needs even sides
        source = f"-y -xerror -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        output = f"-vf scale={size}:flags=neighbor -c:v libx264 -pix_fmt yuv420p -preset veryfast -crf 27"
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *f"{source} {output} -movflags +faststart -f mp4".split()]
        # In a session of its own, it finishes the file after Ctrl-C.
        return subprocess.Popen(
            [*command, "-metadata", f"comment={self._label}", f"file:{self._path}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )


@contextlib.contextmanager
def recording(path: Path, fps: float, most_frames: float, label: str = "") -> Iterator[Video]:
    """Yield a Video, which replaces any file at `path` only once it is complete."""
    with contextlib.ExitStack() as finishing:
        with writing_errors(path, ADVICE):  # This covers our own steps alone, since the env may raise an OSError too.
            video = Video(finishing.enter_context(replacing(path)), fps, most_frames, label)
        finishing.callback(video.abandon)
        yield video
        video.finish()
        if not video.frames:
            raise RunError("The env drew no frame, so no video was written. Have its render return a picture.")
        with writing_errors(path, ADVICE):
            finishing.close()
