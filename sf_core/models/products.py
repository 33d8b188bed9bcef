"""Linear layers and convolutions as functions, which choose the quickest way to have the CPU's libraries compute them.

On a GPU, and while a model is traced, they are PyTorch's own `linear` and `conv2d`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from sf_core.models.devices import dtype_of_products, runs_on_cpu

# Both come with PyTorch on x86. For a float32 product it calls MKL, which on AMD's CPUs has half of oneDNN's speed.
HAS_BOTH_LIBRARIES = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
LEAST_WORK = 2_000_000  # With fewer multiplications, a call to oneDNN costs more than it saves.
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")

# It maps a weight to the version that was last packed, and the packed copy.
_PACKED = WeakIdKeyDictionary()


def keep_packed(weights: Iterable[Tensor]) -> None:
    """Keep a copy of each weight in oneDNN's own layout between calls, for a model that acts and does not learn.

    A copy is renewed when its weight is written to, which must not be done through `.data`.
    """
    for weight in weights:
        if not weight.is_inference():  # Such a tensor does not count its writes.
            _PACKED[weight] = None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`."""
    if not _may_call_onednn(x):
        return functional.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    is_float32 = x.dtype is weight.dtype is dtype_of_products(x) is torch.float32
    if is_float32 and rows * weight.numel() < LEAST_WORK:
        return functional.linear(x, weight, bias)
    if weight in _PACKED:
        packed = _packed(weight, lambda: torch.ops.mkldnn._reorder_linear_weight(weight, rows))
        return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), packed, bias, *NO_ACTIVATION)
    if not is_float32:
        return functional.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *NO_ACTIVATION)
    product = _OneDnnProduct.apply(x.reshape(rows, -1), weight).unflatten(0, x.shape[:-1])
    return product if bias is None else product + bias


def conv2d(images: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int, ...], padding: Any) -> Tensor:
    """Compute `functional.conv2d`, for images whose memory is channels-last."""
    if not _may_call_onednn(images):
        return functional.conv2d(images, weight, bias, stride, padding)
    # The kernels are quicker with more channels and no stride, so the pixels of a horizontal stride become channels.
    down, across = stride
    pixels = 1 if images.shape[-1] % across or weight.shape[-1] % across or any(padding) else across
    images = _folded(images, pixels)
    stride = down, across // pixels
    if weight not in _PACKED:
        return functional.conv2d(images, _folded(weight, pixels), bias, stride, padding)
    geometry = padding, stride, (1, 1), 1
    reorder = torch.ops.mkldnn._reorder_convolution_weight
    packed = _packed(weight, lambda: reorder(_folded(weight, pixels), *geometry, images.shape))
    return torch.ops.mkldnn._convolution_pointwise(images, packed, bias, *geometry, *NO_ACTIVATION)


def _may_call_onednn(x: Tensor) -> bool:
    return HAS_BOTH_LIBRARIES and runs_on_cpu(x) and x.numel() > 0


def _packed(weight: Tensor, pack: Callable[[], Tensor]) -> Tensor:
    version, packed = _PACKED[weight]
    if version != weight._version:
        _PACKED[weight] = weight._version, (packed := pack())
    return packed


def _folded(images: Tensor, pixels: int) -> Tensor:
    """Fold each run of `pixels` pixels in a row into the channels. It copies nothing if the memory is channels-last."""
    if pixels == 1:
        return images
    count, channels, height, width = images.shape
    return images.permute(0, 2, 3, 1).reshape(count, height, width // pixels, pixels * channels).permute(0, 3, 1, 2)


class _OneDnnProduct(torch.autograd.Function):
    """Computes `x @ weight.T` for two matrices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, *NO_ACTIVATION)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return linear(gradient, weight.T) if for_x else None, linear(gradient.T, x.T) if for_weight else None
