"""Action distributions. Actions are [..., columns], with any leading axes; log-probabilities are [...].

torch.distributions is avoided: its checks make a GPU wait for the host.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from sf_core.algo.ranks import ALONE, Ranks
from sf_core.envs.actions import ActionPart
from sf_core.models.layers import concatenate

MASKED_LOGIT = -1e9  # gives a probability of exactly zero, and nothing becomes NaN
LOG_STDDEV_LIMIT = math.log(1e4)
HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Choices:
    """Independent categorical distributions of equal size. `logits` and `allowed` are [..., choices, options]."""

    def __init__(self, logits: Tensor, allowed: Tensor | None) -> None:
        self.columns = logits.shape[-2]
        self._allowed = allowed
        self._log_probs = (logits if allowed is None else torch.where(allowed, logits, MASKED_LOGIT)).log_softmax(-1)

    def sample(self, generator: torch.Generator | None) -> Tensor:
        # The Gumbel-max trick: an exact categorical sample.
        noise = torch.empty_like(self._log_probs).exponential_(generator=generator).clamp_(min=1e-30)
        return (self._log_probs - noise.log_()).argmax(-1).float()

    def mode(self) -> Tensor:
        return self._log_probs.argmax(-1).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_probs.gather(-1, actions.long().unsqueeze(-1)).sum((-2, -1))

    def clipped_log_prob(self, actions: Tensor, sides: Tensor) -> Tensor:
        return self.log_prob(actions)

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._log_probs).sum((-2, -1))

    def entropy_of_mean(self, weights: Tensor, ranks: Ranks) -> Tensor:
        mean = ranks.total(torch.tensordot(weights, self._log_probs.exp(), weights.dim()))
        return -(mean * mean.clamp(min=1e-30).log()).sum()

    def kl_from(self, other: Self) -> Tensor:
        return (self._log_probs.exp() * (self._log_probs - other._log_probs)).sum((-2, -1))

    def symmetric_kl_from_uniform(self) -> Tensor:
        uniform = Choices(torch.zeros_like(self._log_probs), self._allowed)
        return (self.kl_from(uniform) + uniform.kl_from(self)) / 2


class Gaussian:
    """A diagonal Gaussian. `means` and `log_stddevs` are [..., columns]."""

    def __init__(self, means: Tensor, log_stddevs: Tensor) -> None:
        self.columns = means.shape[-1]
        self._means, self._log_stddevs = means, log_stddevs.clamp(-LOG_STDDEV_LIMIT, LOG_STDDEV_LIMIT)
        self._stddevs = self._log_stddevs.exp()

    def sample(self, generator: torch.Generator | None) -> Tensor:
        return torch.addcmul(self._means, self._stddevs, torch.empty_like(self._means).normal_(generator=generator))

    def mode(self) -> Tensor:
        return self._means

    def log_prob(self, actions: Tensor) -> Tensor:
        scores = (actions - self._means) / self._stddevs
        return -self.columns * HALF_LOG_TWO_PI - torch.addcmul(self._log_stddevs, scores, scores, value=0.5).sum(-1)

    def clipped_log_prob(self, actions: Tensor, sides: Tensor) -> Tensor:
        scores = (actions - self._means) / self._stddevs
        densities = -HALF_LOG_TWO_PI - torch.addcmul(self._log_stddevs, scores, scores, value=0.5)
        return torch.where(sides == 0, densities, torch.special.log_ndtr(-sides * scores)).sum(-1)

    def shortfall(self, stddev: float) -> Tensor:
        return (math.log(stddev) - self._log_stddevs).relu().sum(-1)

    def entropy(self) -> Tensor:
        return self._log_stddevs.sum(-1) + self.columns * (HALF_LOG_TWO_PI + 0.5)

    def kl_from(self, other: Self) -> Tensor:
        spread = (self._stddevs.square() + (self._means - other._means).square()) / other._stddevs.square()
        return (other._log_stddevs - self._log_stddevs + (spread - 1) / 2).sum(-1)


class ActionDistribution:
    """The joint distribution over all parts of an action, which are independent.

    `parameters`, [..., parameters], holds for each part in turn a choice's logits, or a Gaussian's means and then its
    log standard deviations. `allowed` is the action mask, [..., options of all choices].
    """

    def __init__(self, parameters: Tensor, parts: Sequence[ActionPart], allowed: Tensor | None = None) -> None:
        self.parameters = parameters
        self._factors: list = []
        runs = _runs(tuple(parts))
        widths = [part.size * (2 if part.continuous else count) for part, count in runs]
        options = 0
        for (part, count), own in zip(runs, _split(parameters, widths), strict=True):
            if part.continuous:
                self._factors.append(Gaussian(*own.chunk(2, -1)))
                continue
            mask = None if allowed is None else allowed.narrow(-1, options, own.shape[-1]).unflatten(-1, (count, -1))
            self._factors.append(Choices(own.unflatten(-1, (count, -1)), mask))
            options += own.shape[-1]

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        return concatenate([factor.sample(generator) for factor in self._factors], -1)

    def mode(self) -> Tensor:
        return concatenate([factor.mode() for factor in self._factors], -1)

    def log_prob(self, actions: Tensor) -> Tensor:
        own = _split(actions, [factor.columns for factor in self._factors])
        return _total(factor.log_prob(part) for factor, part in zip(self._factors, own, strict=True))

    def clipped_log_prob(self, actions: Tensor, sides: Tensor) -> Tensor:
        """Compute the log-probability of clipped actions.

        `sides` is -1 or 1 where a number is on its lower or upper bound, and so stands for every sample beyond it.
        """
        own = (_split(each, [factor.columns for factor in self._factors]) for each in (actions, sides))
        return _total(factor.clipped_log_prob(*parts) for factor, *parts in zip(self._factors, *own, strict=True))

    def shortfall(self, stddev: float) -> Tensor | float:
        """Add up how far the Gaussians' log standard deviations are below that of `stddev`."""
        return sum(factor.shortfall(stddev) for factor in self._factors if stddev and isinstance(factor, Gaussian))

    def entropy(self) -> Tensor:
        return _total(factor.entropy() for factor in self._factors)

    def entropy_of_mean(self, weights: Tensor, ranks: Ranks = ALONE) -> Tensor:
        """Compute the entropy of the choices' probabilities after averaging them over the leading axes with `weights`.

        It is high if samples prefer different actions, however certain each one is. It needs discrete actions.
        """
        return _total(factor.entropy_of_mean(weights, ranks) for factor in self._factors)

    def kl_from(self, other: Self) -> Tensor:
        """KL(self || other)."""
        return _total(mine.kl_from(theirs) for mine, theirs in zip(self._factors, other._factors, strict=True))

    def symmetric_kl_from_uniform(self) -> Tensor:
        """Compute (KL(p || uniform) + KL(uniform || p)) / 2, for discrete actions.

        Unlike an entropy bonus, this penalty grows without bound as an action's probability nears zero.
        """
        return _total(factor.symmetric_kl_from_uniform() for factor in self._factors)


@functools.cache
def _runs(parts: tuple[ActionPart, ...]) -> list[tuple[ActionPart, int]]:
    """Group adjacent choices of equal size, such as a MultiBinary's, as (part, count), to compute them together."""
    runs = []
    for part, group in itertools.groupby(parts):
        count = len(list(group))
        runs += [(part, 1)] * count if part.continuous else [(part, count)]
    return runs


def _split(tensor: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return tensor.split(widths, -1) if len(widths) > 1 else (tensor,)


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)
