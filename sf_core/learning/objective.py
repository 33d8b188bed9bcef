"""PPO's loss on one minibatch, and the statistics that describe it."""

from functools import cached_property

import torch
from torch import Tensor

from sf_core.algo.losses import clipped_policy_loss, clipped_value_loss, masked_mean, probability_ratio, standardized
from sf_core.config.sections import LossConfig
from sf_core.learning.targets import Targets
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import Samples
from sf_core.sampling.trajectories import Trajectories

SYMMETRIC_KL_LIMIT = 30.0  # the divergence grows without bound as an action dies out


class Objective:
    """`samples` are numbers in the flattened batch, recurrence x sequence. Statistics are worked out on demand."""

    def __init__(
        self, model: ActorCritic, rows: Trajectories[Tensor], targets: Targets, samples: Tensor, config: LossConfig
    ) -> None:
        self._model, self._rows, self._samples, self._config = model, rows, samples, config
        self._valid, self._old_values = self._pick(rows.valid), self._pick(targets.values)
        self._obs = {key: self._pick(values) for key, values in rows.obs.items()}
        state = rows.states.flatten(0, 1).index_select(0, samples[0])
        self._policy, self._values, _, features = model(self._obs, state, self._pick(rows.episode_starts))

        self._ratio = probability_ratio(self._policy.log_prob(self._pick(rows.actions)), self._pick(targets.log_probs))
        advantages = standardized(self._pick(targets.advantages), self._valid)
        returns = self._pick(targets.returns)
        value_errors = clipped_value_loss(self._values, self._old_values, returns, config.ppo_clip_value)
        self._terms = {
            "policy_loss": self._mean(clipped_policy_loss(self._ratio, advantages, config.ppo_clip_ratio)),
            "value_loss": config.value_loss_coeff * self._mean(value_errors),
        }
        if config.exploration_loss_coeff:
            self._terms["exploration_loss"] = config.exploration_loss_coeff * self._lack_of_exploration()
        if config.kl_loss_coeff:
            self._terms["kl_loss"] = config.kl_loss_coeff * self.divergence
        if model.extra_head:
            for name, losses in model.extra_head(features.flatten(0, 1), self._for_extra_head()).items():
                self._terms[f"extra/{name}"] = self._mean(losses.view_as(self._valid))
        self.loss = torch.stack(list(self._terms.values())).sum()

    @cached_property
    def divergence(self) -> Tensor:
        """The mean of KL(this policy || the one that acted)."""
        acted = self._model.distribution(self._pick(self._rows.action_parameters), self._obs)
        return self._mean(self._policy.kl_from(acted))

    @torch.no_grad()
    def statistics(self) -> dict[str, Tensor]:
        limit = 1 + self._config.ppo_clip_ratio
        return {
            "loss": self.loss,
            **self._terms,
            "entropy": self._mean(self._policy.entropy()),
            "value": self._mean(self._values),
            "value_delta": self._mean((self._values - self._old_values).abs()),
            "kl_divergence": self.divergence,
            "ratio_mean": self._mean((self._ratio - 1).abs()),
            "fraction_clipped": self._mean(((self._ratio > limit) | (self._ratio < 1 / limit)).float()),
        }

    def _lack_of_exploration(self) -> Tensor:
        if self._config.exploration_loss == "entropy":
            return -self._mean(self._policy.entropy())
        return self._mean(self._policy.symmetric_kl_from_uniform()).clamp(max=SYMMETRIC_KL_LIMIT)

    def _for_extra_head(self) -> Samples:
        rows = self._rows
        next_obs = {key: self._pick(values[1:]) for key, values in rows.obs.items()}
        flat = (self._pick(each).flatten(0, 1) for each in (rows.actions, rows.rewards, rows.episode_starts[1:]))
        return Samples(self._model.inputs(self._obs), self._model.inputs(next_obs), *flat)

    def _pick(self, tensor: Tensor) -> Tensor:
        chosen = tensor.flatten(0, 1).index_select(0, self._samples.view(-1))
        return chosen.view(*self._samples.shape, *tensor.shape[2:])

    def _mean(self, values: Tensor) -> Tensor:
        return masked_mean(values, self._valid)
