"""Building blocks that encoders and decoders share."""

from collections.abc import Sequence

from torch import nn


def mlp(in_size: int, sizes: Sequence[int], nonlinearity: str) -> tuple[nn.Sequential, int]:
    """The layers, each followed by the activation, and the size of their output."""
    layers = nn.Sequential()
    for size in sizes:
        layers.extend([nn.Linear(in_size, size), activation(nonlinearity)])
        in_size = size
    return layers, in_size


def activation(name: str, inplace: bool = True) -> nn.Module:
    return {"elu": nn.ELU(inplace=inplace), "relu": nn.ReLU(inplace=inplace), "tanh": nn.Tanh()}[name]
