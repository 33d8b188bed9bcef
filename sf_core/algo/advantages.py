"""Advantage estimation with GAE and V-trace. Tensors are [T, N]: rollout length by number of trajectories.

`next_values` is the value of the state that each step led to, so zero after a termination. `continues` is false where
step t + 1 does not follow from step t, as at the end of any episode.
"""

import torch
from torch import Tensor

from sf_core.algo.ranks import ALONE, Moments, Ranks


def generalized_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, gamma: float | Tensor, gae_lambda: float
) -> Tensor:
    """Compute GAE (Schulman et al. 2016): A_t = r_t + gamma V'_t - V_t + gamma lambda c_t A_(t+1)."""
    return discounted_sums(rewards + gamma * next_values - values, continues * (gamma * gae_lambda))


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    continues: Tensor,
    gamma: float | Tensor,
    rhos: Tensor,
    traces: Tensor,
) -> tuple[Tensor, Tensor]:
    """Compute V-trace (Espeholt et al. 2018). Returns the advantages, and the value targets minus `values`.

    `rhos` and `traces` are the importance ratios, clipped at the paper's rho-bar and c-bar.
    """
    errors = rewards + gamma * next_values - values
    corrections = discounted_sums(rhos * errors, gamma * continues * traces)
    later = torch.cat([continues[:-1] * corrections[1:], torch.zeros_like(errors[:1])])
    return rhos * (errors + gamma * later), corrections


def explained_variance(errors: Tensor, returns: Tensor, valid: Tensor, ranks: Ranks = ALONE) -> Tensor:
    """Compute 1 - Var(errors) / Var(returns) over the valid samples, but at least -1. Errors are returns - values."""
    both, count = torch.where(valid, torch.stack([errors, returns]), 0.0), valid.sum(dtype=torch.float32)
    sums = both.sum((1, 2))
    mean = sums / count.clamp(min=1)
    left, total = ranks.merge(Moments(count, mean, both.square().sum((1, 2)) - sums * mean))[2].unbind()
    return (1 - left / total.clamp(min=1e-12)).clamp(-1, 1)


def discounted_sums(sums: Tensor, decays: Tensor) -> Tensor:
    """Compute S_t = sums_t + decays_t S_(t+1), overwriting both arguments."""
    # Each pass doubles the number of steps that a row has summed, so log2(T) passes are enough.
    span = 1
    while span < len(sums):
        sums[:-span] = torch.addcmul(sums[:-span], decays[:-span], sums[span:])
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return sums
