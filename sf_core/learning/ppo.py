"""The PPO update. Between a batch's arrival on the device and its statistics, nothing waits for the host."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sf_core.algo.advantages import explained_variance
from sf_core.algo.ranks import ALONE, Ranks
from sf_core.algo.schedules import Scheduled, faded, kl_adapted_lr, scheduled_discount, scheduled_lr
from sf_core.config.flags import build_section
from sf_core.config.sections import BatchConfig, CudaConfig, ExplorationConfig, LossConfig, OptimizerConfig
from sf_core.errors import RunError
from sf_core.learning.adam import Adam
from sf_core.learning.algorithm import Algorithm, NonFiniteUpdate
from sf_core.learning.batcher import Batch
from sf_core.learning.exploration import EntropyFloor, IntrinsicReward
from sf_core.learning.graphed_update import GraphedUpdate
from sf_core.learning.lamb import Lamb
from sf_core.learning.minibatch import MinibatchLoss
from sf_core.learning.screening import Screening
from sf_core.learning.targets import Targets, compute_targets
from sf_core.models.actor_critic import ActorCritic


@dataclass(frozen=True)
class PPOConfig:
    """The sections of a run's config that PPO reads."""

    batching: BatchConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    env_step_budget: int
    frameskip: int = 1
    policy_id: int = 0
    cuda: CudaConfig = CudaConfig()  # noqa: RUF009
    exploration: ExplorationConfig = ExplorationConfig()  # noqa: RUF009
    critic_warmup_env_steps: int = 0


class PPO(Algorithm):
    """Proximal Policy Optimization: several epochs of minibatch steps on each batch. The loss is `algo/ppo.py`."""

    def __init__(
        self, model: ActorCritic, config: PPOConfig, device: torch.device, seed: int = 0, ranks: Ranks = ALONE
    ) -> None:
        self.model = model.to(device)
        self._config, self._batching, self._device = config, config.batching, device
        self._ranks, self._screening = ranks, Screening(model, config.loss)
        self._shuffling = torch.Generator().manual_seed(seed)
        settings = config.optimizer
        uses_graph = config.cuda.cuda_graph_updates and device.type == "cuda" and ranks.size == 1
        self._graph = GraphedUpdate(self._run_epochs, device) if uses_graph else None
        self._most_finals = 0
        self._floor, self._added_weight = EntropyFloor(model, config.exploration, config.env_step_budget), 0.0
        self._intrinsic = IntrinsicReward(model, config.exploration, config.env_step_budget, seed)
        self.optimizer = (Lamb if settings.optimizer == "lamb" else Adam)(self.model.parameters(), settings)
        if settings.adapts_to_kl or uses_graph:
            self.optimizer.lr = torch.zeros((), device=device)
        self.set_lr(settings.learning_rate)

    def screen(self, batch: Batch) -> None:
        self._screening(batch)

    def set_lr(self, lr: float) -> None:
        if isinstance(self.optimizer.lr, Tensor):
            self.optimizer.lr.fill_(lr)
        else:
            self.optimizer.lr = lr

    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        loss = build_section(LossConfig, {**vars(self._config.loss), **values})
        optimizer = build_section(OptimizerConfig, {**vars(self._config.optimizer), **values})
        self._config, self.optimizer.config = replace(self._config, loss=loss, optimizer=optimizer), optimizer

    def state_dict(self) -> dict[str, Any]:
        return {"entropy": self._floor.entropy, **self._intrinsic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._floor.entropy = float(state["entropy"])
        self._intrinsic.load_state_dict(state)

    def learn(
        self,
        batch: Batch,
        meanwhile: Callable[[], None] = lambda: None,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> dict[str, float] | None:
        """Drop the samples that are too old, update the model on the rest, and return statistics."""
        rows, config = batch.trajectories, self._config
        ages, valid = self.train_step - rows.policy_versions.numpy(), rows.valid.numpy()
        valid &= (rows.policy_ids.numpy() == config.policy_id) & (ages <= self._batching.max_policy_lag)
        lags, rewards = ages[valid], rows.rewards.numpy()[valid]
        of_lags = len(lags), lags.sum(), lags.min(initial=self.train_step), lags.max(initial=0)
        ends = int(np.count_nonzero(rows.episode_starts.numpy()[1:] & valid))
        own = *of_lags, rewards.min(initial=np.inf), rewards.max(initial=-np.inf), ends
        counts, sums, least, most, lowest, highest, episode_ends = zip(*self._ranks.table(own), strict=True)
        if (count := int(sum(counts))) < 2:
            return None

        if not config.optimizer.adapts_to_kl:
            progress = self.env_steps / config.env_step_budget
            self.set_lr(scheduled_lr(config.optimizer.lr_schedule, config.optimizer.learning_rate, progress))
        self._added_weight = self._floor.added_weight(rows, self.env_steps)
        bonuses = self._intrinsic.for_batch(rows, config.loss, self.env_steps)
        update = self._update_critic if self._warms_up else self.update
        on_device = update(replace(batch, bonuses=bonuses).to(self._device), out_of_time)
        if isinstance(self.optimizer.lr, Tensor):
            on_device = on_device | {"lr": self.optimizer.lr}
        meanwhile()
        stats = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))  # the only wait
        if not all(map(math.isfinite, stats.values())):
            raise self._diagnose(stats)
        self.env_steps += count * config.frameskip
        self._floor.entropy = stats["entropy"]
        if config.exploration.intrinsic_reward != "off":
            stats["intrinsic_reward"] = 0.0 if bonuses is None else float(bonuses.std())
        return stats | {
            "lr": stats["lr"] if "lr" in stats else float(self.optimizer.lr),
            "valids_fraction": count / (rows.valid.numel() * self._ranks.size),
            "version_diff_min": min(least),
            "version_diff_avg": sum(sums) / count,
            "version_diff_max": max(most),
            "reward_min": min(lowest),
            "reward_max": max(highest),
            "episode_ends": sum(episode_ends),
        }

    def update(self, batch: Batch, out_of_time: Callable[[], bool] = lambda: False) -> dict[str, Tensor]:
        """Run the part of `learn` that is on the device. The statistics are means over the last epoch.

        A CUDA graph cannot be cut short, so it does not call `out_of_time`.
        """
        order: Iterable[Tensor] = (self._minibatches() for _ in range(self._batching.num_epochs))
        scheduled = self._scheduled()
        if self._device.type != "cpu":
            batch, order = self._with_static_shapes(batch), torch.stack(list(order)).to(self._device, non_blocking=True)
            if self._graph:
                stats = self._graph(batch, order, scheduled, self._config)
                self.train_step += order.shape[:2].numel()
                return stats

        return self._run_epochs(batch, order, scheduled, functools.partial(self._count_step, out_of_time))

    @property
    def _warms_up(self) -> bool:
        return self.env_steps < self._config.critic_warmup_env_steps

    def _update_critic(self, batch: Batch, out_of_time: Callable[[], bool]) -> dict[str, Tensor]:
        """Update with the policy held still. Neither a CUDA graph nor the native path can do that."""
        order = (self._minibatches().to(self._device) for _ in range(self._batching.num_epochs))
        with self.model.holding_policy():
            return self._run_epochs(batch, order, self._scheduled(), functools.partial(self._count_step, out_of_time))

    def _count_step(self, out_of_time: Callable[[], bool]) -> bool:
        self.train_step += 1
        return out_of_time()

    def _with_static_shapes(self, batch: Batch) -> Batch:
        """Pad the final observations, whose number alone varies. The room for them grows by N at a time."""
        width = batch.trajectories.valid.shape[1]
        self._most_finals = max(self._most_finals, math.ceil(len(batch.final_steps) / width) * width)
        return batch.padded(self._most_finals) if self._most_finals else batch

    def _run_epochs(
        self,
        batch: Batch,
        order: Iterable[Tensor],
        scheduled: Scheduled,
        after_step: Callable[[], bool] = lambda: False,
    ) -> dict[str, Tensor]:
        """Take every epoch's optimiser steps, or those until `after_step` returns true."""
        for key, normalizer in () if self._warms_up else self.model.normalizers.items():
            normalizer.update(batch.trajectories.obs[key][:-1].flatten(0, 1), ranks=self._ranks)

        history, earlier = [], []
        for minibatch, in_last_epoch in self._minibatch_losses(batch, order, scheduled):
            grad_norm = self.optimizer.step(minibatch.loss, self._ranks) / self._ranks.size  # a share, like the rest
            cut_short = after_step()
            if in_last_epoch or cut_short:
                stats = minibatch.statistics() | {"grad_norm": grad_norm}
                history.append(torch.stack(list(stats.values())).detach())
            else:
                earlier.append(grad_norm + minibatch.loss.detach())
            if cut_short:
                break
        means = torch.stack(history).mean(0)
        if earlier:  # adds nothing to the gradient's norm, unless a step of an earlier epoch was not finite
            means[-1] += 0 * torch.stack(earlier).sum()
        self._ranks.add_up([means])
        errors = minibatch.targets.advantages * self.model.returns_normalizer.scale
        explained = explained_variance(errors, minibatch.targets.returns, batch.trajectories.valid, self._ranks)
        return dict(zip(stats, means, strict=True)) | {"explained_variance": explained}

    def _minibatch_losses(
        self, batch: Batch, order: Iterable[Tensor], scheduled: Scheduled
    ) -> Iterator[tuple[MinibatchLoss, bool]]:
        """Yield each minibatch's loss and whether it is of the last epoch. Adapt the rate after the caller's step."""
        schedule, loss = self._config.optimizer.lr_schedule, self._config.loss
        recompute, rows = self._batching.recompute_values or loss.with_vtrace, batch.trajectories
        targets: Targets | None = None
        for epoch, minibatches in enumerate(order, 1):
            if targets is None or recompute:
                with self.model.evaluating():
                    targets = compute_targets(self.model, batch, loss, recompute, targets, self._ranks, scheduled.gamma)
            divergences = []
            for samples in minibatches:
                minibatch = MinibatchLoss(self.model, rows, targets, samples, loss, self._ranks, scheduled)
                yield minibatch, epoch == self._batching.num_epochs
                if schedule == "kl_adaptive_minibatch":
                    self._adapt_lr(minibatch.divergence())
                elif schedule == "kl_adaptive_epoch":
                    divergences.append(minibatch.divergence())
            if divergences:
                self._adapt_lr(torch.stack(divergences).mean())

    def _diagnose(self, stats: dict[str, float]) -> Exception:
        for name, tensor in self.model.state_dict().items():
            if not tensor.isfinite().all():  # a layer's own statistics, say, which no optimiser guards
                return RunError(f"The model's {name} is not finite, so these weights are discarded.")
        terms = [name for name in stats if name.endswith("_loss") or name.startswith("extra/")]
        sources = [name for name in terms if not math.isfinite(stats[name])] or ["the gradient"]
        return NonFiniteUpdate(
            f"{' and '.join(sources)} was not finite. Lower --learning_rate, or check the model's arithmetic."
        )

    def _scheduled(self) -> Scheduled:
        """Evaluate the schedules. They follow the frame count, so a resumed run carries on where it was."""
        loss = self._config.loss
        gamma = scheduled_discount(loss.gamma, loss.final_gamma, self.env_steps / self._config.env_step_budget)
        balance = faded(loss.balance_loss_coeff, self.env_steps / loss.balance_env_steps)
        explores = loss.exploration_loss_coeff or self._config.exploration.entropy_floor
        return Scheduled(gamma, loss.exploration_loss_coeff + self._added_weight if explores else None, balance or None)

    def _adapt_lr(self, divergence: Tensor) -> None:
        if self._warms_up:  # a policy that cannot move would raise the rate to its limit
            return
        settings, lr = self._config.optimizer, torch.as_tensor(self.optimizer.lr)
        limits = settings.lr_adaptive_min, settings.lr_adaptive_max
        lr.copy_(kl_adapted_lr(lr, divergence, settings.lr_schedule_kl_threshold, *limits))

    def _minibatches(self) -> Tensor:
        """Return one epoch's indices into the flattened batch, [minibatches, recurrence, sequences], on the host."""
        config, sequences = self._batching, self._sequences
        if config.shuffle_minibatches and config.num_batches_per_epoch > 1:
            sequences = sequences.take(torch.randperm(sequences.shape[1], generator=self._shuffling).numpy(), 1)
        by_minibatch = sequences.reshape(config.recurrence, config.num_batches_per_epoch, -1).swapaxes(0, 1)
        return torch.from_numpy(by_minibatch.copy())

    @functools.cached_property
    def _sequences(self) -> np.ndarray:
        """The indices into the flattened batch, [recurrence, sequences]. Each column is consecutive steps."""
        config = self._batching
        numbers = np.arange(config.samples, dtype=np.int64).reshape(-1, config.recurrence, config.trajectories)
        return numbers.transpose(1, 2, 0).reshape(config.recurrence, -1)
