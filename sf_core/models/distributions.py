"""Action distributions. Actions are [..., columns], with any leading axes; log-probabilities are [...].

torch.distributions is avoided: its checks make a GPU wait for the host.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from sf_core.envs.actions import ActionPart
from sf_core.models.layers import concatenate
from sf_core.models.ranks import ALONE, Ranks

MASKED_LOGIT = -1e9  # This gives a probability of exactly zero, and nothing becomes NaN.
BELOW_ONE = 1 - 2**-24  # This is the largest such float32.
LOG_STDDEV_LIMIT = math.log(1e4)
HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

Number = TypeVar("Number", float, Tensor)


def gaussian_log_density(scores: Tensor, log_stddevs: Tensor) -> Tensor:
    """Compute the log-density of numbers that lie `scores` standard deviations from their means."""
    return -HALF_LOG_TWO_PI - torch.addcmul(log_stddevs, scores, scores, value=0.5)


def gaussian_entropy(log_stddev: Number) -> Number:
    return log_stddev + HALF_LOG_TWO_PI + 0.5


def draw_noise(
    shape: Sequence[int], reals: int, options: int, generator: torch.Generator | None, device: torch.device
) -> Tensor:
    """Draw what `ActionDistribution.sample` takes: standard normal noise for `reals`, then Gumbel's for `options`."""
    parts = []
    if reals:
        parts.append(torch.empty(*shape, reals, device=device).normal_(generator=generator))
    if options:
        # On a CPU, `exponential_` takes several times as long as this way to the same distribution.
        draw = functools.partial(torch.rand, generator=generator) if generator else torch.rand  # Export takes none.
        uniform = draw(*shape, options, device=device)
        parts.append(uniform.clamp_(1e-30, BELOW_ONE).log_().neg_().log_().neg_())
    return concatenate(parts, -1)


class Normal(NamedTuple):
    """The means and standard deviations of real-valued actions, as tensors or as arrays."""

    mean: Any
    stddev: Any


class Choices:
    """Independent categorical distributions of equal size. `logits` and `allowed` are [..., choices, options]."""

    def __init__(self, logits: Tensor, allowed: Tensor | None) -> None:
        self.columns = logits.shape[-2]
        self.noise_size = logits.shape[-2] * logits.shape[-1]
        self._allowed = allowed
        self._logits = logits if allowed is None else torch.where(allowed, logits, MASKED_LOGIT)
        self._log_probs = self._logits.log_softmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        # The Gumbel-max trick: an exact categorical sample.
        return (self._logits + noise.unflatten(-1, (self.columns, -1))).argmax(-1).float()

    def mode(self) -> Tensor:
        return self._log_probs.argmax(-1).float()

    def marginals(self) -> list[Tensor]:
        return list(self._log_probs.exp().unbind(-2))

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
        self.noise_size = self.columns
        self._means = means
        self._log_stddevs = log_stddevs.clamp(-LOG_STDDEV_LIMIT, LOG_STDDEV_LIMIT)
        self._stddevs = self._log_stddevs.exp()

    def sample(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self._means, self._stddevs, noise)

    def mode(self) -> Tensor:
        return self._means

    def marginals(self) -> list[Normal]:
        return [Normal(self._means, self._stddevs)]

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_prob_of_noise((actions - self._means) / self._stddevs)

    def log_prob_of_noise(self, noise: Tensor) -> Tensor:
        return gaussian_log_density(noise, self._log_stddevs).sum(-1)

    def clipped_log_prob(self, actions: Tensor, sides: Tensor) -> Tensor:
        scores = (actions - self._means) / self._stddevs
        densities = gaussian_log_density(scores, self._log_stddevs)
        return torch.where(sides == 0, densities, torch.special.log_ndtr(-sides * scores)).sum(-1)

    def shortfall(self, stddev: float) -> Tensor:
        return (math.log(stddev) - self._log_stddevs).relu().sum(-1)

    def entropy(self) -> Tensor:
        return gaussian_entropy(self._log_stddevs).sum(-1)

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
        for (part, count), part_parameters in zip(runs, _split(parameters, widths), strict=True):
            if part.continuous:
                self._factors.append(Gaussian(*part_parameters.chunk(2, -1)))
                continue
            mask = (
                None
                if allowed is None
                else allowed.narrow(-1, options, part_parameters.shape[-1]).unflatten(-1, (count, -1))
            )
            self._factors.append(Choices(part_parameters.unflatten(-1, (count, -1)), mask))
            options += part_parameters.shape[-1]

    def sample(self, noise: Tensor) -> Tensor:
        """Turn the result of `draw_noise` into actions. It may have spare columns between its two kinds."""
        return concatenate([factor.sample(part) for factor, part in self._with_noise(noise)], -1)

    def squashed_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sample Gaussians and squash them by tanh, as SAC does. Returns the actions and their log-probabilities.

        Both have gradients, which are finite at any mean.
        """
        drawn = self.sample(noise)
        # This is log(1 - tanh^2), which would round to -inf if it were written so.
        log_slopes = 2 * (math.log(2) - drawn - torch.nn.functional.softplus(-2 * drawn))
        log_probs = _total(factor.log_prob_of_noise(part) for factor, part in self._with_noise(noise))
        return drawn.tanh(), log_probs - log_slopes.sum(-1)

    def mode(self) -> Tensor:
        return concatenate([factor.mode() for factor in self._factors], -1)

    def marginals(self) -> list[Tensor | Normal]:
        """Describe each part of the action: a choice by its options' probabilities, and real numbers by a Normal."""
        return [marginal for factor in self._factors for marginal in factor.marginals()]

    def log_prob(self, actions: Tensor) -> Tensor:
        parts = _split(actions, [factor.columns for factor in self._factors])
        return _total(factor.log_prob(part) for factor, part in zip(self._factors, parts, strict=True))

    def clipped_log_prob(self, actions: Tensor, sides: Tensor) -> Tensor:
        """Compute the log-probability of clipped actions.

        `sides` is -1 or 1 where a number is on its lower or upper bound, and so stands for every sample beyond it.
        """
        pairs = (_split(each, [factor.columns for factor in self._factors]) for each in (actions, sides))
        return _total(factor.clipped_log_prob(*parts) for factor, *parts in zip(self._factors, *pairs, strict=True))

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

    def _with_noise(self, noise: Tensor) -> Iterator[tuple[Any, Tensor]]:
        options = sum(factor.noise_size for factor in self._factors if isinstance(factor, Choices))
        starts = {Gaussian: 0, Choices: noise.shape[-1] - options}
        for factor in self._factors:
            yield factor, noise.narrow(-1, starts[type(factor)], factor.noise_size)
            starts[type(factor)] += factor.noise_size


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
