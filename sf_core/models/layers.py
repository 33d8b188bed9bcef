"""Building blocks that encoders, cores and decoders share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sf_core.models.kernels import activate

FEW_ROWS = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The result's memory may be transposed."""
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
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FirstConv2d(nn.Conv2d):
    """bfloat16 kernels are slow on few channels, so the pixels of each stride are read as the channels of one."""

    def forward(self, input: Tensor) -> Tensor:
        down, across = self.stride
        whole_strides = not (input.shape[-1] % across or self.kernel_size[1] % across or any(self.padding))
        if not (input.dtype is torch.bfloat16 and input.is_cpu and whole_strides):
            return super().forward(input)
        return functional.conv2d(_folded(input, across), _folded(self.weight, across), self.bias, (down, 1))


def _folded(images: Tensor, pixels: int) -> Tensor:
    """It copies nothing if the memory is channels last."""
    count, channels, height, width = images.shape
    return images.permute(0, 2, 3, 1).reshape(count, height, width // pixels, pixels * channels).permute(0, 3, 1, 2)


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return x.relu() if self.name == "relu" else activate(self.name, x)


def mlp(in_size: int, sizes: Sequence[int], nonlinearity: str) -> tuple[nn.Sequential, int]:
    """The layers, each followed by the activation, and the size of their output."""
    layers = nn.Sequential()
    for size in sizes:
        layers.extend([Linear(in_size, size), Activation(nonlinearity)])
        in_size = size
    return layers, in_size
