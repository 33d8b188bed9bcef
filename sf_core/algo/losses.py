"""PPO's losses (Schulman et al. 2017), per sample, and the masked statistics that reduce them."""

import math

import torch
from torch import Tensor

RATIO_LIMIT = 20.0  # the clipped objective is unbounded where the ratio is large and the advantage negative


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, values, 0.0).sum() / valid.sum().clamp(min=1)


def standardized(values: Tensor, valid: Tensor) -> Tensor:
    """Zero mean and unit deviation over the valid entries."""
    centred = torch.where(valid, values - masked_mean(values, valid), 0.0)
    variance = centred.square().sum() / (valid.sum() - 1).clamp(min=1)
    return centred / variance.sqrt().clamp(min=1e-7)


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
