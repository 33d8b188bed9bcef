"""How unlike an observation is to those of its episode and of the whole run, as an intrinsic reward.

Both parts are built on the elliptical bonus of E3B (Henaff et al. 2022, arXiv:2210.05805), for features f of the
observation:

    b = f' C^-1 f,  where C = a multiple of I + the sum of f f' over the observations so far, this one included

For one-hot features, b is about 1 / visits. The episode's bonus is b, and the run's is the square root of b. E3B has
only the episode's, and learns its features. Here f is a fixed random layer, so nothing is trained. All of it works on
the host, whichever device learns.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sf_core.algo.advantages import discounted_sums
from sf_core.envs.observations import ObservationField
from sf_core.models.normalizers import Normalizer
from sf_core.sampling.rollout_buffers import Trajectories

RUN_FEATURES, EPISODE_FEATURES = 256, 64
EPISODE_PRIOR = 0.3  # the visits that every observation starts an episode with
# An image is read as the mean colours of its cells, since a fine texture would stay new for ever. An episode's cells
# are whole rows, so that turning on the spot is not as new as entering a room.
RUN_CELLS, EPISODE_CELLS = (4, 4), (4, 1)
SAMPLED_SIDE = 32  # the most pixels along its shorter side that are read


class RandomFeatures(nn.Module):
    """A fixed random layer over the standardised observation, with each image averaged into `cells`."""

    projection: Tensor
    biases: Tensor

    def __init__(self, fields: Sequence[ObservationField], cells: tuple[int, int], count: int, seed: int) -> None:
        super().__init__()
        self._fields, self._cells = fields, cells
        size = self._flattened({field.key: torch.zeros(1, *field.shape) for field in fields}).shape[1]
        generator = torch.Generator().manual_seed(seed)
        self.normalizer = Normalizer((size,), True)
        self.register_buffer("projection", torch.randn(size, count, generator=generator) / math.sqrt(size))
        self.register_buffer("biases", 2 * torch.rand(count, generator=generator) - 1)

    def forward(self, obs: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """Return the features, [chosen, count], of the `chosen` observations, [T, N], which the statistics take in."""
        inputs = self._flattened({key: values.flatten(0, 1) for key, values in obs.items()})[chosen.flatten()]
        self.normalizer.update(inputs)
        return torch.addmm(self.biases, self.normalizer(inputs), self.projection).relu().double()

    def _flattened(self, obs: Mapping[str, Tensor]) -> Tensor:
        parts = (self._averaged(obs[field.key]) if field.is_image else obs[field.key] for field in self._fields)
        return torch.cat([part.flatten(1).float() for part in parts], 1)

    def _averaged(self, images: Tensor) -> Tensor:
        step = math.ceil(min(images.shape[1:3]) / SAMPLED_SIDE)
        return nn.functional.adaptive_avg_pool2d(images[:, ::step, ::step].permute(0, 3, 1, 2).float(), self._cells)


class RunBonus(nn.Module):
    """1 / sqrt(visits) over the whole run. It leads to what no episode has reached, such as a hilltop."""

    covariance: Tensor

    def __init__(self, fields: Sequence[ObservationField], seed: int) -> None:
        super().__init__()
        self.features = RandomFeatures(fields, RUN_CELLS, RUN_FEATURES, seed)
        self.register_buffer("covariance", torch.eye(RUN_FEATURES, dtype=torch.float64))

    def forward(self, obs: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """Count the `chosen` observations, [T, N], and return their bonuses, [chosen]."""
        features = self.features(obs, chosen)
        self.covariance.addmm_(features.T, features)
        root = torch.linalg.cholesky(self.covariance)
        return torch.linalg.solve_triangular(root, features.T, upper=False).norm(dim=0)


class EpisodeBonus(nn.Module):
    """1 / visits within the episode. It keeps an agent moving on through a maze that it has seen before."""

    def __init__(self, fields: Sequence[ObservationField], seed: int) -> None:
        super().__init__()
        self.features = RandomFeatures(fields, EPISODE_CELLS, EPISODE_FEATURES, seed)
        self._prior = EPISODE_PRIOR * torch.eye(EPISODE_FEATURES, dtype=torch.float64)
        self._covariances: dict[int, Tensor] = {}  # by agent; not saved, since a resume starts new episodes

    def forward(self, obs: Mapping[str, Tensor], valid: Tensor, starts: Tensor, agents: Sequence[int]) -> Tensor:
        """Count the `valid` observations and return their bonuses. All are [T, N], and an agent's are in order."""
        features = torch.zeros(*valid.shape, EPISODE_FEATURES, dtype=torch.float64)
        features[valid] = nn.functional.normalize(self.features(obs, valid))
        columns = map(self._for_trajectory, features.unbind(1), starts.unbind(1), agents)
        return torch.stack(list(columns), 1)

    def _for_trajectory(self, features: Tensor, starts: Tensor, agent: int) -> Tensor:
        bonuses, covariance = [], self._covariances.get(agent, self._prior)
        for episode in features.tensor_split(starts.nonzero()[:, 0]):
            # The Cholesky factor's diagonal conditions each step on the earlier ones, with no loop over steps.
            gram = episode @ torch.linalg.solve(covariance, episode.T) + torch.eye(len(episode))
            bonuses.append(1 - torch.linalg.cholesky(gram).diagonal() ** -2)
            self._covariances[agent], covariance = covariance.addmm(episode.T, episode), self._prior
        return torch.cat(bonuses)


class Novelty(nn.Module):
    """The product of the run's bonus and the episode's.

    The product is after Henaff et al. 2023 (arXiv:2306.03236), whose factor for the run is RND or NovelD. Ours is
    elliptical too.
    """

    def __init__(self, fields: Sequence[ObservationField], seed: int) -> None:
        super().__init__()
        self.in_run, self.in_episode = RunBonus(fields, seed), EpisodeBonus(fields, seed)
        self.returns_normalizer = Normalizer((1,), True)

    def forward(self, rows: Trajectories[Tensor], gamma: float) -> Tensor:
        """Count the observations that the steps led to, and return their rewards, [T, N].

        The rewards have a mean of zero, so neither a long episode nor a short one gains by itself, and their return
        has a deviation of about 1. The step that ends an episode earns nothing, since it leads to a reset.
        """
        obs, starts = {key: values[1:] for key, values in rows.obs.items()}, rows.episode_starts[1:]
        earns, rewards = rows.valid & ~starts, torch.zeros(rows.valid.shape)
        in_episode = self.in_episode(obs, rows.valid, starts, rows.agent_ids[0].tolist())
        if not earns.any():
            return rewards
        bonuses = self.in_run(obs, earns) * in_episode[earns]
        rewards[earns] = (bonuses / bonuses.mean() - 1).float()
        self.returns_normalizer.update(discounted_sums(rewards.clone(), earns * gamma).view(-1, 1))
        return rewards * self.returns_normalizer.scale
