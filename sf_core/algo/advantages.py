"""Advantage estimation. Tensors are time x batch."""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, continues: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al. 2016): A_t = r_t + gamma V'_t - V_t + gamma lambda c_t A_(t+1).

    `next_values` is the value of the state that each step led to, so zero after a termination. `continues` is
    false where the next row does not follow on from this one, as after any episode's end.
    """
    errors = rewards + gamma * next_values - values
    decays = continues * (gamma * gae_lambda)
    # Each pass doubles the steps that a row has summed, and the decay that reaches past them.
    advantages, span = errors, 1
    while span < len(advantages):
        advantages[:-span] = torch.addcmul(advantages[:-span], decays[:-span], advantages[span:])
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return advantages
