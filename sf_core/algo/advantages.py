"""Advantage estimation. Tensors are time x batch.

`next_values` is the value of the state that each step led to, so zero after a termination. `continues` is false where
the next row does not follow on from this one, as after any episode's end.
"""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, gamma: float | Tensor, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al. 2016): A_t = r_t + gamma V'_t - V_t + gamma lambda c_t A_(t+1)."""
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
    """V-trace (Espeholt et al. 2018): the advantages, and by how much each value should rise.

    `rhos` and `traces` are the probability ratios under their two limits.
    """
    errors = rewards + gamma * next_values - values
    corrections = _sum_backwards(rhos * errors, gamma * continues * traces)
    later = torch.cat([continues[:-1] * corrections[1:], torch.zeros_like(errors[:1])])
    return rhos * (errors + gamma * later), corrections


def _sum_backwards(sums: Tensor, decays: Tensor) -> Tensor:
    """S_t = terms_t + decay_t S_(t+1), in place."""
    # Each pass doubles the steps that a row has summed, and the decay that reaches past them.
    span = 1
    while span < len(sums):
        sums[:-span] = torch.addcmul(sums[:-span], decays[:-span], sums[span:])
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return sums
