"""The PPO update. Between a batch's arrival on the device and its statistics, nothing waits for the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sf_core.algo.advantages import generalized_advantages
from sf_core.algo.losses import clipped_policy_loss, clipped_value_loss, masked_mean, probability_ratio, standardized
from sf_core.algo.schedules import scheduled_rate
from sf_core.config.sections import BatchConfig, LossConfig, OptimizerConfig
from sf_core.learning.batcher import Batch
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.trajectories import Trajectories

SYMMETRIC_KL_LIMIT = 30.0  # the divergence grows without bound as an action dies out


@dataclass(frozen=True)
class Targets:
    """What each sample should teach, time x trajectory."""

    advantages: Tensor
    returns: Tensor  # in the units of the value head


@dataclass(frozen=True)
class LearnerConfig:
    batching: BatchConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    env_step_budget: int
    frameskip: int = 1
    policy_id: int = 0


class Learner:
    def __init__(self, model: ActorCritic, config: LearnerConfig, device: torch.device) -> None:
        self.model = model.to(device)
        self.train_step = 0  # optimiser steps so far, which is also the policy's version
        self.env_steps = 0  # frames learned from
        self.optimizer = torch.optim.Adam(
            self.model.parameters(),
            lr=config.optimizer.learning_rate,
            betas=(config.optimizer.adam_beta1, config.optimizer.adam_beta2),
            eps=config.optimizer.adam_eps,
            fused=True if device.type == "cpu" else None,
        )
        self._config, self._batching, self._loss, self._device = config, config.batching, config.loss, device

    def learn(self, batch: Batch) -> dict[str, float] | None:
        """Learn from a batch in host memory and return statistics, or None if it held nothing usable."""
        rows, config = batch.trajectories, self._config
        lags = self.train_step - rows.policy_versions
        rows.valid.logical_and_((rows.policy_ids == config.policy_id) & (lags <= self._batching.max_policy_lag))
        lags = lags[rows.valid]
        if len(lags) < 2:
            return None

        progress = self.env_steps / config.env_step_budget
        rate = scheduled_rate(config.optimizer.lr_schedule, config.optimizer.learning_rate, progress)
        on_device = self.update(batch.to(self._device), rate)
        stats = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))  # the only wait
        if not all(map(math.isfinite, stats.values())):
            raise FloatingPointError(
                "The loss or its gradient is not finite, so these weights are discarded. Look for NaN or infinity "
                "in the env's observations and rewards, or lower --learning_rate."
            )
        self.env_steps += len(lags) * config.frameskip
        return stats | {
            "lr": rate,
            "valids_fraction": len(lags) / rows.valid.numel(),
            "version_diff_min": float(lags.min()),
            "version_diff_avg": float(lags.float().mean()),
            "version_diff_max": float(lags.max()),
        }

    def update(self, batch: Batch, learning_rate: float) -> dict[str, Tensor]:
        """The part of `learn` that runs on the device. The statistics are means over the minibatches."""
        for encoder in self.model.field_encoders:
            encoder.normalizer.update(batch.trajectories.obs[encoder.key][:-1].flatten(0, 1))
        targets = self._targets(batch)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

        history = []
        for _ in range(self._batching.num_epochs):
            for samples in self._minibatches():
                loss, stats = self._losses(batch.trajectories, targets, samples)
                self.optimizer.zero_grad()
                loss.backward()
                limit = self._config.optimizer.max_grad_norm or torch.inf
                stats["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
                self.optimizer.step()
                self.train_step += 1
                history.append(torch.stack(list(stats.values())).detach())
        return dict(zip(stats, torch.stack(history).mean(0), strict=True))

    @torch.no_grad()
    def _targets(self, batch: Batch) -> Targets:
        rows, normalizer = batch.trajectories, self.model.returns_normalizer
        last_obs = {key: obs[-1] for key, obs in rows.obs.items()}
        last_values = self.model.step(last_obs, rows.states[-1], rows.episode_starts[-1]).values
        next_values = torch.cat([rows.values[1:], last_values])
        if len(batch.final_steps):
            # A truncated episode would have gone on, from its true final observation and with its own memory.
            steps, columns = batch.final_steps, batch.final_columns
            no_restart = torch.zeros_like(steps, dtype=torch.bool)
            final_values = self.model.step(batch.final_obs, rows.states[steps + 1, columns], no_restart).values
            next_values[steps, columns] = final_values[0]

        values = normalizer.invert(rows.values)
        next_values = normalizer.invert(next_values).masked_fill(rows.terminated, 0.0)
        rewards = (rows.rewards * self._loss.reward_scale).clamp(-self._loss.reward_clip, self._loss.reward_clip)
        continues = ~(rows.terminated | rows.truncated) & rows.valid.roll(-1, 0)
        advantages = generalized_advantages(
            rewards, values, next_values, continues, self._loss.gamma, self._loss.gae_lambda
        )
        returns = values + torch.where(rows.valid, advantages, 0.0)
        normalizer.update(returns.reshape(-1, 1))
        return Targets(advantages, normalizer(returns))

    def _minibatches(self) -> tuple[Tensor, ...]:
        """Sample numbers in the flattened batch, recurrence x sequence, so that each column is consecutive steps."""
        config = self._batching
        numbers = torch.arange(config.samples, device=self._device).view(-1, config.recurrence, config.trajectories)
        sequences = numbers.permute(1, 2, 0).flatten(1)
        if config.shuffle_minibatches and config.num_batches_per_epoch > 1:
            sequences = sequences[:, torch.randperm(sequences.shape[1], device=self._device)]
        return sequences.chunk(config.num_batches_per_epoch, 1)

    def _losses(
        self, rows: Trajectories[Tensor], targets: Targets, samples: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        def pick(tensor: Tensor, numbers: Tensor = samples) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, numbers.flatten()).unflatten(0, numbers.shape)

        config, valid, old_values = self._loss, pick(rows.valid), pick(rows.values)
        obs = {key: pick(values) for key, values in rows.obs.items()}
        actions, values, _ = self.model(obs, pick(rows.states, samples[0]), pick(rows.episode_starts))

        ratio = probability_ratio(actions.log_prob(pick(rows.actions)), pick(rows.log_probs))
        advantages = standardized(pick(targets.advantages), valid)
        policy_loss = masked_mean(clipped_policy_loss(ratio, advantages, config.ppo_clip_ratio), valid)
        value_errors = clipped_value_loss(values, old_values, pick(targets.returns), config.ppo_clip_value)
        value_loss = config.value_loss_coeff * masked_mean(value_errors, valid)
        entropy = masked_mean(actions.entropy(), valid)
        if config.exploration_loss == "entropy":
            exploration_loss = -config.exploration_loss_coeff * entropy
        else:
            divergence = masked_mean(actions.symmetric_kl_from_uniform(), valid)
            exploration_loss = config.exploration_loss_coeff * divergence.clamp(max=SYMMETRIC_KL_LIMIT)
        loss = policy_loss + value_loss + exploration_loss

        with torch.no_grad():
            clipped = (ratio > 1 + config.ppo_clip_ratio) | (ratio < 1 / (1 + config.ppo_clip_ratio))
            return loss, {
                "loss": loss,
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "exploration_loss": exploration_loss,
                "entropy": entropy,
                "value": masked_mean(values, valid),
                "value_delta": masked_mean((values - old_values).abs(), valid),
                "kl_divergence": masked_mean(ratio - 1 - ratio.log(), valid),
                "ratio_mean": masked_mean((ratio - 1).abs(), valid),
                "fraction_clipped": masked_mean(clipped.float(), valid),
            }
