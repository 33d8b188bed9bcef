"""The PPO update. Between a batch's arrival on the device and its statistics, nothing waits for the host."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.compiling.tracing import loop
from sf_core.config.flags import build_section
from sf_core.config.sections import BatchConfig, ExplorationConfig, LossConfig, OptimizerConfig
from sf_core.errors import RunError
from sf_core.learning.algorithm import WORK_PER_CALL, Algorithm, NonFiniteUpdate, Screening
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam, Lamb, TensorConfig, faded, kl_adapted_lr, scheduled_discount, scheduled_lr
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.ranks import ALONE, Ranks
from sf_core.ppo.exploration import EntropyFloor, IntrinsicReward
from sf_core.ppo.loss import explained_variance
from sf_core.ppo.minibatch import MinibatchLoss, Targets, compute_targets

MOST_EPOCHS_PER_CALL = 64
STEPS_PER_FINAL = 32  # a compiled update has room for this many times fewer truncations than steps, until it needs more


@dataclass(frozen=True)
class PPOConfig:
    """The sections of a run's config that PPO reads."""

    batching: BatchConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    env_step_budget: int
    frameskip: int = 1
    policy_id: int = 0
    exploration: ExplorationConfig = ExplorationConfig()  # noqa: RUF009
    critic_warmup_env_steps: int = 0


class Stage(NamedTuple):
    """What changes the shape of an update, and not only its numbers. Each stage is compiled by itself."""

    terms: frozenset[str]  # the optional ones of the loss
    holds_policy: bool  # so that the critic alone learns


class PPO(Algorithm):
    """Proximal Policy Optimization: several epochs of minibatch steps on each batch. The loss is `algo/ppo.py`."""

    def __init__(
        self,
        model: ActorCritic,
        config: PPOConfig,
        device: torch.device,
        seed: int = 0,
        ranks: Ranks = ALONE,
        compiler: Compiler = EAGER,
    ) -> None:
        self.model = model.to(device)
        self._config, self._batching, self._device = config, config.batching, device
        self._ranks, self._screening = ranks, Screening(model, config.loss)
        self._shuffling = np.random.default_rng(seed)
        self._floor, self._added_weight = EntropyFloor(model, config.exploration, config.env_step_budget), 0.0
        self._intrinsic = IntrinsicReward(model, config.exploration, config.env_step_budget, seed)
        self._loss = TensorConfig[LossConfig](config.loss, device)
        self._recomputes = config.batching.recompute_values or config.loss.with_vtrace
        self._policy_parameters = model.policy_parameters if config.critic_warmup_env_steps else []
        self.optimizer = (Lamb if config.optimizer.optimizer == "lamb" else Adam)(model.parameters(), config.optimizer)
        self._compiler, self._compiled_epochs = compiler, compiler(self._run_epochs)
        self._should_stop: Callable[[], bool] = lambda: False
        self._room_for_finals = max(self._batching.trajectories, self._batching.samples // STEPS_PER_FINAL)

    def prepare(self, batch: Batch) -> None:
        tensors, order = self._with_fixed_shapes(batch.to(self._device)).flat(), self._order_of_epochs(shuffles=False)
        later = Targets(*(torch.zeros_like(tensors["rewards"]) for _ in Targets._fields))
        for holds_policy in {False, self._warms_up}:
            for earlier in [None] if len(order) == self._batching.num_epochs else [None, later]:
                self._compiled_epochs.prepare(tensors, order, earlier, Stage(self._terms(), holds_policy))

    def screen(self, batch: Batch) -> None:
        self._screening(batch)

    def set_lr(self, lr: float) -> None:
        self.optimizer.lr.fill_(lr)

    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        loss = build_section(LossConfig, {**vars(self._config.loss), **values})
        optimizer = build_section(OptimizerConfig, {**vars(self._config.optimizer), **values})
        self._config = replace(self._config, loss=loss, optimizer=optimizer)
        self.optimizer.configure(optimizer)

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
        on_device = self.update(replace(batch, bonuses=bonuses).to(self._device), out_of_time)
        meanwhile()
        stats = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))  # the only wait
        if not all(map(math.isfinite, stats.values())):
            raise self._diagnose(stats)
        self.env_steps += count * config.frameskip
        self._floor.entropy = stats["entropy"]
        if config.exploration.intrinsic_reward != "off":
            stats["intrinsic_reward"] = 0.0 if bonuses is None else float(bonuses.std())
        return stats | {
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

        An eager update calls `out_of_time` after each step, and a compiled one after each call.
        """
        self._loss.update(vars(self._config.loss) | self._scheduled())
        tensors, stage = self._with_fixed_shapes(batch).flat(), Stage(self._terms(), self._warms_up)
        if self._compiler.is_eager:
            self._should_stop = functools.partial(self._count_steps, 1, out_of_time)
        config, targets, faults, stats = self._batching, None, [], dict[str, Tensor]()
        for _ in range(config.num_epochs // self._epochs_per_call):
            order = self._order_of_epochs(config.shuffle_minibatches)
            if targets:  # this is NaN if a step of the call before was not finite, and otherwise zero
                faults.append(0 * (stats["loss"] + stats["grad_norm"]))
            stats, targets = self._compiled_epochs(tensors, order, targets, stage)
            if self._count_steps(0 if self._compiler.is_eager else order.shape[:2].numel(), out_of_time):
                break
        return stats | {"grad_norm": sum(faults, stats["grad_norm"])}

    @property
    def _warms_up(self) -> bool:
        return self.env_steps < self._config.critic_warmup_env_steps

    def _count_steps(self, steps: int, out_of_time: Callable[[], bool]) -> bool:
        self.train_step += steps
        return out_of_time()

    def _with_fixed_shapes(self, batch: Batch) -> Batch:
        """Pad the batch for a compiler. If it has more truncations than there is room for, that takes a compilation."""
        if self._compiler.is_eager:
            return batch
        while len(batch.final_steps) > self._room_for_finals:
            self._room_for_finals *= 4
        return batch.padded(self._room_for_finals)

    def _run_epochs(
        self, tensors: dict[str, Tensor], order: Tensor, earlier: Targets | None, stage: Stage
    ) -> tuple[dict[str, Tensor], Targets]:
        """Take the steps of some epochs, and return the last one's statistics and targets. This is what is compiled.

        `tensors` are the batch's, and `earlier` is the targets of the epoch before, if there was one.
        """
        batch = Batch.from_flat(tensors)
        for key, normalizer in () if earlier or stage.holds_policy else self.model.normalizers.items():
            normalizer.update(batch.trajectories.obs[key][:-1].flatten(0, 1), ranks=self._ranks)
        targets = self._targets(batch, earlier)

        def earlier_epoch(minibatches: Tensor) -> list[Tensor]:
            stats = self._run_epoch(batch, targets, minibatches, stage)
            for old, new in zip(targets, self._targets(batch, targets), strict=True):
                old.copy_(new)
            return [stats["loss"] + stats["grad_norm"]]

        faults: Tensor | float = 0.0  # or NaN, if a step of an earlier epoch was not finite
        if len(order) > 1:
            targets = Targets(*(each.clone() for each in targets))
            faults = 0 * loop(earlier_epoch, order[:-1])[0].sum()
        stats = self._run_epoch(batch, targets, order[-1], stage)
        errors = targets.advantages * self.model.returns_normalizer.scale
        explained = explained_variance(errors, targets.returns, batch.trajectories.valid, self._ranks)
        stats |= {"grad_norm": stats["grad_norm"] + faults, "explained_variance": explained}
        return stats | {"lr": self.optimizer.lr.float()}, targets

    def _targets(self, batch: Batch, earlier: Targets | None) -> Targets:
        if earlier and not self._recomputes:
            return earlier
        with self.model.evaluating():
            return compute_targets(self.model, batch, self._loss.section, self._recomputes, earlier, self._ranks)

    def _run_epoch(self, batch: Batch, targets: Targets, minibatches: Tensor, stage: Stage) -> dict[str, Tensor]:
        """Take a step on each minibatch, and return the means of their statistics."""
        # A policy that cannot move would raise an adaptive rate to its limit.
        schedule = "constant" if stage.holds_policy else self._config.optimizer.lr_schedule
        held, names = self._policy_parameters if stage.holds_policy else [], list[str]()

        def step(samples: Tensor) -> list[Tensor]:
            inputs = batch.trajectories, targets, samples, self._loss.section, self._ranks, stage.terms
            minibatch = MinibatchLoss(self.model, *inputs)
            grad_norm = self.optimizer.step(minibatch.loss, self._ranks, held)
            if schedule == "kl_adaptive_minibatch":
                self._adapt_lr(minibatch.divergence())
            stats = minibatch.statistics() | {"grad_norm": grad_norm / self._ranks.size}  # a share, like the rest
            names[:] = stats
            return [value.detach() for value in stats.values()]

        means = torch.stack([each.mean() for each in loop(step, minibatches, until=self._should_stop)])
        self._ranks.add_up([means])
        stats = dict(zip(names, means, strict=True))
        if schedule == "kl_adaptive_epoch":
            self._adapt_lr(stats["kl_divergence"])
        return stats

    def _diagnose(self, stats: dict[str, float]) -> Exception:
        for name, tensor in self.model.state_dict().items():
            if not tensor.isfinite().all():  # a layer's own statistics, say, which no optimiser guards
                return RunError(f"The model's {name} is not finite, so these weights are discarded.")
        terms = [name for name in stats if name.endswith("_loss") or name.startswith("extra/")]
        sources = [name for name in terms if not math.isfinite(stats[name])] or ["the gradient"]
        return NonFiniteUpdate(
            f"{' and '.join(sources)} was not finite. Lower --learning_rate, or check the model's arithmetic."
        )

    def _terms(self) -> frozenset[str]:
        loss = self._config.loss
        weights = {
            "exploration": loss.exploration_loss_coeff or self._config.exploration.entropy_floor,
            "balance": loss.balance_loss_coeff,
            "kl": loss.kl_loss_coeff,
        }
        return frozenset(name for name, weight in weights.items() if weight)

    def _scheduled(self) -> dict[str, float]:
        """Evaluate the schedules. They follow the frame count, so a resumed run carries on where it was."""
        loss = self._config.loss
        return {
            "gamma": scheduled_discount(loss.gamma, loss.final_gamma, self.env_steps / self._config.env_step_budget),
            "exploration_loss_coeff": loss.exploration_loss_coeff + self._added_weight,
            "balance_loss_coeff": faded(loss.balance_loss_coeff, self.env_steps / loss.balance_env_steps),
        }

    def _adapt_lr(self, divergence: Tensor) -> None:
        settings, lr = self.optimizer.settings.section, self.optimizer.lr
        limits = settings.lr_adaptive_min, settings.lr_adaptive_max
        lr.copy_(kl_adapted_lr(lr, divergence, settings.lr_schedule_kl_threshold, *limits))

    def _order_of_epochs(self, shuffles: bool) -> Tensor:
        """Return one call's indices into the flattened batch, [epochs, minibatches, recurrence, sequences]."""
        config, epochs, count = self._batching, self._epochs_per_call, self._sequences.shape[1]
        columns = np.arange(count)[None].repeat(epochs, 0)
        if shuffles and config.num_batches_per_epoch > 1:
            self._shuffling.permuted(columns, axis=1, out=columns)
        order = self._sequences.take(columns.reshape(epochs, config.num_batches_per_epoch, -1), 1)
        return torch.from_numpy(np.ascontiguousarray(order.transpose(1, 2, 0, 3))).to(self._device, non_blocking=True)

    @functools.cached_property
    def _epochs_per_call(self) -> int:
        """As many epochs as divide the update evenly, and take little enough time for a stop to be heard."""
        work = sum(each.numel() for each in self.model.parameters()) * self._batching.samples
        most = 1 if self._compiler.is_eager else min(max(1, WORK_PER_CALL // work), MOST_EPOCHS_PER_CALL)
        return max(count for count in range(1, most + 1) if self._batching.num_epochs % count == 0)

    @functools.cached_property
    def _sequences(self) -> np.ndarray:
        """The indices into the flattened batch, [recurrence, sequences]. Each column is consecutive steps."""
        config = self._batching
        numbers = np.arange(config.samples, dtype=np.int64).reshape(-1, config.recurrence, config.trajectories)
        return numbers.transpose(1, 2, 0).reshape(config.recurrence, -1)
