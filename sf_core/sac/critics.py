"""SAC's two critics."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

RMS_EPSILON = 1e-5
HEAD_GAIN = 0.1


class Critics(nn.Module):
    """Two MLPs from an observation and an action to a Q value.

    Each hidden layer's outputs are normalised, which keeps the values of untried actions from running away.
    """

    def __init__(self, in_size: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.in_size = in_size
        self.networks = nn.ModuleList()
        for _ in range(2):
            layers = nn.Sequential()
            for inputs, outputs in itertools.pairwise((in_size, *sizes)):
                layers.extend([_linear(inputs, outputs, 1.0), nn.RMSNorm(outputs, RMS_EPSILON), nn.ReLU()])
            self.networks.append(layers.append(_linear((in_size, *sizes)[-1], 1, HEAD_GAIN)))

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Map [batch, inputs] and [batch, action size] to [2, batch]."""
        inputs = torch.cat([obs, actions], 1)
        return torch.stack([network(inputs)[:, 0] for network in self.networks])

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale each hidden unit's weights to length 1. If they grew, each step would turn them less."""
        for layer, following in itertools.pairwise(self.modules()):
            if isinstance(layer, nn.Linear) and isinstance(following, nn.RMSNorm):
                layer.weight /= layer.weight.norm(dim=1, keepdim=True)


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    nn.init.zeros_(layer.bias)
    return layer
