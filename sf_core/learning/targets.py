"""Advantages and value targets for a training batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sf_core.algo.advantages import generalized_advantages, vtrace
from sf_core.algo.ppo import probability_ratio
from sf_core.algo.ranks import ALONE, Ranks
from sf_core.config.sections import LossConfig
from sf_core.learning.batcher import Batch
from sf_core.models.actor_critic import ActorCritic


class Targets(NamedTuple):
    """What the PPO loss needs besides the batch. Each tensor is [T, N]."""

    advantages: Tensor
    returns: Tensor  # this and `values` are in the units of the value head
    values: Tensor  # what the advantages were measured from
    log_probs: Tensor  # of each action, under the policy that took it


def scaled_rewards(rewards: Tensor, config: LossConfig) -> Tensor:
    """Convert the env's rewards to those that are learned from."""
    rewards = rewards.sign() if config.reward_sign else rewards
    return (rewards * config.reward_scale).clamp(-config.reward_clip, config.reward_clip)


@torch.no_grad()
def compute_targets(
    model: ActorCritic,
    batch: Batch,
    config: LossConfig,
    recompute: bool,
    earlier: Targets | None,
    ranks: Ranks = ALONE,
) -> Targets:
    """Compute advantages and value targets, each [T, N], with GAE or V-trace.

    `batch` has observations [T + 1, N, ...] and rewards [T, N]. `earlier` is the previous epoch's result, or None, in
    which case the returns normaliser is updated. `recompute` takes values from the current model; V-trace requires it
    because it corrects towards the current policy.
    """
    rows, normalizer = batch.trajectories, model.returns_normalizer
    acted_on = {key: obs[:-1] for key, obs in rows.obs.items()}

    def log_probs_under(parameters: Tensor) -> Tensor:
        return model.distribution(parameters, acted_on).log_prob(rows.actions)

    log_probs = log_probs_under(rows.action_parameters) if earlier is None else earlier.log_probs
    if recompute:
        policy, every_value, _, _ = model(rows.obs, rows.states[0], rows.episode_starts)
    else:
        last_obs = {key: obs[-1] for key, obs in rows.obs.items()}
        every_value = torch.cat([rows.values, model.step(last_obs, rows.states[-1], rows.episode_starts[-1]).values])
    next_values = every_value.clone()  # row 0 follows no step, so it takes the padding's values and is dropped
    if len(batch.final_steps) and config.value_bootstrap:
        # Bootstrap a truncated episode from its true final observation and its own RNN state.
        steps, columns = batch.final_steps + 1, batch.final_columns
        no_restart = torch.zeros_like(steps, dtype=torch.bool)
        next_values[steps, columns] = model.step(batch.final_obs, rows.states[steps, columns], no_restart).values[0]

    ended = rows.terminated | rows.truncated
    values = normalizer.invert(every_value[:-1])
    no_bootstrap = rows.terminated if config.value_bootstrap else ended
    next_values = normalizer.invert(next_values[1:]).masked_fill(no_bootstrap, 0.0)
    rewards = scaled_rewards(rows.rewards, config)
    rewards = rewards if batch.bonuses is None else rewards + batch.bonuses
    continues = ~ended & rows.valid.roll(-1, 0)
    steps_taken = rewards, values, next_values, continues, config.gamma
    if config.with_vtrace:
        ratios = probability_ratio(log_probs_under(policy.parameters[:-1]), log_probs)
        advantages, gains = vtrace(*steps_taken, ratios.clamp(max=config.vtrace_rho), ratios.clamp(max=config.vtrace_c))
    else:
        advantages = gains = generalized_advantages(*steps_taken, config.gae_lambda)
    returns = values + torch.where(rows.valid, gains, 0.0)
    if earlier is None:
        normalizer.update(returns.reshape(-1, 1), rows.valid.reshape(-1, 1), ranks)
    return Targets(advantages, normalizer(returns), every_value[:-1], log_probs)
