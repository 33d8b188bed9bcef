"""How unlike an observation is to all those seen so far, as an intrinsic reward."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sf_core.algo.advantages import discounted_sums
from sf_core.envs.observations import ObservationField
from sf_core.models.normalizers import Normalizer
from sf_core.sampling.rollout_buffers import Trajectories

FEATURES = 256
MOST_PIXELS = 256  # of each image that are read


class Novelty(nn.Module):
    """The elliptical bonus of E3B (Henaff et al. 2022, arXiv:2210.05805), counted over the whole run.

        bonus = sqrt(f' C^-1 f),  where C = I + the sum of f f' over every observation so far

    For one-hot features f, it is 1 / sqrt(1 + visits). Here f is a fixed random layer over the standardised
    observation, so nothing is trained. It works on the host, whichever device learns.
    """

    projection: Tensor
    biases: Tensor
    covariance: Tensor

    def __init__(self, fields: Sequence[ObservationField], seed: int) -> None:
        super().__init__()
        self._fields = fields
        size = self._flattened({field.key: torch.zeros(1, *field.shape) for field in fields}).shape[1]
        generator = torch.Generator().manual_seed(seed)
        self.obs_normalizer, self.returns_normalizer = Normalizer((size,), True), Normalizer((1,), True)
        self.register_buffer("projection", torch.randn(size, FEATURES, generator=generator) / math.sqrt(size))
        self.register_buffer("biases", 2 * torch.rand(FEATURES, generator=generator) - 1)
        self.register_buffer("covariance", torch.eye(FEATURES, dtype=torch.float64))

    def forward(self, rows: Trajectories[Tensor], gamma: float) -> Tensor:
        """Count the observations that the steps led to, and return their rewards, [T, N].

        The rewards have a mean of zero, so neither a long episode nor a short one gains by itself, and their return
        has a deviation of about 1. The step that ends an episode earns nothing, since it leads to a reset.
        """
        earns, rewards = rows.valid & ~rows.episode_starts[1:], torch.zeros(rows.valid.shape)
        if not earns.any():
            return rewards
        bonuses = self._bonuses(self._flattened({key: obs[1:].flatten(0, 1) for key, obs in rows.obs.items()}), earns)
        rewards[earns] = (bonuses / bonuses.mean() - 1).float()
        self.returns_normalizer.update(discounted_sums(rewards.clone(), earns * gamma).view(-1, 1))
        return rewards * self.returns_normalizer.scale

    def _bonuses(self, inputs: Tensor, chosen: Tensor) -> Tensor:
        self.obs_normalizer.update(inputs := inputs[chosen.flatten()])
        features = torch.addmm(self.biases, self.obs_normalizer(inputs), self.projection).relu().double()
        self.covariance.addmm_(features.T, features)
        root = torch.linalg.cholesky(self.covariance)
        return torch.linalg.solve_triangular(root, features.T, upper=False).norm(dim=0)

    def _flattened(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Join observations, [samples, ...], into [samples, size], with evenly spaced pixels of each image."""
        parts = []
        for field in self._fields:
            values = obs[field.key]
            if field.is_image:
                step = math.ceil(math.sqrt(math.prod(field.shape[:2]) / MOST_PIXELS))
                values = values[:, ::step, ::step]
            parts.append(values.flatten(1).float())
        return torch.cat(parts, 1)
