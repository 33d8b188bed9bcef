"""Advantage estimation with GAE and V-trace. Tensors are [T, N]: rollout length by number of trajectories.

`next_values` is the value of the state that each step led to, so zero after a termination. `continues` is false where
step t + 1 does not follow from step t, as at the end of any episode.
"""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, gamma: float | Tensor, gae_lambda: float
) -> Tensor:
    """Compute GAE (Schulman et al. 2016): A_t = r_t + gamma V'_t - V_t + gamma lambda c_t A_(t+1)."""
    return _sum_backwards(rewards + gamma * next_values - values, continues * (gamma * gae_lambda))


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
    corrections = _sum_backwards(rhos * errors, gamma * continues * traces)
    later = torch.cat([continues[:-1] * corrections[1:], torch.zeros_like(errors[:1])])
    return rhos * (errors + gamma * later), corrections


def _sum_backwards(sums: Tensor, decays: Tensor) -> Tensor:
    """Compute S_t = sums_t + decays_t S_(t+1), overwriting both arguments."""
    # Each pass doubles the number of steps that a row has summed, so log2(T) passes are enough.
    span = 1
    while span < len(sums):
        sums[:-span] = torch.addcmul(sums[:-span], decays[:-span], sums[span:])
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return sums
