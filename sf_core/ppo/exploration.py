"""What keeps a policy exploring: a floor under its entropy, and a reward for novelty while no other is being found.

Novelty is how unlike an observation is to those of its episode, and to those of the whole run. Both parts are built on
the elliptical bonus of E3B (Henaff et al. 2022, arXiv:2210.05805), for features f of the observation:

    b = f' C^-1 f,  where C = a multiple of I + the sum of f f' over the observations so far, this one included

For one-hot features, b is about 1 / visits. The episode's bonus is b, and the run's is the square root of b. E3B has
only the episode's, and learns its features. Here f is a fixed random layer, so nothing is trained. All of it works on
the host, whichever device learns.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.config.sections import RewardConfig
from sf_core.envs.actions import ActionLayout
from sf_core.envs.observations import ObservationField
from sf_core.envs.spaces import MASK_KEY
from sf_core.learning.optimizers import faded
from sf_core.learning.rewards import scaled_rewards
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.distributions import gaussian_entropy
from sf_core.models.normalizers import Normalizer, ReturnsNormalizer
from sf_core.ppo.flags import ExplorationConfig
from sf_core.ppo.loss import discounted_sums
from sf_core.sampling.rollout_buffers import Trajectories

log = logging.getLogger(__name__)


# The weight grows by this for each nat that the entropy is below its floor, per column of the action.
WEIGHT_PER_NAT = 0.3
PATIENCE_BUDGET_SHARE = 0.2
SHORT_PATIENCE = 4096
LONGEST_PATIENCE = 200_000  # Both are in frames.
ENOUGH_REWARDS = 20
USUAL_HORIZON = 100  # A reward for every step adds up over this many steps.
NEGLIGIBLE_RETURN = 0.1  # This is a share of a usual reward.

RUN_FEATURES = 256
EPISODE_FEATURES = 64
EPISODE_PRIOR = 0.3  # Every observation starts an episode with this many visits.
# An image is read as the mean colours of its cells, since a fine texture would stay new for ever. An episode's cells
# are whole rows, so that turning on the spot is not as new as entering a room.
RUN_CELLS = (4, 4)
EPISODE_CELLS = (4, 1)
SAMPLED_SIDE = 32  # At most this many pixels are read along an image's shorter side.


def entropy_floor(actions: ActionLayout, share: float, initial_stddev: float, allowed: np.ndarray | None) -> float:
    """Compute `share` of the choices' largest entropy, plus that of Gaussians with `share` of their first deviation.

    `allowed` is the action masks, [samples, options of all choices], over which the largest entropy is averaged.
    """
    options = np.array([actions.choices])
    if allowed is not None:
        options = np.add.reduceat(allowed, np.cumsum([0, *actions.choices[:-1]]), 1, np.int64).clip(min=1)
    of_each_real = gaussian_entropy(math.log(share * initial_stddev))
    return share * float(np.log(options).sum(1).mean()) + actions.reals * of_each_real


class EntropyFloor:
    """Adds to the weight of the exploration loss in proportion to how far the entropy is below a falling floor."""

    def __init__(self, model: ActorCritic, config: ExplorationConfig) -> None:
        self.entropy = math.inf  # This is the last update's.
        self._actions = model.spec.actions
        self._stddev = model.config.initial_stddev
        self._share = config.entropy_floor
        self._env_steps = config.entropy_floor_env_steps or 1

    def added_weight(self, rows: Trajectories[Tensor], env_steps: int) -> float:
        """Return what to add for an update on `rows`, after `env_steps` frames."""
        if not (share := faded(self._share, env_steps / self._env_steps)):
            return 0.0
        allowed = rows.obs[MASK_KEY].numpy()[:-1][rows.valid.numpy()] if MASK_KEY in rows.obs else None
        if allowed is not None and not len(allowed):  # Only other ranks have samples.
            return 0.0
        floor = entropy_floor(self._actions, share, self._stddev, allowed)
        return WEIGHT_PER_NAT * max(0.0, floor - self.entropy) / self._actions.columns


class IntrinsicReward:
    """Decides whether novelty is rewarded, and how much.

    A reward counts as found at a step that pays something other than the usual reward, or that ends an episode whose
    steps pay enough for its length to matter. Novelty distracts from rewards that chance can find. So the automatic
    mode waits until none has been found for a long time, and ends for good once there have been enough. Where
    every step pays, it hardly waits for the first: the critic's errors are then large, and the policy drifts on them.
    """

    def __init__(self, model: ActorCritic, config: ExplorationConfig, env_step_budget: int, seed: int) -> None:
        self._fields = model.spec.observations.fields
        self._relative = model.config.is_relative
        self._config = config
        self._seed = seed
        self._patience = min(PATIENCE_BUDGET_SHARE * env_step_budget, LONGEST_PATIENCE)
        self._unit = 1.0
        self._usual: float | None = None
        self._found = 0
        self._last_found_at = 0
        self._novelty: Novelty | None = None

    @property
    def is_on(self) -> bool:
        return self._novelty is not None

    @property
    def weight(self) -> float:
        """The deviation that the intrinsic return is given once it is on, in the units of scaled rewards."""
        config = self._config
        share = {"off": 0.0, "auto": faded(1.0, self._found / ENOUGH_REWARDS), "on": 1.0}[config.intrinsic_reward]
        return share * config.intrinsic_reward_coeff * max(self._unit, self._usual_return)

    def for_batch(self, rows: Trajectories[Tensor], config: RewardConfig, unit: float, env_steps: int) -> Tensor | None:
        """Take note of a batch in host memory, and return its intrinsic rewards, [T, N], or None if there are none.

        `unit` is the size of the scaled rewards so far.
        """
        self._unit = unit
        if self.weight and rows.valid.any() and (found := self._count_rewards(rows, config)):
            self._found = self._found + found
            self._last_found_at = env_steps
        patience = min(self._patience, SHORT_PATIENCE) if self._steps_pay and not self._found else self._patience
        is_due = self._config.intrinsic_reward == "on" or env_steps - self._last_found_at >= patience
        if not self.weight:
            self._novelty = None
        elif is_due and self._novelty is None:
            log.info("The agent is now rewarded for novelty too. Scores leave that intrinsic reward out.")
            self._novelty = Novelty(self._fields, self._relative, self._seed)
        return None if self._novelty is None else self.weight * self._novelty(rows, config.gamma)

    def state_dict(self) -> dict[str, Any]:
        novelty = self._novelty and {name: tensor.clone() for name, tensor in self._novelty.state_dict().items()}
        counts = {"rewards_found": self._found, "last_found_at": self._last_found_at}
        return {"usual_reward": self._usual, **counts, "novelty": novelty}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual = None if state["usual_reward"] is None else float(state["usual_reward"])
        self._found = int(state["rewards_found"])
        self._last_found_at = int(state["last_found_at"])
        self._novelty = None
        if state["novelty"]:
            self._novelty = Novelty(self._fields, self._relative, self._seed)
            self._novelty.load_state_dict(state["novelty"])

    def _count_rewards(self, rows: Trajectories[Tensor], config: RewardConfig) -> int:
        rewards = scaled_rewards(rows.rewards[rows.valid], config)
        self._usual = float(rewards.median()) if self._usual is None else self._usual
        ends = rows.terminated[rows.valid] & self._steps_pay
        return int(((rewards != self._usual) | ends).sum())

    @property
    def _steps_pay(self) -> bool:
        return self._usual_return > NEGLIGIBLE_RETURN * self._unit

    @property
    def _usual_return(self) -> float:
        return abs(self._usual or 0.0) * USUAL_HORIZON


class RandomFeatures(nn.Module):
    """A fixed random layer over the standardised observation, with each image averaged into `cells`."""

    projection: Tensor
    biases: Tensor

    def __init__(
        self, fields: Sequence[ObservationField], cells: tuple[int, int], count: int, relative: bool, seed: int
    ) -> None:
        super().__init__()
        self._fields = fields
        self._cells = cells
        size = self._flattened({field.key: torch.zeros(1, *field.shape) for field in fields}).shape[1]
        generator = torch.Generator().manual_seed(seed)
        self.normalizer = Normalizer((size,), True, relative)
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

    def __init__(self, fields: Sequence[ObservationField], relative: bool, seed: int) -> None:
        super().__init__()
        self.features = RandomFeatures(fields, RUN_CELLS, RUN_FEATURES, relative, seed)
        self.register_buffer("covariance", torch.eye(RUN_FEATURES, dtype=torch.float64))

    def forward(self, obs: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """Count the `chosen` observations, [T, N], and return their bonuses, [chosen]."""
        features = self.features(obs, chosen)
        self.covariance.addmm_(features.T, features)
        root = torch.linalg.cholesky(self.covariance)
        return torch.linalg.solve_triangular(root, features.T, upper=False).norm(dim=0)


class EpisodeBonus(nn.Module):
    """1 / visits within the episode. It keeps an agent moving on through a maze that it has seen before."""

    def __init__(self, fields: Sequence[ObservationField], relative: bool, seed: int) -> None:
        super().__init__()
        self.features = RandomFeatures(fields, EPISODE_CELLS, EPISODE_FEATURES, relative, seed)
        self._prior = EPISODE_PRIOR * torch.eye(EPISODE_FEATURES, dtype=torch.float64)
        # The keys are agents. These are not saved, since a resume starts new episodes.
        self._covariances: dict[int, Tensor] = {}

    def forward(self, obs: Mapping[str, Tensor], valid: Tensor, starts: Tensor, agents: Sequence[int]) -> Tensor:
        """Count the `valid` observations and return their bonuses. All are [T, N], and an agent's are in order."""
        features = torch.zeros(*valid.shape, EPISODE_FEATURES, dtype=torch.float64)
        features[valid] = nn.functional.normalize(self.features(obs, valid))
        columns = map(self._for_trajectory, features.unbind(1), starts.unbind(1), agents)
        return torch.stack(list(columns), 1)

    def _for_trajectory(self, features: Tensor, starts: Tensor, agent: int) -> Tensor:
        bonuses = []
        covariance = self._covariances.get(agent, self._prior)
        for episode in features.tensor_split(starts.nonzero()[:, 0]):
            # The Cholesky factor's diagonal conditions each step on the earlier ones, with no loop over steps.
            gram = episode @ torch.linalg.solve(covariance, episode.T) + torch.eye(len(episode))
            bonuses.append(1 - torch.linalg.cholesky(gram).diagonal() ** -2)
            self._covariances[agent] = covariance.addmm(episode.T, episode)
            covariance = self._prior
        return torch.cat(bonuses)


class Novelty(nn.Module):
    """The product of the run's bonus and the episode's.

    The product is after Henaff et al. 2023 (arXiv:2306.03236), whose factor for the run is RND or NovelD. Ours is
    elliptical too.
    """

    def __init__(self, fields: Sequence[ObservationField], relative: bool, seed: int) -> None:
        super().__init__()
        self.in_run = RunBonus(fields, relative, seed)
        self.in_episode = EpisodeBonus(fields, relative, seed)
        self.returns_normalizer = ReturnsNormalizer(True, relative)

    def forward(self, rows: Trajectories[Tensor], gamma: float) -> Tensor:
        """Count the observations that the steps led to, and return their rewards, [T, N].

        The rewards have a mean of zero, so neither a long episode nor a short one gains by itself, and their return
        has a deviation of about 1. The step that ends an episode earns nothing, since it leads to a reset.
        """
        obs = {key: values[1:] for key, values in rows.obs.items()}
        starts = rows.episode_starts[1:]
        earns = rows.valid & ~starts
        rewards = torch.zeros(rows.valid.shape)
        in_episode = self.in_episode(obs, rows.valid, starts, rows.agent_ids[0].tolist())
        if not earns.any():
            return rewards
        bonuses = self.in_run(obs, earns) * in_episode[earns]
        rewards[earns] = (bonuses / bonuses.mean() - 1).float()
        self.returns_normalizer.update(discounted_sums(rewards.clone(), earns * gamma).view(-1, 1))
        return rewards * self.returns_normalizer.scale
