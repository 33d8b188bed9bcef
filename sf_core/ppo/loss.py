"""The mathematics of PPO (Schulman et al. 2017, arXiv:1707.06347), as pure functions: the loss and the advantages.

For the advantages, tensors are [T, N]: rollout length by number of trajectories. `next_values` is the value of the
state that each step led to, so zero after a termination. `continues` is false where step t + 1 does not follow from
step t, as at the end of any episode.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sf_core.models.ranks import ALONE, Moments, Ranks
from sf_core.ppo.flags import LossConfig

RATIO_LIMIT = 20.0  # The clipped objective is unbounded where the ratio is large and the advantage negative.


class Loss(NamedTuple):
    """A minibatch's loss, and the parts that its statistics are made from."""

    total: Tensor  # This is a scalar.
    names: list[str]
    terms: Tensor  # [len(names)]: the weighted means, which add up to `total`
    ratio: Tensor  # Each sample has one.


def ppo_loss(
    *,
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    entropies: Tensor | None,
    other_terms: Mapping[str, Tensor],
    valid: "ValidSamples",
    config: LossConfig,
) -> Loss:
    """Compute PPO's loss, which is equation 9 of the paper, negated, with a clipped value error.

        r    = exp(log_probs - old_log_probs)
        loss = mean[ - min(r A, clip(r, 1 / (1 + ppo_clip_ratio), 1 + ppo_clip_ratio) A)
                     + value_loss_coeff * max((V - R)^2, (clip(V, V_old +- ppo_clip_value) - R)^2)
                     - exploration_loss_coeff * entropy
                     + other terms ]

    A is `advantages`, V is `values` and R is `returns`. Every tensor has the same shape, with one element per sample.
    The old ones come from the policy that acted. Without `entropies` there is no entropy bonus. `other_terms` are
    already weighted. The mean is over the valid samples of all ranks, so that their gradients can be summed.
    """
    ratio = probability_ratio(log_probs, old_log_probs)
    terms = {
        "policy_loss": clipped_policy_loss(ratio, advantages, config.ppo_clip_ratio),
        "value_loss": config.value_loss_coeff * clipped_value_loss(values, old_values, returns, config.ppo_clip_value),
    }
    if entropies is not None:
        terms["exploration_loss"] = -config.exploration_loss_coeff * entropies
    terms |= other_terms
    means = valid.shares(list(terms.values()))
    return Loss(means.sum(), list(terms), means, ratio)


def probability_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Compute how much likelier each action has become, within a factor of `RATIO_LIMIT` either way."""
    limit = math.log(RATIO_LIMIT)
    return (log_probs - old_log_probs).clamp(-limit, limit).exp()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Compute -min(ratio A, clipped ratio A) per sample, with the ratio clipped to [1 / (1 + clip), 1 + clip]."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 / (1 + clip), 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Compute the larger squared error per sample: of the new value, or of that value held within `clip` of the old."""
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - targets).square(), (held - targets).square())


def balance_loss(entropy_of_mean: Tensor, mean_entropy: Tensor, config: LossConfig) -> Tensor:
    """Reward the entropy of a minibatch's mean policy, for as long as the policy ignores its state.

    That entropy less the mean of the samples' own is the mutual information of states and actions. It is zero for a
    policy that is the same everywhere, whether uniform or collapsed onto one action. The weight has no gradient.
    """
    information = entropy_of_mean.detach() - mean_entropy
    reached = (information / config.balance_information).nan_to_num(0.0, 0.0, 0.0)  # A goal of zero is never reached.
    return config.balance_loss_coeff * (reached - 1).clamp(max=0) * entropy_of_mean


class ValidSamples:
    """Statistics over the valid entries of a minibatch, on all ranks together."""

    def __init__(self, valid: Tensor, advantages: Tensor, ranks: Ranks = ALONE) -> None:
        count = valid.sum(dtype=torch.float32)
        mean = torch.where(valid, advantages, 0.0).sum() / count.clamp(min=1)
        centred = torch.where(valid, advantages - mean, 0.0)
        count, mean, self._squares = ranks.merge(Moments(count, mean, centred.square().sum()))
        self._valid = valid
        self._count = count.clamp(min=1)
        self._ranks = ranks
        self._centred = centred if ranks.size == 1 else torch.where(valid, advantages - mean, 0.0)

    def mean(self, values: Tensor) -> Tensor:
        return self._ranks.total(self.shares([values])[0])

    def shares(self, several: Sequence[Tensor]) -> Tensor:
        """Return this rank's part of each tensor's mean, in as few operations as one alone would take."""
        return torch.where(self._valid, torch.stack(list(several)), 0.0).flatten(1).sum(1) / self._count

    def weights(self) -> Tensor:
        """Return each sample's weight in a mean. Over all ranks, they sum to one."""
        return self._valid / self._count

    def standardized_advantages(self, least_deviation: float) -> Tensor:
        """Return the advantages with zero mean, and with unit deviation unless theirs is below `least_deviation`."""
        variance = self._squares / (self._count - 1).clamp_(min=1)
        return self._centred / variance.sqrt_().clamp_(min=least_deviation)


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
    both = torch.where(valid, torch.stack([errors, returns]), 0.0)
    count = valid.sum(dtype=torch.float32)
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
