"""PPO's losses (Schulman et al. 2017), per sample, and the masked statistics that reduce them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

RATIO_LIMIT = 20.0  # the clipped objective is unbounded where the ratio is large and the advantage negative


class ValidSamples:
    """Statistics over the valid entries alone."""

    def __init__(self, valid: Tensor) -> None:
        self._valid, self._count = valid, valid.sum(dtype=torch.float32).clamp_(min=1)

    def mean(self, values: Tensor) -> Tensor:
        return self.means([values])[0]

    def means(self, several: Sequence[Tensor]) -> Tensor:
        """One for each tensor, in as few operations as one alone would take."""
        return torch.where(self._valid, torch.stack(list(several)), 0.0).flatten(1).sum(1) / self._count

    def weights(self) -> Tensor:
        """They sum to one."""
        return self._valid / self._count

    def standardized(self, values: Tensor, least_deviation: float) -> Tensor:
        """Zero mean, and unit deviation unless theirs is below `least_deviation`."""
        centred = torch.where(self._valid, values - self.mean(values), 0.0)
        variance = centred.square().sum() / (self._count - 1).clamp_(min=1)
        return centred / variance.sqrt_().clamp_(min=least_deviation)


def probability_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    limit = math.log(RATIO_LIMIT)
    return (log_probs - old_log_probs).clamp(-limit, limit).exp()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-min(ratio A, clipped ratio A), with the ratio clipped to [1 / (1 + clip), 1 + clip]."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 / (1 + clip), 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """The larger squared error: of the new value, or of the new value held within `clip` of the old."""
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - targets).square(), (held - targets).square())
