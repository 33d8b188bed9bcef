"""What keeps a policy exploring: a floor under its entropy, and an intrinsic reward while no other is being found."""

import logging
import math
from typing import Any

import numpy as np
from torch import Tensor

from sf_core.algo.schedules import faded
from sf_core.config.sections import ExplorationConfig, LossConfig
from sf_core.envs.actions import ActionLayout
from sf_core.envs.observations import MASK_KEY
from sf_core.learning.novelty import Novelty
from sf_core.learning.targets import scaled_rewards
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.distributions import gaussian_entropy
from sf_core.sampling.rollout_buffers import Trajectories

log = logging.getLogger(__name__)

WEIGHT_PER_NAT = 0.3  # that the entropy is below its floor, for each column of the action
PATIENCE_BUDGET_SHARE = 0.2
SHORT_PATIENCE, LONGEST_PATIENCE = 4096, 200_000  # frames
ENOUGH_REWARDS = 20
USUAL_HORIZON = 100  # steps, over which a reward for every step adds up
NEGLIGIBLE_RETURN = 0.1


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

    def __init__(self, model: ActorCritic, config: ExplorationConfig, env_step_budget: int) -> None:
        self.entropy = math.inf  # of the last update
        self._actions, self._stddev, self._share = model.spec.actions, model.config.initial_stddev, config.entropy_floor
        self._env_steps = config.for_budget(env_step_budget).entropy_floor_env_steps or 1

    def added_weight(self, rows: Trajectories[Tensor], env_steps: int) -> float:
        """Return what to add for an update on `rows`, after `env_steps` frames."""
        if not (share := faded(self._share, env_steps / self._env_steps)):
            return 0.0
        allowed = rows.obs[MASK_KEY].numpy()[:-1][rows.valid.numpy()] if MASK_KEY in rows.obs else None
        if allowed is not None and not len(allowed):  # only other ranks have samples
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
        self._fields, self._config, self._seed = model.spec.observations.fields, config, seed
        self._patience = min(PATIENCE_BUDGET_SHARE * env_step_budget, LONGEST_PATIENCE)
        self._usual: float | None = None
        self._found = self._last_found_at = 0
        self._novelty: Novelty | None = None

    @property
    def weight(self) -> float:
        """The deviation that the intrinsic return is given once it is on, in the units of scaled rewards."""
        config = self._config
        share = {"off": 0.0, "auto": faded(1.0, self._found / ENOUGH_REWARDS), "on": 1.0}[config.intrinsic_reward]
        return share * config.intrinsic_reward_coeff * max(1.0, self._usual_return)

    def for_batch(self, rows: Trajectories[Tensor], loss: LossConfig, env_steps: int) -> Tensor | None:
        """Take note of a batch in host memory, and return its intrinsic rewards, [T, N], or None if there are none."""
        if self.weight and rows.valid.any() and (found := self._count_rewards(rows, loss)):
            self._found, self._last_found_at = self._found + found, env_steps
        patience = min(self._patience, SHORT_PATIENCE) if self._steps_pay and not self._found else self._patience
        is_due = self._config.intrinsic_reward == "on" or env_steps - self._last_found_at >= patience
        if not self.weight:
            self._novelty = None
        elif is_due and self._novelty is None:
            log.info("The agent is now rewarded for novelty too. Scores leave that intrinsic reward out.")
            self._novelty = Novelty(self._fields, self._seed)
        return None if self._novelty is None else self.weight * self._novelty(rows, loss.gamma)

    def state_dict(self) -> dict[str, Any]:
        novelty = self._novelty and {name: tensor.clone() for name, tensor in self._novelty.state_dict().items()}
        counts = {"rewards_found": self._found, "last_found_at": self._last_found_at}
        return {"usual_reward": self._usual, **counts, "novelty": novelty}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual = None if state["usual_reward"] is None else float(state["usual_reward"])
        self._found, self._last_found_at, self._novelty = int(state["rewards_found"]), int(state["last_found_at"]), None
        if state["novelty"]:
            self._novelty = Novelty(self._fields, self._seed)
            self._novelty.load_state_dict(state["novelty"])

    def _count_rewards(self, rows: Trajectories[Tensor], loss: LossConfig) -> int:
        rewards = scaled_rewards(rows.rewards[rows.valid], loss)
        self._usual = float(rewards.median()) if self._usual is None else self._usual
        ends = rows.terminated[rows.valid] & self._steps_pay
        return int(((rewards != self._usual) | ends).sum())

    @property
    def _steps_pay(self) -> bool:
        return self._usual_return > NEGLIGIBLE_RETURN

    @property
    def _usual_return(self) -> float:
        return abs(self._usual or 0.0) * USUAL_HORIZON
