"""Soft Actor-Critic (Haarnoja et al. 2018), with normalised critics."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sf_core.compiling.tracing import loop
from sf_core.config.algorithm import Unused
from sf_core.config.sections import LARGEST_FLOAT, Config, OptimizerConfig
from sf_core.envs.actions import LARGEST_BOUND
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spaces import leaves, map_leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.learning.algorithm import WORK_PER_CALL, Algorithm, AlgorithmContext, UpdateStats
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam
from sf_core.learning.replay_buffer import (
    ReplayBuffer,
    Steps,
    transition_dtype,
    transitions_of_batch,
    transitions_of_demonstration,
)
from sf_core.learning.rewards import scaled_rewards
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.encoders import Columns, SideBySide
from sf_core.models.normalizers import Inputs, squashed
from sf_core.processes.machine import free_memory
from sf_core.sac.critics import Critics
from sf_core.sac.flags import SacConfig

log = logging.getLogger(__name__)


REFILL_STEPS = 5000  # A resumed run that has lost its replay buffer gathers this many before it learns.
POLICY_DELAY = 2  # A round is this many updates of the critics, and one of the actor.
MOST_ROUNDS_PER_CALL = 8
TARGET_RATE = 0.01  # The target critics follow the critics at this rate.
# A Q value's unit is this many usual rewards, so that the first weights and temperature suit rewards of any size.
USUAL_REWARDS_PER_UNIT = 10.0
FIRST_TEMPERATURE = 0.01
TEMPERATURE_OPTIMIZER = OptimizerConfig(learning_rate=3e-3, max_grad_norm=0)


class Minibatches(NamedTuple):
    """Everything that some updates learn from, each [updates, batch, ...]. Rewards are in the critics' units."""

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_obs: Tensor
    noise: Tensor  # The policy is sampled with this standard normal noise.
    next_noise: Tensor


class SAC(Algorithm):
    """Soft Actor-Critic. The model is the actor, and its value head is fitted to the critics for `Policy.value`."""

    how_to_explore = "start from --demonstrations"
    how_to_learn_more = "learn more from each frame with a higher --updates_per_step"

    def __init__(self, model: ActorCritic, config: Config, context: AlgorithmContext) -> None:
        super().__init__(model, config, context)
        device = context.device
        self._sac = config.section(SacConfig)
        self._device = device
        self._random = np.random.default_rng(context.seed)
        fields = model.spec.observations.fields  # A stored observation has these side by side, as the critics read it.
        self._columns = {group.key: Columns(group.fields, fields).to(device) for group in model.spec.observed_groups}
        self._flat = SideBySide(fields, model.spec.groups).to(device)
        target_entropy = self._sac.target_entropy_per_action * model.spec.actions.columns
        self._target_entropy = torch.full((), target_entropy, device=device)

        self.critics = _critics_for(model.spec, self._sac).to(device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.tensor(math.log(FIRST_TEMPERATURE), device=device, requires_grad=True)
        self.optimizer = Adam(model.parameters(), config.optimizer)
        self._critic_optimizer = Adam(self.critics.parameters(), config.optimizer)
        self._temperature_optimizer = Adam([self.log_temperature], TEMPERATURE_OPTIMIZER)
        self._policy_parameters = model.policy_parameters

        self._updates_owed = 0.0
        self._last_statistics = torch.zeros(1, 2, device=device)  # A batch that pays for no update reports these.
        self._compiled_update = context.compiler(self._run_rounds)
        self._compiled_fit = context.compiler(self._fit_value_head)
        work = POLICY_DELAY * config.batch.batch_size * sum(each.numel() for each in self.critics.parameters())
        rounds = min(context.steps_per_batch * self._sac.updates_per_step / POLICY_DELAY, WORK_PER_CALL / work)
        self._updates_per_call = POLICY_DELAY * min(max(1, int(rounds)), MOST_ROUNDS_PER_CALL)

        self._refill_to = 0  # The buffer must hold this many steps before the next update.
        self.buffer = ReplayBuffer(transition_dtype(model.spec), self._sac.replay_buffer_size, context.batch_device)
        for episode in context.demonstrations:
            self._remember(transitions_of_demonstration(episode, model.spec))

    @classmethod
    def check(
        cls, config: Config, spec: EnvSpec, model: ActorCritic, ranks: int, demonstrations: Sequence[Demonstration]
    ) -> None:
        if reason := next(_refusals(config, spec, model, ranks), None):
            raise UsageError(f"SAC {reason}")
        capacity = config.section(SacConfig).replay_buffer_size
        if (shown := sum(map(len, demonstrations))) > capacity:
            raise UsageError(
                f"The demonstrations have {shown:,} steps, and the replay buffer holds {capacity:,}. "
                "Raise --replay_buffer_size."
            )
        needed = capacity * transition_dtype(spec).itemsize
        if needed > (free := free_memory()):
            raise UsageError(
                f"A replay buffer of {capacity:,} steps needs {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB "
                "of memory is free. Lower --replay_buffer_size."
            )

    @classmethod
    def trajectories_per_batch(cls, config: Config, num_agents: int) -> int:
        return num_agents

    @classmethod
    def optimizer_steps_per_step(cls, config: Config) -> float:
        return config.section(SacConfig).updates_per_step

    @classmethod
    def work_per_step(cls, config: Config, model: ActorCritic) -> int:
        with torch.device("meta"):
            critics = _critics_for(model.spec, config.section(SacConfig))
        return sum(each.numel() for each in (*model.parameters(), *critics.parameters())) * config.batch.batch_size

    @classmethod
    def unused_flags(cls, config: Config) -> Iterator[Unused]:
        yield Unused("recurrence", "SAC learns from single steps")
        yield Unused("final_gamma", "SAC keeps one discount")

    @classmethod
    def describe(cls, config: Config, spec: EnvSpec) -> Iterator[str]:
        sac = config.section(SacConfig)
        size = sac.replay_buffer_size * transition_dtype(spec).itemsize / 2**20
        critics = f"two more critics {list(sac.critic_mlp_layers)}"
        yield f"SAC: that model learns from {critics}, updates per step {sac.updates_per_step:g}"
        yield f"Replay buffer: {sac.replay_buffer_size:,} steps in {size:,.0f} MiB"

    @classmethod
    def ways_to_learn_faster(cls, config: Config) -> Iterator[str]:
        yield f"lower --updates_per_step from {config.section(SacConfig).updates_per_step:g}"

    @property
    def optimizers(self) -> list[Adam]:
        return [self.optimizer, self._critic_optimizer]

    def prepare(self, batch: Batch) -> None:
        def zeros(name: str, *leading: int) -> Tensor:
            shape = *leading, self.config.batch.batch_size, *transition_dtype(self.model.spec)[name].shape
            return torch.zeros(shape, device=self._device)

        names = "obs", "action", "reward", "reward", "obs", "action", "action"
        minibatches = Minibatches(*(zeros(name, self._updates_per_call) for name in names))
        self._compiled_update.prepare(minibatches, self._tensor(0.0))
        self._compiled_fit.prepare(zeros("obs"), zeros("action"), self._tensor(1.0))

    def state_dict(self) -> dict[str, Any]:
        return {
            "critics": _on_cpu(self.critics.state_dict()),
            "target_critics": _on_cpu(self.target_critics.state_dict()),
            "log_temperature": self.log_temperature.item(),
            "critic_moments": _on_cpu(self._critic_optimizer.state_dict()["state"]),
            "temperature_moments": _on_cpu(self._temperature_optimizer.state_dict()["state"]),
            "rewards": self.reward_statistics.state_dict(),
            "updates_owed": self._updates_owed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critics.load_state_dict(state["critics"])
        self.target_critics.load_state_dict(state["target_critics"])
        self.log_temperature.data.fill_(float(state["log_temperature"]))
        self._critic_optimizer.load_moments(state["critic_moments"])
        self._temperature_optimizer.load_moments(state["temperature_moments"])
        if "counts" in state:  # This is how the first SAC checkpoints hold the same numbers.
            squares, steps, owed = state["counts"]
            rewards = {"steps": steps, "paying_steps": steps, "squares": squares, "largest": LARGEST_FLOAT}
            state = {"rewards": rewards, "updates_owed": owed}
        self.reward_statistics.load_state_dict(state["rewards"])
        self._updates_owed = float(state["updates_owed"])
        if not 0 <= self._updates_owed < math.inf:
            raise ValueError("updates_owed")

    def save_experience(self, folder: Path) -> None:
        if len(self.buffer):
            self.buffer.save(folder)

    def load_experience(self, folder: Path) -> None:
        if not self.buffer.load(folder) and self.env_steps:
            steps = self.env_steps // self.context.frames_per_step
            self._refill_to = min(REFILL_STEPS, steps, self._sac.replay_buffer_size)
            log.warning(
                "The run has no replay buffer to resume, as after a download or in a new stage. "
                f"Learning waits until the policy has filled a new one with {self._refill_to:,} steps."
            )

    def learn(
        self,
        batch: Batch,
        meanwhile: Callable[[], None] = lambda: None,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> UpdateStats | None:
        """Add the batch to the replay buffer, take the updates that it pays for, and return statistics."""
        steps = transitions_of_batch(batch, self.model.spec)
        sample_stats = self.sample_stats(batch)
        meanwhile()
        if not (count := len(steps.reward)):
            return None

        holds_actor = self.critic_warms_up
        self.follow_lr_schedule()
        self._remember(steps)
        self.env_steps += count * self.context.frames_per_step
        if len(self.buffer) >= self._refill_to:
            self._updates_owed += count * self._sac.updates_per_step

        statistics = []
        while self._updates_owed >= self._updates_per_call:
            statistics.append(self.update(self._sample(self._updates_per_call), holds_actor))
            self._updates_owed -= self._updates_per_call
            if out_of_time():
                break
        losses = torch.cat(statistics or [self._last_statistics])

        sample = self._sample(1)
        fitted = self._compiled_fit(sample.obs[0], sample.noise[0], self._tensor(self._reward_unit))
        on_device = {"critic_loss": losses[:, 0].mean(), **fitted}
        *values, total = torch.stack([*on_device.values(), losses.sum()]).tolist()
        if not all(map(math.isfinite, (*values, total))):
            raise self.non_finite_error("a loss of SAC", self.critics)

        self._last_statistics = losses
        stats = dict(zip(on_device, values, strict=True))
        stats |= {"lr": float(self.optimizer.lr), "replay_buffer_steps": len(self.buffer)}
        return UpdateStats(sample_stats, entropy=stats.pop("entropy"), others=stats)

    def update(self, minibatches: Minibatches, holds_actor: bool) -> Tensor:
        """Update on each minibatch, in whole rounds.

        Returns [rounds, 2]: the critics' loss, and a sum of every loss and gradient norm, which should be finite.
        """
        self.train_step += len(minibatches.rewards)
        return self._compiled_update(minibatches, self._tensor(holds_actor)).clone()

    def _run_rounds(self, minibatches: Minibatches, holds_actor: Tensor) -> Tensor:
        def one_round(*parts: Tensor) -> list[Tensor]:
            losses, norms = loop(lambda *fields: self._update_critics(Minibatches(*fields)), *parts)
            of_actor = self._update_actor(Minibatches(*(each[-1] for each in parts)), holds_actor > 0)
            return [losses.mean(), losses.sum() + norms.sum() + sum(of_actor)]

        return torch.stack(loop(one_round, *(each.unflatten(0, (-1, POLICY_DELAY)) for each in minibatches)), 1)

    def _remember(self, steps: Steps) -> None:
        """Store steps with their actions squashed, and count each once in the running statistics."""
        self.buffer.add(steps._replace(action=steps.action.tanh()))
        obs = steps.obs.to(self._device)
        for key, columns in self._columns.items():
            self.model.normalizers[key].update(columns(obs))
        self.reward_statistics.update(scaled_rewards(steps.reward, self.config.rewards))

    @property
    def _reward_unit(self) -> float:
        """The unit of a Q value. It is zero while every reward has been."""
        return USUAL_REWARDS_PER_UNIT * self.reward_statistics.size_per_step

    def _sample(self, updates: int) -> Minibatches:
        """Draw minibatches of n-step transitions. They add up rewards alone, not the entropy of the steps between."""
        sac = self._sac
        config = self.config.rewards
        indices = self.buffer.draw(self._random, (updates, self.config.batch.batch_size), sac.replay_recency)
        first, last, each_reward, lengths = self.buffer.stretches(indices, sac.n_step)
        learned = squashed(scaled_rewards(each_reward, config), self.reward_limit)
        weights = config.gamma ** torch.arange(sac.n_step, device=learned.device) / (self._reward_unit or 1.0)
        rewards = (weights[:, None, None] * learned).sum(0)
        ended = last.terminated if config.value_bootstrap else last.terminated + last.truncated
        discounts = config.gamma**lengths * (1 - ended)
        noise = torch.from_numpy(self._random.standard_normal((2, *first.action.shape), np.float32))
        fields = first.obs, first.action, rewards, discounts, last.next_obs, *noise
        return Minibatches(*(each.contiguous().to(self._device, non_blocking=True) for each in fields))

    def _update_critics(self, minibatch: Minibatches) -> list[Tensor]:
        with torch.no_grad():
            next_values, log_probs, _ = self._criticise_policy(
                self.target_critics, minibatch.next_obs, minibatch.next_noise
            )
            soft_values = next_values - self.log_temperature.exp() * log_probs
            targets = torch.addcmul(minibatch.rewards, minibatch.discounts, soft_values)
        loss = (self.critics(self._flat(self._inputs(minibatch.obs)), minibatch.actions) - targets).square().mean()
        norm = self._critic_optimizer.step(loss)
        self.critics.normalize_weights()
        with torch.no_grad():
            for target, weights in zip(self.target_critics.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(weights, TARGET_RATE)
        return [loss.detach(), norm]

    def _update_actor(self, minibatch: Minibatches, is_held: Tensor) -> list[Tensor]:
        """Update the actor and the temperature. Returns the actor's loss and gradient norm."""
        values, log_probs, _ = self._criticise_policy(self.critics, minibatch.obs, minibatch.noise)
        loss = (self.log_temperature.detach().exp() * log_probs - values).mean()
        norm = self.optimizer.step(loss, skip=is_held)
        surplus = -log_probs.detach().mean() - self._target_entropy
        self._temperature_optimizer.step(self.log_temperature * surplus, skip=is_held)
        return [loss.detach(), norm]

    def _fit_value_head(self, obs: Tensor, noise: Tensor, reward_unit: Tensor) -> dict[str, Tensor]:
        """Take one step towards the critics' values, which leaves the actions as they are. Return statistics."""
        normalizer = self.model.returns_normalizer
        values, log_probs, estimates = self._criticise_policy(self.target_critics, obs, noise)
        values = values.detach() * reward_unit
        normalizer.update(values[:, None])
        self.optimizer.step((estimates - normalizer(values)).square().mean(), held=self._policy_parameters)
        entropy = -log_probs.detach().mean()
        temperature = self.log_temperature.detach().exp()
        return {"value": values.mean(), "entropy": entropy, "temperature": temperature}

    def _criticise_policy(self, critics: Critics, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample the policy. Returns the lower Q values, the log-probabilities and the value head's outputs."""
        inputs = self._inputs(obs)
        starts = torch.zeros(1, len(obs), dtype=torch.bool, device=self._device)
        output = self.model.network(inputs, obs.new_zeros(len(obs), 0), starts)
        actions, log_probs = self.model.distribution(output.parameters[0], {}).squashed_sample(noise)
        return critics(self._flat(inputs), actions).amin(0), log_probs, output.values[0]

    def _inputs(self, obs: Tensor) -> Inputs:
        raw = {key: columns(obs).contiguous() for key, columns in self._columns.items()}
        return Inputs(raw, self.model.normalizers, self.model.group_of)

    def _tensor(self, number: float) -> Tensor:
        return torch.full((), float(number), device=self._device)


def _on_cpu(tree: Any) -> Any:
    """Copy nested dicts of tensors to the CPU."""
    return map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def _critics_for(spec: EnvSpec, config: SacConfig) -> Critics:
    inputs = sum(each.shape[0] for each in spec.observations.fields)
    return Critics(inputs + spec.actions.columns, config.critic_mlp_layers)


def _refusals(config: Config, spec: EnvSpec, model: ActorCritic, ranks: int) -> Iterator[str]:
    """Yield why SAC cannot train this run. It trains one policy without memory, from vectors to bounded Box actions."""
    if spec.agents:
        yield "trains one agent, and this env has several. Use --algo=PPO."
    if not all(_is_bounded_box(leaf) for _, leaf in leaves(spec.action_space)):
        actions = " ".join(str(spec.action_space).split())[:200]
        yield f"needs Box actions with finite bounds, and this env has {actions}. Use --algo=PPO."
    if spec.has_images:
        yield "reads vectors, and this env has images. Leave them out with --obs_keys, or use --algo=PPO."
    if model.state_size:
        yield "cannot train a recurrent core. Leave it out, or use --algo=PPO."
    if model.extra_head is not None:
        yield "has no place for an extra head. Leave it out, or use --algo=PPO."
    if (config.policies.num_policies or 1) > 1 or config.policies.self_play or config.pbt.with_pbt:
        yield "trains one policy. Leave out --num_policies, --with_pbt and --self_play, or use --algo=PPO."
    if ranks > 1:
        yield "runs on one rank. Start it without torchrun."
    if config.optimizer.adapts_to_kl:
        yield "has no KL divergence to adapt to. Use --lr_schedule=constant or linear_decay."
    if not (config.model.squash_actions and config.model.rescale_actions):
        yield "needs --squash_actions and --rescale_actions, also in a run that it is to start from."


def _is_bounded_box(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    return bool((abs(space.low.astype(float)) < LARGEST_BOUND).all() and (space.high < LARGEST_BOUND).all())
