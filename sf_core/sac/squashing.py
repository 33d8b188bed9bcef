"""The distribution of SAC's actions: tanh of a Gaussian."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sf_core.envs.actions import ActionPart
from sf_core.models.distributions import HALF_LOG_TWO_PI, LOG_STDDEV_LIMIT


def squashed_sample(parameters: Tensor, parts: Sequence[ActionPart], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise into actions in -1 to 1, and return them with their log-probabilities.

    `parameters` are those of `ActionDistribution`. Both results have gradients, which are finite at any mean.
    """
    pieces = parameters.split([part.size for part in parts for _ in range(2)], -1)
    means = torch.cat(pieces[::2], -1)
    log_stddevs = torch.cat(pieces[1::2], -1).clamp(-LOG_STDDEV_LIMIT, LOG_STDDEV_LIMIT)
    drawn = torch.addcmul(means, log_stddevs.exp(), noise)
    # This is log(1 - tanh^2), which would round to -inf if it were written so.
    log_slopes = 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn))
    return drawn.tanh(), -(noise.square() / 2 + log_stddevs + HALF_LOG_TWO_PI + log_slopes).sum(-1)
