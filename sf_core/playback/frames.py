"""Conversion of an env's rendered frame to the uint8 RGB picture that a video or a window takes."""

from typing import Any

import numpy as np

from sf_core.envs.tensors import to_numpy
from sf_core.errors import UsageError

CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def as_rgb(drawn: Any) -> np.ndarray:
    """Convert a frame to uint8 [height, width, 3]. Floats are read as 0 to 1, or as 0 to 255 if any is larger."""
    frame = np.asarray(to_numpy(drawn))
    frame = frame[0] if frame.ndim == 4 and len(frame) == 1 else frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim == 3 and frame.shape[2] not in CHANNELS and len(frame) in CHANNELS:
        frame = frame.transpose(1, 2, 0)
    if frame.ndim != 3 or frame.shape[2] not in CHANNELS or frame.dtype.kind not in "biuf" or not frame.size:
        found = "None" if drawn is None else f"{frame.dtype} of shape {frame.shape}"
        raise UsageError(f"The env's render gives {found}. Return one picture, as uint8 of height x width x 3.")
    frame = np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3))
    if frame.dtype != np.uint8:
        lowest, highest = frame.min(), frame.max()
        is_share = frame.dtype.kind in "bf" and highest < 1.01
        if not (lowest > -0.01 and highest < 256):
            raise UsageError(f"The env's render gives values from {lowest:g} to {highest:g}. Scale them to 0 to 255.")
        frame = np.rint(frame * (255.0 if is_share else 1.0)).clip(0, 255)
    return np.ascontiguousarray(frame, np.uint8)
