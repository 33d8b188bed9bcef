"""Running the model on a batch for its targets, and on one minibatch for its loss and statistics."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sf_core.config.sections import RewardConfig
from sf_core.learning.batcher import Batch
from sf_core.learning.rewards import scaled_rewards
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import Samples
from sf_core.models.normalizers import CLIP, squashed
from sf_core.models.ranks import ALONE, Ranks
from sf_core.ppo.flags import LossConfig
from sf_core.ppo.loss import ValidSamples, balance_loss, generalized_advantages, ppo_loss, probability_ratio, vtrace
from sf_core.sampling.rollout_buffers import Trajectories

SYMMETRIC_KL_LIMIT = 30.0  # The divergence grows without bound as an action dies out.


class RewardSizes(NamedTuple):
    """Two scalars that measure the scaled rewards."""

    unit: Tensor  # This is a usual reward.
    limit: Tensor  # A larger reward is squashed.


class Targets(NamedTuple):
    """What the PPO loss needs besides the batch. Each tensor is [T, N]."""

    advantages: Tensor  # These are in units of a usual reward.
    returns: Tensor  # This and `values` are in the units of the value head.
    values: Tensor  # The advantages were measured from these.
    log_probs: Tensor  # These are of each action, under the policy that took it.


@torch.no_grad()
def compute_targets(
    model: ActorCritic,
    batch: Batch,
    config: LossConfig,
    reward_config: RewardConfig,
    sizes: RewardSizes,
    recompute: bool,
    earlier: Targets | None,
    ranks: Ranks = ALONE,
) -> Targets:
    """Compute advantages and value targets, each [T, N], with GAE or V-trace.

    `batch` has observations [T + 1, N, ...] and rewards [T, N]. `earlier` is the previous epoch's result, or None, in
    which case the returns normaliser is updated. `recompute` takes values from the current model; V-trace requires it
    because it corrects towards the current policy.
    """
    rows = batch.trajectories
    normalizer = model.returns_normalizer
    acted_on = {key: obs[:-1] for key, obs in rows.obs.items()}

    def log_probs_under(parameters: Tensor) -> Tensor:
        return model.distribution(parameters, acted_on).log_prob(rows.actions)

    log_probs = log_probs_under(rows.action_parameters) if earlier is None else earlier.log_probs
    if recompute:
        policy, every_value, _, _ = model(rows.obs, rows.states[0], rows.episode_starts)
    else:
        last_obs = {key: obs[-1] for key, obs in rows.obs.items()}
        every_value = torch.cat([rows.values, model.step(last_obs, rows.states[-1], rows.episode_starts[-1]).values])
    next_values = every_value.clone()  # Row 0 follows no step, so it takes the padding's values and is dropped.
    if len(batch.final_steps) and reward_config.value_bootstrap:
        # Bootstrap a truncated episode from its true final observation and its own RNN state.
        steps = batch.final_steps + 1
        columns = batch.final_columns
        no_restart = torch.zeros_like(steps, dtype=torch.bool)
        next_values[steps, columns] = model.step(batch.final_obs, rows.states[steps, columns], no_restart).values[0]

    ended = rows.terminated | rows.truncated
    values = normalizer.invert(every_value[:-1])
    no_bootstrap = rows.terminated if reward_config.value_bootstrap else ended
    next_values = normalizer.invert(next_values[1:]).masked_fill(no_bootstrap, 0.0)
    rewards = scaled_rewards(rows.rewards, reward_config)
    if model.config.is_relative:
        rewards = squashed(rewards, sizes.limit)
    if batch.bonuses is not None:
        rewards = rewards + batch.bonuses
    continues = ~ended & rows.valid.roll(-1, 0)
    gamma = reward_config.gamma
    if config.with_vtrace:
        ratios = probability_ratio(log_probs_under(policy.parameters[:-1]), log_probs)
        rhos = ratios.clamp(max=config.vtrace_rho)
        traces = ratios.clamp(max=config.vtrace_c)
        advantages, gains = vtrace(rewards, values, next_values, continues, gamma, rhos, traces)
    else:
        advantages = generalized_advantages(rewards, values, next_values, continues, gamma, config.gae_lambda)
        gains = advantages
    returns = values + torch.where(rows.valid, gains, 0.0)
    if earlier is None:
        normalizer.update(returns.reshape(-1, 1), rows.valid.reshape(-1, 1), ranks)
    returns = normalizer(returns)
    if earlier is not None and normalizer.relative:
        # The statistics stand still between epochs, while bootstrapped returns can drift ever further from them. The
        # next update would then scale that distance up again, so an extreme target does not grow within a batch.
        returns = returns.maximum(earlier.returns.clamp(max=-CLIP)).minimum(earlier.returns.clamp(min=CLIP))
    return Targets(advantages / sizes.unit, returns, every_value[:-1], log_probs)


class MinibatchLoss:
    """The PPO loss and statistics of one minibatch.

    `samples` is [recurrence, sequences] and indexes the T * N steps of `rows` and `targets`. `loss` is a scalar. It and
    the statistics are this rank's share, so their sum over the ranks is that of the joined minibatch. `terms` names
    the optional terms that the loss has.
    """

    def __init__(
        self,
        model: ActorCritic,
        rows: Trajectories[Tensor],
        targets: Targets,
        samples: Tensor,
        config: LossConfig,
        ranks: Ranks,
        terms: Collection[str],
    ) -> None:
        self.targets = targets
        self._model = model
        self._rows = rows
        self._config = config
        self._shape = samples.shape
        self._numbers = samples.view(-1)
        self._valid = ValidSamples(self._pick(rows.valid), self._pick(targets.advantages), ranks)
        self._old_values = self._pick(targets.values)
        self._obs = {key: self._pick(values) for key, values in rows.obs.items()}
        state = rows.states.flatten(0, 1).index_select(0, samples[0])
        self._policy, self._values, _, features = model(self._obs, state, self._pick(rows.episode_starts))

        rewards_entropy = "exploration" in terms and config.exploration_loss == "entropy"
        self.loss, self._names, self._terms, self._ratio = ppo_loss(
            log_probs=self._policy.log_prob(self._pick(rows.actions)),
            old_log_probs=self._pick(targets.log_probs),
            advantages=self._valid.standardized_advantages(config.advantage_floor),
            values=self._values,
            old_values=self._old_values,
            returns=self._pick(targets.returns),
            entropies=self._entropies if rewards_entropy else None,
            other_terms=dict(self._optional_terms(features, terms, ranks)),
            valid=self._valid,
            config=config,
        )

    @torch.no_grad()
    def divergence(self) -> Tensor:
        """Return the mean of KL(this policy || the one that acted)."""
        return self._valid.mean(self._divergences)

    @torch.no_grad()
    def statistics(self) -> dict[str, Tensor]:
        limit = 1 + self._config.ppo_clip_ratio
        each = {
            "entropy": self._entropies,
            "value": self._values,
            "value_delta": (self._values - self._old_values).abs(),
            "kl_divergence": self._divergences,
            "ratio_mean": (self._ratio - 1).abs(),
            "fraction_clipped": ((self._ratio > limit) | (self._ratio < 1 / limit)).float(),
        }
        means = torch.cat([self.loss[None], self._terms, self._valid.shares(list(each.values()))])
        return dict(zip(["loss", *self._names, *each], means.unbind(), strict=True))

    def _optional_terms(self, features: Tensor, terms: Collection[str], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the weighted per-sample values of each further term that is switched on."""
        config = self._config
        if "exploration" in terms and config.exploration_loss == "symmetric_kl":
            mean = self._valid.mean(self._policy.symmetric_kl_from_uniform()).clamp(max=SYMMETRIC_KL_LIMIT)
            yield "exploration_loss", (config.exploration_loss_coeff * mean).expand(self._shape)
        if "balance" in terms:
            entropy = self._policy.entropy_of_mean(self._valid.weights(), ranks)
            loss = balance_loss(entropy, self._valid.mean(self._entropies.detach()), config)
            yield "balance_loss", loss.expand(self._shape)
        if "kl" in terms:
            yield "kl_loss", config.kl_loss_coeff * self._divergences
        if self._model.extra_head:
            for name, extra in self._model.extra_head(features.flatten(0, 1), self._for_extra_head()).items():
                yield f"extra/{name}", extra.view(self._shape)

    @cached_property
    def _entropies(self) -> Tensor:
        return self._policy.entropy()

    @cached_property
    def _divergences(self) -> Tensor:
        return self._policy.kl_from(self._model.distribution(self._pick(self._rows.action_parameters), self._obs))

    def _for_extra_head(self) -> Samples:
        rows = self._rows
        next_obs = {key: self._pick(values[1:]) for key, values in rows.obs.items()}
        flat = (self._pick(each).flatten(0, 1) for each in (rows.actions, rows.rewards, rows.episode_starts[1:]))
        return Samples(self._model.inputs(self._obs), self._model.inputs(next_obs), *flat)

    def _pick(self, tensor: Tensor) -> Tensor:
        if self._shape == self._rows.valid.shape:  # The whole batch, which is never shuffled, need not be copied.
            return tensor[: self._shape[0]]
        return tensor.flatten(0, 1).index_select(0, self._numbers).view(self._shape + tensor.shape[2:])
