"""Resizing a uint8 frame, [height, width, channels], to exactly the pixels that OpenCV gives.

Published agents were trained on those pixels. OpenCV is not a dependency: its newest builds make pip replace NumPy 1,
and its two builds overwrite each other.
"""

import functools

import numpy as np

from sf_core.models import kernels

ONE = 2048  # interpolation weights are fixed-point numbers


def resize_nearest(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    return frame.take(_nearest_pixels(frame.shape, height, width))


def resize_bilinear(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize with the C kernel if it was compiled, and otherwise with NumPy, which is slower."""
    if kernels.LIBRARY and frame.shape[2:] == (3,) and frame.dtype == np.uint8 and frame.flags.c_contiguous:
        out = np.empty((height, width, 3), np.uint8)
        pointers = (array.ctypes.data for array in (frame, out, *_axes(frame.shape, height, width)))
        kernels.c_function("resize_rgb")(*pointers, frame.shape[1], height, width)
        return out
    corners, across, down = _bilinear_plan(frame.shape, height, width)
    left, right = frame.take(corners) * across
    above, below = ((left + right) >> 4) * down >> 16
    return ((above + below + 2) >> 2).astype(np.uint8)


@functools.cache
def _nearest_pixels(shape: tuple[int, ...], height: int, width: int) -> np.ndarray:
    """Compute each output value's index in the flattened frame, [height, width, channels]."""
    rows, columns = (np.arange(new) * (1 / (new / old)) for old, new in ((shape[0], height), (shape[1], width)))
    return np.arange(np.prod(shape)).reshape(shape)[np.ix_(rows.astype(int), columns.astype(int))]


@functools.cache
def _bilinear_plan(shape: tuple[int, ...], height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the indices of each pixel's four neighbours, [2, 2, height, width, channels], and their weights."""
    (rows, down), (columns, across) = _axes(shape, height, width)
    corners = np.arange(np.prod(shape)).reshape(shape)[rows[None, :, :, None], columns[:, None, None, :]]
    # Weights of the full shape are quicker than broadcast ones.
    across = np.broadcast_to(across[:, None, None, :, None], corners.shape).copy()
    return corners, across, np.broadcast_to(down[:, :, None, None], corners.shape[1:]).copy()


@functools.cache
def _axes(shape: tuple[int, ...], height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the neighbours and the weights of the rows, [2, 2, height], and of the columns, [2, 2, width]."""
    columns, across = _neighbours(shape[1], width)
    across[:, columns[0] == columns[1]] = [[ONE], [0]]
    return np.array(_neighbours(shape[0], height), np.int32), np.array([columns, across], np.int32)


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the two old pixels around each new pixel's centre along one axis, and their weights. Both are [2, new]."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    before, share = np.divmod(centres, np.float32(1))
    pixels = np.clip([before, before + 1], 0, old - 1).astype(int)
    return pixels, np.rint(np.array([1 - share, share]) * ONE).astype(np.int32)
