"""PPO's losses (Schulman et al. 2017), per sample, and the masked statistics that reduce them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sf_core.algo.ranks import ALONE, Moments, Ranks

RATIO_LIMIT = 20.0  # the clipped objective is unbounded where the ratio is large and the advantage negative


class ValidSamples:
    """Statistics over the valid entries of a minibatch, on all ranks together."""

    def __init__(self, valid: Tensor, advantages: Tensor, ranks: Ranks = ALONE) -> None:
        count = valid.sum(dtype=torch.float32)
        mean = torch.where(valid, advantages, 0.0).sum() / count.clamp(min=1)
        centred = torch.where(valid, advantages - mean, 0.0)
        count, mean, self._squares = ranks.merge(Moments(count, mean, centred.square().sum()))
        self._valid, self._count, self._ranks = valid, count.clamp(min=1), ranks
        self._centred = centred if ranks.size == 1 else torch.where(valid, advantages - mean, 0.0)

    def mean(self, values: Tensor) -> Tensor:
        return self._ranks.total(self.shares([values])[0])

    def shares(self, several: Sequence[Tensor]) -> Tensor:
        """This rank's part of each tensor's mean, in as few operations as one alone would take."""
        return torch.where(self._valid, torch.stack(list(several)), 0.0).flatten(1).sum(1) / self._count

    def weights(self) -> Tensor:
        """They sum to one."""
        return self._valid / self._count

    def standardized_advantages(self, least_deviation: float) -> Tensor:
        """Zero mean, and unit deviation unless theirs is below `least_deviation`."""
        variance = self._squares / (self._count - 1).clamp_(min=1)
        return self._centred / variance.sqrt_().clamp_(min=least_deviation)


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
