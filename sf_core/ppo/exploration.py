"""What keeps a policy exploring: a floor under its entropy, and a reward for novelty while no other is being found.

Novelty is how unlike an observation is to those of its episode, and to those of the whole run. Both parts are built on
the elliptical bonus of E3B (Henaff et al. 2022, arXiv:2210.05805), for features f of the observation:

    b = f' C^-1 f,  where C = a multiple of I + the sum of f f' over the observations so far, this one included

For one-hot features, b is about 1 / visits. The episode's bonus is b, and the run's is the square root of b. E3B has
only the episode's, and learns its features. Here f is a fixed random layer, so nothing is trained. It is computed on
the learner's device, for a whole batch at once, and with masks, so that the host never waits.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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

# A bonus costs the square of its features, and a few numbers need fewer to be told apart.
RUN_FEATURES_PER_INPUT = 16
FEWEST_RUN_FEATURES = 64
MOST_RUN_FEATURES = 256
MOST_EPISODE_FEATURES = 64  # Up to this, the episode's bonus has half as many as the run's.
EPISODE_PRIOR = 0.3  # Every observation starts an episode with this many visits.
# An image is read as the mean colours of its cells, since a fine texture would stay new for ever. An episode's cells
# are whole rows, so that turning on the spot is not as new as entering a room.
RUN_CELLS = (4, 4)
EPISODE_CELLS = (4, 1)
SAMPLES_PER_PIECE = 8192  # A piece's features take 16 MB as float64.
STEPS_PER_BLOCK = 32  # The episode's bonus costs the square of this for each block of a trajectory.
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
        self._device = model.device
        self._spec = model.spec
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

    def note_rewards(self, rows: Trajectories[Tensor], config: RewardConfig, unit: float, env_steps: int) -> None:
        """Switch novelty on or off for a batch. `unit` is the size of the scaled rewards so far."""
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
            self._novelty = self._new_novelty()

    def bonuses(self, rows: Trajectories[Tensor], agents: Tensor, gamma: float) -> Tensor | None:
        """Return the intrinsic rewards, [T, N], of a batch on the model's device, or None if there are none.

        `agents`, [N], says whose each trajectory is.
        """
        if self._novelty is None:
            return None
        return self.weight * self._novelty(replace(rows, obs=self._spec.by_field(rows.obs)), agents.tolist(), gamma)

    def state_dict(self) -> dict[str, Any]:
        tensors = self._novelty.state_dict() if self._novelty else {}
        novelty = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()} or None
        counts = {"rewards_found": self._found, "last_found_at": self._last_found_at}
        return {"usual_reward": self._usual, **counts, "novelty": novelty}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual = None if state["usual_reward"] is None else float(state["usual_reward"])
        self._found = int(state["rewards_found"])
        self._last_found_at = int(state["last_found_at"])
        self._novelty = None
        if state["novelty"]:
            self._novelty = self._new_novelty(min(len(state["novelty"]["in_run.covariance"]), MOST_RUN_FEATURES))
            self._novelty.load_state_dict(state["novelty"])

    def _new_novelty(self, run_features: int = 0) -> "Novelty":
        novelty = Novelty(self._spec.observations.fields, self._relative, self._seed, run_features)
        return novelty.to(self._device, non_blocking=True)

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

    def standardized(self, obs: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """Return the layer's inputs, [T, N, size]. The statistics take in the `chosen` observations, [T, N]."""
        inputs = self._flattened({key: values.flatten(0, 1) for key, values in obs.items()})
        self.normalizer.update(inputs, chosen.reshape(-1, 1))
        return self.normalizer(inputs).unflatten(0, chosen.shape)

    def forward(self, inputs: Tensor, chosen: Tensor) -> Tensor:
        """Return the features, [..., count], of some inputs. They are zero for those that are not `chosen`."""
        return nn.functional.linear(inputs, self.projection.T, self.biases).relu_().mul_(chosen[..., None])

    def _flattened(self, obs: Mapping[str, Tensor]) -> Tensor:
        parts = (self._averaged(obs[field.key]) if field.is_image else obs[field.key] for field in self._fields)
        return torch.cat([part.flatten(1).float() for part in parts], 1)

    def _averaged(self, images: Tensor) -> Tensor:
        step = math.ceil(min(images.shape[1:3]) / SAMPLED_SIDE)
        return nn.functional.adaptive_avg_pool2d(images[:, ::step, ::step].permute(0, 3, 1, 2).float(), self._cells)


class RunBonus(nn.Module):
    """1 / sqrt(visits) over the whole run. It leads to what no episode has reached, such as a hilltop."""

    covariance: Tensor

    def __init__(self, fields: Sequence[ObservationField], relative: bool, seed: int, count: int = 0) -> None:
        super().__init__()
        inputs = sum(math.prod(field.shape) for field in fields)
        count = count or min(max(RUN_FEATURES_PER_INPUT * inputs, FEWEST_RUN_FEATURES), MOST_RUN_FEATURES)
        self.features = RandomFeatures(fields, RUN_CELLS, count, relative, seed)
        self.register_buffer("covariance", torch.eye(count, dtype=torch.float64))

    def forward(self, obs: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """Count the `chosen` observations, [T, N], and return their bonuses, [T, N], which are zero for the others."""
        pieces = self.features(self.features.standardized(obs, chosen), chosen).flatten(0, 1).split(SAMPLES_PER_PIECE)
        for features in map(Tensor.double, pieces):
            self.covariance.addmm_(features.T, features)
        root = torch.linalg.cholesky_ex(self.covariance).L
        bonuses = [torch.linalg.solve_triangular(root, each.double().T, upper=False).norm(dim=0) for each in pieces]
        return torch.cat(bonuses).view(chosen.shape)


class EpisodeBonus(nn.Module):
    """1 / visits within the episode. It keeps an agent moving on through a maze that it has seen before."""

    prior: Tensor
    inverses: Tensor

    def __init__(
        self, fields: Sequence[ObservationField], relative: bool, seed: int, count: int = MOST_EPISODE_FEATURES
    ) -> None:
        super().__init__()
        self.features = RandomFeatures(fields, EPISODE_CELLS, count, relative, seed)
        prior = torch.eye(count, dtype=torch.float64) / EPISODE_PRIOR
        self.register_buffer("prior", prior, persistent=False)
        # This is C^-1 for each agent's episode. It is not saved, since a resume starts new episodes.
        self.register_buffer("inverses", prior[None].clone(), persistent=False)

    def forward(self, obs: Mapping[str, Tensor], valid: Tensor, starts: Tensor, agents: Sequence[int]) -> Tensor:
        """Count the `valid` observations and return their bonuses. All are [T, N], and an agent's are in order."""
        if (missing := 1 + max(agents) - len(self.inverses)) > 0:
            self.inverses = torch.cat([self.inverses, self.prior.expand(missing, -1, -1)])
        inputs = self.features.standardized(obs, valid).transpose(0, 1)
        bonuses = torch.zeros_like(valid.T, dtype=torch.float64)
        for piece in _pieces_of_distinct(agents, max(1, SAMPLES_PER_PIECE // len(valid))):
            columns, own_agents = torch.tensor(piece).to(valid.device, non_blocking=True).T
            features = nn.functional.normalize(self.features(inputs[columns], valid.T[columns]).double(), dim=2)
            inverses = self.inverses[own_agents]
            blocks = zip(features.split(STEPS_PER_BLOCK, 1), starts.T[columns].split(STEPS_PER_BLOCK, 1), strict=True)
            bonuses[columns] = torch.cat([self._for_steps(*block, inverses) for block in blocks], 1)
            self.inverses[own_agents] = inverses
        return bonuses.T

    def _for_steps(self, features: Tensor, starts: Tensor, inverses: Tensor) -> Tensor:
        """Return the bonuses, [N, T], of different agents' `features`, [N, T, count], and update their inverses."""
        episodes = starts.cumsum(1)[..., None]  # Episode 0 goes on from the agent's last trajectory.
        projected = torch.where(episodes == 0, features @ inverses, features / EPISODE_PRIOR)
        gram = (projected @ features.mT) * (episodes == episodes.mT)
        gram.diagonal(dim1=1, dim2=2).add_(1)
        # The Cholesky factor's diagonal conditions each step on the earlier ones, with no loop over steps.
        root = torch.linalg.cholesky_ex(gram).L
        # The Woodbury identity adds the steps of the last episode to its inverse.
        last = episodes[:, -1:]
        factor = torch.linalg.solve_triangular(root, projected * (episodes == last), upper=False)
        torch.where(last == 0, inverses, self.prior, out=inverses).baddbmm_(factor.mT, factor, alpha=-1)
        return 1 - root.diagonal(dim1=1, dim2=2) ** -2


def _pieces_of_distinct(agents: Sequence[int], most: int) -> Iterator[list[tuple[int, int]]]:
    """Yield up to `most` (column, agent) pairs at a time, with no agent twice, and each agent's columns in order."""
    seen: Counter[int] = Counter()
    turns = defaultdict(list)
    for column, agent in enumerate(agents):
        turns[seen[agent]].append((column, agent))
        seen[agent] += 1
    for pairs in turns.values():
        yield from (pairs[first : first + most] for first in range(0, len(pairs), most))


class Novelty(nn.Module):
    """The product of the run's bonus and the episode's.

    The product is after Henaff et al. 2023 (arXiv:2306.03236), whose factor for the run is RND or NovelD. Ours is
    elliptical too. The number of `run_features` follows from the fields, unless a saved run has its own.
    """

    def __init__(self, fields: Sequence[ObservationField], relative: bool, seed: int, run_features: int = 0) -> None:
        super().__init__()
        self.in_run = RunBonus(fields, relative, seed, run_features)
        count = min(len(self.in_run.covariance) // 2, MOST_EPISODE_FEATURES)
        self.in_episode = EpisodeBonus(fields, relative, seed, count)
        self.returns_normalizer = ReturnsNormalizer(True, relative)

    def forward(self, rows: Trajectories[Tensor], agents: Sequence[int], gamma: float) -> Tensor:
        """Count the observations that the steps led to, and return their rewards, [T, N].

        The rewards have a mean of zero, so neither a long episode nor a short one gains by itself, and their return
        has a deviation of about 1. The step that ends an episode earns nothing, since it leads to a reset.
        """
        obs = {key: values[1:] for key, values in rows.obs.items()}
        starts = rows.episode_starts[1:]
        earns = rows.valid & ~starts
        bonuses = self.in_run(obs, earns) * self.in_episode(obs, rows.valid, starts, agents)
        total = bonuses.sum()
        rewards = torch.where(earns & (total > 0), bonuses * (earns.sum() / total) - 1, 0.0).float()
        returns = discounted_sums(rewards.clone(), earns * gamma).reshape(-1, 1)
        self.returns_normalizer.update(returns, earns.any().expand(returns.shape))
        return rewards * self.returns_normalizer.scale
