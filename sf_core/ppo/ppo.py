"""The PPO update. Between a batch's arrival on the device and its statistics, nothing waits for the host."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sf_core.compiling.tracing import loop
from sf_core.config.algorithm import Unused
from sf_core.config.sections import Config, RewardConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.learning.algorithm import WORK_PER_CALL, Algorithm, AlgorithmContext, UpdateStats
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam, Lamb, TensorConfig, faded, kl_adapted_lr, scheduled_discount
from sf_core.learning.rewards import scaled_rewards
from sf_core.models.actor_critic import ActorCritic
from sf_core.ppo.exploration import EntropyFloor, IntrinsicReward
from sf_core.ppo.flags import ExplorationConfig, LossConfig, UpdateConfig, samples_per_batch
from sf_core.ppo.loss import explained_variance
from sf_core.ppo.minibatch import MinibatchLoss, RewardSizes, Targets, compute_targets
from sf_core.sampling.rollout_buffers import Trajectories

MOST_EPOCHS_PER_CALL = 64
# A compiled update has room for this many times fewer truncations than steps, until it needs more.
STEPS_PER_FINAL = 32


class Stage(NamedTuple):
    """What changes the shape of an update, and not only its numbers. Each stage is compiled by itself."""

    terms: frozenset[str]  # These are the optional terms that the loss has.
    holds_policy: bool  # If so, the critic alone learns.


class PPO(Algorithm):
    """Proximal Policy Optimization: several epochs of minibatch steps on each batch. The loss is in `loss.py`."""

    how_to_explore = "explore more with --intrinsic_reward=on --exploration_loss_coeff=0.01"
    how_to_learn_more = "learn more from each frame with a higher --num_epochs"

    def __init__(self, model: ActorCritic, config: Config, context: AlgorithmContext) -> None:
        super().__init__(model, config, context)
        self._updating = config.section(UpdateConfig)
        self._exploration = config.section(ExplorationConfig)
        self._ranks = context.ranks
        self._shuffling = np.random.default_rng(context.seed)
        self._floor = EntropyFloor(model, self._exploration)
        self._added_weight = 0.0
        self._intrinsic = IntrinsicReward(model, self._exploration, config.run.train_for_env_steps, context.seed)
        self._loss = TensorConfig[LossConfig](config.section(LossConfig), context.device)
        self._rewards = TensorConfig[RewardConfig](config.rewards, context.device)
        self._reward_sizes = torch.ones(len(RewardSizes._fields), device=context.device)
        self._recomputes = not self.reads_values(config)
        self._policy_parameters = model.policy_parameters if config.optimizer.critic_warmup_env_steps else []
        optimizer = Lamb if self._updating.optimizer == "lamb" else Adam
        self.optimizer = optimizer(model.parameters(), config.optimizer)
        self._is_eager = context.compiler.is_eager
        self._compiled_epochs = context.compiler(self._run_epochs)
        self._should_stop: Callable[[], bool] = lambda: False
        self._samples = samples_per_batch(config)
        self._room_for_finals = self._samples // min(config.batch.rollout, STEPS_PER_FINAL)

    @classmethod
    def check(
        cls, config: Config, spec: EnvSpec, model: ActorCritic, ranks: int, demonstrations: Sequence[Demonstration]
    ) -> None:
        loss = config.section(LossConfig)
        if demonstrations:
            raise UsageError(
                "PPO learns only from its own steps. Run `sample-forge clone` on the demonstrations first, and give "
                "that run to --warm_start, or add --algo=SAC."
            )
        if loss.exploration_loss == "symmetric_kl" and spec.has_box_actions:
            raise UsageError("--exploration_loss=symmetric_kl needs discrete actions. Use --exploration_loss=entropy.")
        if loss.balance_loss_coeff and spec.has_box_actions:
            raise UsageError("--balance_loss_coeff needs discrete actions. Set it to 0.")

    @classmethod
    def trajectories_per_batch(cls, config: Config, num_agents: int) -> int:
        return samples_per_batch(config) // config.batch.rollout

    @classmethod
    def optimizer_steps_per_step(cls, config: Config) -> float:
        return config.section(UpdateConfig).num_epochs / config.batch.batch_size

    @classmethod
    def reads_values(cls, config: Config) -> bool:
        return not (config.section(UpdateConfig).recompute_values or config.section(LossConfig).with_vtrace)

    @classmethod
    def unused_flags(cls, config: Config) -> Iterator[Unused]:
        loss = config.section(LossConfig)
        exploration = config.section(ExplorationConfig)
        if not exploration.entropy_floor:
            yield Unused("entropy_floor_env_steps", "--entropy_floor is 0", switch="entropy_floor")
        if exploration.intrinsic_reward == "off":
            yield Unused("intrinsic_reward_coeff", "--intrinsic_reward is off", switch="intrinsic_reward")
        if not loss.balance_loss_coeff:
            names = "balance_information balance_env_steps"
            yield Unused(names, "--balance_loss_coeff is 0", switch="balance_loss_coeff")
        if loss.with_vtrace:
            yield Unused("gae_lambda recompute_values", "--with_vtrace takes its place", switch="with_vtrace")
        else:
            yield Unused("vtrace_rho vtrace_c", "--with_vtrace is off", switch="with_vtrace")

    @classmethod
    def describe(cls, config: Config, spec: EnvSpec) -> Iterator[str]:
        if config.rewards.final_gamma is not None:
            yield f"The discount moves from {config.rewards.gamma:g} to {config.rewards.final_gamma:g} over the budget."

    @classmethod
    def ways_to_learn_faster(cls, config: Config) -> Iterator[str]:
        if (epochs := config.section(UpdateConfig).num_epochs) > 1:
            yield f"lower --num_epochs from {epochs}"
        if config.batch.batch_size < 1024:
            yield f"raise --batch_size from {config.batch.batch_size}"

    def prepare(self, batch: Batch) -> None:
        tensors = self._with_fixed_shapes(batch.to(self.context.device)).flat()
        order = self._order_of_epochs(shuffles=False)
        earlier_targets: list[Targets | None] = [None]
        if len(order) < self._updating.num_epochs:
            earlier_targets.append(Targets(*(torch.zeros_like(tensors["rewards"]) for _ in Targets._fields)))
        for holds_policy in {False, self.critic_warms_up}:
            for earlier in earlier_targets:
                self._compiled_epochs.prepare(tensors, order, earlier, Stage(self._terms(), holds_policy))

    def state_dict(self) -> dict[str, Any]:
        rewards = self.reward_statistics.state_dict()
        return {"entropy": self._floor.entropy, "rewards": rewards, **self._intrinsic.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._floor.entropy = float(state["entropy"])
        self._intrinsic.load_state_dict(state)
        if "rewards" in state:
            self.reward_statistics.load_state_dict(state["rewards"])

    def learn(
        self,
        batch: Batch,
        meanwhile: Callable[[], None] = lambda: None,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> UpdateStats | None:
        """Drop the samples that are too old, update the model on the rest, and return statistics."""
        rows = batch.trajectories
        is_recent = rows.policy_versions >= self.train_step - self._updating.max_policy_lag
        rows.valid.logical_and_(is_recent & (rows.policy_ids == self.context.policy))
        sample_stats = self.sample_stats(batch)
        if sample_stats.samples < 2:
            return None

        self.follow_lr_schedule()
        self._added_weight = self._floor.added_weight(rows, self.env_steps)
        self._measure_rewards(rows)
        self._intrinsic.note_rewards(rows, self.config.rewards, self._reward_unit, self.env_steps)
        batch = batch.to(self.context.device)
        bonuses = self._intrinsic.bonuses(batch.trajectories, rows.agent_ids[0], self.config.rewards.gamma)
        on_device = self.update(replace(batch, bonuses=bonuses), out_of_time)
        if bonuses is not None:
            on_device["intrinsic_reward"] = bonuses.std()
        meanwhile()

        # This is the only time that the host waits for an update.
        stats = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
        if faulty := [name for name, value in stats.items() if not math.isfinite(value)]:
            terms = [name for name in faulty if name.endswith("_loss") or name.startswith("extra/")]
            raise self.non_finite_error(" and ".join(terms) or "the gradient")

        self.env_steps += sample_stats.samples * self.context.frames_per_step
        self._floor.entropy = stats["entropy"]
        stats["valids_fraction"] = sample_stats.samples / (rows.valid.numel() * self._ranks.size)
        if self._exploration.intrinsic_reward != "off":
            stats.setdefault("intrinsic_reward", 0.0)
        return UpdateStats(
            sample_stats,
            entropy=stats.pop("entropy"),
            kl_divergence=stats.pop("kl_divergence"),
            explained_variance=stats.pop("explained_variance"),
            others=stats,
        )

    def update(self, batch: Batch, out_of_time: Callable[[], bool] = lambda: False) -> dict[str, Tensor]:
        """Run the part of `learn` that is on the device. The statistics are means over the last epoch.

        An eager update calls `out_of_time` after each step, and a compiled one after each call.
        """
        self._follow_schedules()
        tensors = self._with_fixed_shapes(batch).flat()
        stage = Stage(self._terms(), holds_policy=self.critic_warms_up)
        if self._is_eager:
            self._should_stop = functools.partial(self._count_steps, 1, out_of_time)

        targets = None
        stats: dict[str, Tensor] = {}
        faults = []
        for _ in range(self._updating.num_epochs // self._epochs_per_call):
            order = self._order_of_epochs(self._updating.shuffle_minibatches)
            if targets:
                # This is NaN if a step of the call before was not finite, and otherwise zero.
                faults.append(0 * (stats["loss"] + stats["grad_norm"]))
            stats, targets = self._compiled_epochs(tensors, order, targets, stage)
            if self._count_steps(0 if self._is_eager else order.shape[:2].numel(), out_of_time):
                break
        return stats | {"grad_norm": sum(faults, stats["grad_norm"])}

    @property
    def _reward_unit(self) -> float:
        """A usual reward, which floors and bonuses are measured in. While every reward is zero, any unit will do."""
        return (self.config.model.is_relative and self.reward_statistics.size) or 1.0

    def _measure_rewards(self, rows: Trajectories[Tensor]) -> None:
        statistics = self.reward_statistics
        had_no_unit = self.config.model.is_relative and not statistics.size
        statistics.update(scaled_rewards(rows.rewards[rows.valid], self.config.rewards), self._ranks)
        # Returns of novelty alone were in a unit that has nothing to do with the first real reward.
        if had_no_unit and statistics.size and [True] in self._ranks.table([self._intrinsic.is_on]):
            self.model.returns_normalizer.reset()

    def _count_steps(self, steps: int, out_of_time: Callable[[], bool]) -> bool:
        self.train_step += steps
        return out_of_time()

    def _with_fixed_shapes(self, batch: Batch) -> Batch:
        """Pad the batch for a compiler. If it has more truncations than there is room for, that takes a compilation."""
        if self._is_eager:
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
        if not (earlier or stage.holds_policy):
            for key, normalizer in self.model.normalizers.items():
                normalizer.update(batch.trajectories.obs[key][:-1].flatten(0, 1), ranks=self._ranks)
        targets = self._targets(batch, earlier)

        def earlier_epoch(minibatches: Tensor) -> list[Tensor]:
            stats = self._run_epoch(batch, targets, minibatches, stage)
            for old, new in zip(targets, self._targets(batch, targets), strict=True):
                old.copy_(new)
            return [stats["loss"] + stats["grad_norm"]]

        # This becomes NaN if a step of an earlier epoch is not finite.
        faults: Tensor | float = 0.0
        if len(order) > 1:
            targets = Targets(*(each.clone() for each in targets))
            faults = 0 * loop(earlier_epoch, order[:-1])[0].sum()
        stats = self._run_epoch(batch, targets, order[-1], stage)
        errors = targets.advantages * (RewardSizes(*self._reward_sizes).unit * self.model.returns_normalizer.scale)
        explained = explained_variance(errors, targets.returns, batch.trajectories.valid, self._ranks)
        stats |= {"grad_norm": stats["grad_norm"] + faults, "explained_variance": explained}
        return stats | {"lr": self.optimizer.lr.float()}, targets

    def _targets(self, batch: Batch, earlier: Targets | None) -> Targets:
        if earlier and not self._recomputes:
            return earlier
        with self.model.evaluating():
            return compute_targets(
                self.model,
                batch,
                config=self._loss.section,
                reward_config=self._rewards.section,
                sizes=RewardSizes(*self._reward_sizes),
                recompute=self._recomputes,
                earlier=earlier,
                ranks=self._ranks,
            )

    def _run_epoch(self, batch: Batch, targets: Targets, minibatches: Tensor, stage: Stage) -> dict[str, Tensor]:
        """Take a step on each minibatch, and return the means of their statistics."""
        # A policy that cannot move would raise an adaptive rate to its limit.
        schedule = "constant" if stage.holds_policy else self.config.optimizer.lr_schedule
        held = self._policy_parameters if stage.holds_policy else []
        names: list[str] = []

        def step(samples: Tensor) -> list[Tensor]:
            minibatch = MinibatchLoss(
                self.model, batch.trajectories, targets, samples, self._loss.section, self._ranks, stage.terms
            )
            grad_norm = self.optimizer.step(minibatch.loss, self._ranks, held)
            if schedule == "kl_adaptive_minibatch":
                self._adapt_lr(minibatch.divergence())
            # Each statistic is this rank's share of a sum over the ranks.
            stats = minibatch.statistics() | {"grad_norm": grad_norm / self._ranks.size}
            names[:] = stats
            return [value.detach() for value in stats.values()]

        means = torch.stack([each.mean() for each in loop(step, minibatches, until=self._should_stop)])
        self._ranks.add_up([means])
        stats = dict(zip(names, means, strict=True))
        if schedule == "kl_adaptive_epoch":
            self._adapt_lr(stats["kl_divergence"])
        return stats

    def _terms(self) -> frozenset[str]:
        loss = self.config.section(LossConfig)
        weights = {
            "exploration": loss.exploration_loss_coeff or self._exploration.entropy_floor,
            "balance": loss.balance_loss_coeff,
            "kl": loss.kl_loss_coeff,
        }
        return frozenset(name for name, weight in weights.items() if weight)

    def _follow_schedules(self) -> None:
        """Set the loss's tensors. The schedules follow the frame count, so a resumed run carries on where it was."""
        loss = self.config.section(LossConfig)
        rewards = self.config.rewards
        scheduled = {
            "gamma": scheduled_discount(rewards.gamma, rewards.final_gamma, self.progress),
            "exploration_loss_coeff": loss.exploration_loss_coeff + self._added_weight,
            "balance_loss_coeff": faded(loss.balance_loss_coeff, self.env_steps / (loss.balance_env_steps or math.inf)),
        }
        self._loss.update(vars(loss) | scheduled)
        self._rewards.update(vars(rewards) | scheduled)
        self._reward_sizes.copy_(torch.tensor([self._reward_unit, self.reward_limit]), non_blocking=True)

    def _adapt_lr(self, divergence: Tensor) -> None:
        config = self.optimizer.settings.section
        lr = kl_adapted_lr(
            self.optimizer.lr,
            divergence,
            threshold=config.lr_schedule_kl_threshold,
            lowest=config.lr_adaptive_min,
            highest=config.lr_adaptive_max,
        )
        self.optimizer.lr.copy_(lr)

    def _order_of_epochs(self, shuffles: bool) -> Tensor:
        """Return one call's indices into the flattened batch, [epochs, minibatches, recurrence, sequences]."""
        epochs = self._epochs_per_call
        minibatches = self._updating.num_batches_per_epoch
        columns = np.arange(self._sequences.shape[1])[None].repeat(epochs, 0)
        if shuffles and minibatches > 1:
            self._shuffling.permuted(columns, axis=1, out=columns)
        order = self._sequences.take(columns.reshape(epochs, minibatches, -1), 1).transpose(1, 2, 0, 3)
        return torch.from_numpy(np.ascontiguousarray(order)).to(self.context.device, non_blocking=True)

    @functools.cached_property
    def _epochs_per_call(self) -> int:
        """As many epochs as divide the update evenly, and take little enough time for a stop to be heard."""
        work = sum(each.numel() for each in self.model.parameters()) * self._samples
        most = 1 if self._is_eager else min(max(1, WORK_PER_CALL // work), MOST_EPOCHS_PER_CALL)
        return max(count for count in range(1, most + 1) if self._updating.num_epochs % count == 0)

    @functools.cached_property
    def _sequences(self) -> np.ndarray:
        """The indices into the flattened batch, [recurrence, sequences]. Each column is consecutive steps."""
        config = self.config.batch
        trajectories = self._samples // config.rollout
        numbers = np.arange(self._samples, dtype=np.int64).reshape(-1, config.recurrence, trajectories)
        return numbers.transpose(1, 2, 0).reshape(config.recurrence, -1)
