"""LAMB (You et al. 2020): Adam's direction, with each tensor's step sized by that tensor's norm."""

import torch
from torch import Tensor

from sf_core.learning.adam import Adam

WEIGHT_DECAY = 1e-4
LEAST_TRUST = 0.01
LARGEST_NORM = 10.0  # a larger tensor takes no larger steps


class Lamb(Adam):
    """The LAMB optimiser, with the state and gradient clipping of `Adam`."""

    def _update_parameters(self, by_index: dict[int, Tensor], non_finite: Tensor) -> None:
        """Update the parameters. A non-finite step is weighted by zero rather than skipped, to avoid a host sync."""
        beta1, beta2, finite = self.config.adam_beta1, self.config.adam_beta2, (~non_finite).float()
        for index, gradient in by_index.items():
            weights, state = self.parameters[index], self.state_of(index)
            gradient.masked_fill_(non_finite, 0.0)
            steps = state["step"].add_(finite).clamp(min=1)
            mean = state["exp_avg"].lerp_(gradient, finite * (1 - beta1)) / (1 - beta1**steps)
            square = state["exp_avg_sq"].lerp_(gradient.square(), finite * (1 - beta2)) / (1 - beta2**steps)
            direction = mean / (square.sqrt() + self.config.adam_eps) + WEIGHT_DECAY * weights
            size, length = weights.norm().clamp(max=LARGEST_NORM), direction.norm()
            trust = torch.where((size > 0) & (length > 0), size / length, 1.0).clamp(min=LEAST_TRUST)
            weights -= direction * (finite * self.lr * trust)
