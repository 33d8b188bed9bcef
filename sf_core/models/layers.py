"""Building blocks that encoders, cores and decoders share."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64
ACTIVATIONS = {"relu": torch.relu, "elu": functional.elu, "tanh": torch.tanh}
IN_PLACE = {"relu": torch.relu_, "elu": functional.elu_, "tanh": torch.tanh_}


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Like `functional.linear`, but faster for small bfloat16 batches on a CPU. The result may not be contiguous."""
    acts_in_bfloat16 = weight.dtype is torch.bfloat16 and x.is_cpu and not torch.is_grad_enabled()
    if not acts_in_bfloat16 or x.numel() > FEW_ROWS * x.shape[-1]:
        return functional.linear(x, weight, bias)
    # A bfloat16 product repacks its right operand on every call, so that should be the few rows, not the weights.
    columns = torch.addmm(bias[:, None], weight, x.flatten(0, -2).T)
    return columns.T.unflatten(0, x.shape[:-1])


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """As `torch.cat`, but a lone tensor is not copied."""
    return torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0]


class Linear(nn.Linear):
    """An `nn.Linear` that uses `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FirstConv2d(nn.Conv2d):
    """A Conv2d for an image's first layer, where bfloat16 CPU kernels are slow because there are few channels.

    It folds the pixels of each horizontal stride into the channels, which computes the same convolution.
    """

    def forward(self, input: Tensor) -> Tensor:
        down, across = self.stride
        whole_strides = not (input.shape[-1] % across or self.kernel_size[1] % across or any(self.padding))
        if not (input.dtype is torch.bfloat16 and input.is_cpu and whole_strides):
            return super().forward(input)
        return functional.conv2d(_folded(input, across), _folded(self.weight, across), self.bias, (down, 1))


def _folded(images: Tensor, pixels: int) -> Tensor:
    """Fold each run of `pixels` pixels in a row into the channels. It copies nothing if the memory is channels-last."""
    count, channels, height, width = images.shape
    return images.permute(0, 2, 3, 1).reshape(count, height, width // pixels, pixels * channels).permute(0, 3, 1, 2)


class Activation(nn.Module):
    """The nonlinearity "relu", "elu" or "tanh". `in_place` spares memory, and ELU's backward pass its exponentials."""

    def __init__(self, name: str, in_place: bool = False) -> None:
        super().__init__()
        self.name = name
        self.in_place = in_place

    def forward(self, x: Tensor) -> Tensor:
        if self.in_place and self.name == "elu" and x.dtype is torch.bfloat16 and x.is_cpu:
            return _TabulatedElu.apply(x)
        return (IN_PLACE if self.in_place else ACTIVATIONS)[self.name](x)


class _TabulatedElu(torch.autograd.Function):
    """PyTorch's ELU of a dense bfloat16 tensor, in place. On a CPU, looking the results up takes half the time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        bits = x.as_strided((x.numel(),), (1,)).view(torch.int16)
        torch.gather(_elu_of_every_bfloat16(), 0, bits.view(torch.uint16).long(), out=bits)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward.default(gradient, 1, 1, 1, True, *ctx.saved_tensors)


@functools.cache
def _elu_of_every_bfloat16() -> Tensor:
    return functional.elu(torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)).view(torch.int16)


def mlp(in_size: int, sizes: Sequence[int], nonlinearity: str) -> tuple[nn.Sequential, int]:
    """Build linear layers, each followed by the activation. Returns them and their output size."""
    layers = nn.Sequential()
    for size in sizes:
        layers.extend([Linear(in_size, size), Activation(nonlinearity)])
        in_size = size
    return layers, in_size
