"""Building blocks that encoders, cores and decoders share."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from sf_core.models.devices import converted, runs_on_cpu
from sf_core.models.products import conv2d, linear

ACTIVATIONS = {"relu": torch.relu, "elu": functional.elu, "tanh": torch.tanh}
IN_PLACE = {"relu": torch.relu_, "elu": functional.elu_, "tanh": torch.tanh_}
LARGE_TANH = 4096  # With fewer numbers, the call to NumPy costs more than it saves.


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """As `torch.cat`, but a lone tensor is not copied."""
    return torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0]


class Linear(nn.Linear):
    """An `nn.Linear` that uses `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv2d(nn.Conv2d):
    """An `nn.Conv2d` that uses `conv2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return conv2d(input, self.weight, cast(Tensor, self.bias), self.stride, self.padding)


class Activation(nn.Module):
    """The nonlinearity "relu", "elu" or "tanh". `in_place` spares memory, and ELU's backward pass its exponentials."""

    def __init__(self, name: str, in_place: bool = False) -> None:
        super().__init__()
        self.name = name
        self.in_place = in_place

    def forward(self, x: Tensor) -> Tensor:
        if self.in_place and self.name == "elu" and runs_on_cpu(x):
            return _QuickElu.apply(x)
        is_large_tanh = self.name == "tanh" and runs_on_cpu(x) and x.numel() >= LARGE_TANH
        if is_large_tanh and x.dtype is torch.float32 and not has_torch_function((x,)):  # A replay records PyTorch's.
            return _QuickTanh.apply(x)
        return (IN_PLACE if self.in_place else ACTIVATIONS)[self.name](x)


class _QuickElu(torch.autograd.Function):
    """The ELU of a dense tensor, in place. On a CPU it takes half the time of PyTorch's, whose `expm1` is slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.dtype is torch.bfloat16:
            bits = x.as_strided((x.numel(),), (1,)).view(torch.int16)
            torch.index_select(_elu_of_every_bfloat16(), 0, converted(bits.view(torch.uint16), torch.int32), out=bits)
        else:
            x.clamp_(min=x.clamp(max=0).mul_(1 / math.log(2)).exp2_().sub_(1))
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward.default(gradient, 1, 1, 1, True, *ctx.saved_tensors)


class _QuickTanh(torch.autograd.Function):
    """The tanh of a tensor, by NumPy. PyTorch calls MKL for it, which on AMD's CPUs takes ten times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        np.tanh(x.detach().numpy(), out=(result := torch.empty_like(x)).numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)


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
