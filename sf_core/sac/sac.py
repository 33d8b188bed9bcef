"""Soft Actor-Critic (Haarnoja et al. 2018), with normalised critics."""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.compiling.tracing import loop
from sf_core.config.algorithms import SacConfig
from sf_core.config.flags import build_section
from sf_core.config.sections import LossConfig, OptimizerConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spaces import map_leaves
from sf_core.errors import RunError
from sf_core.learning.algorithm import WORK_PER_CALL, Algorithm, NonFiniteUpdate, Screening
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam, scheduled_lr
from sf_core.learning.replay_buffer import (
    ReplayBuffer,
    columns_of_fields,
    transition_dtype,
    transitions_of_batch,
    transitions_of_demonstration,
)
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.layers import concatenate
from sf_core.models.normalizers import Inputs
from sf_core.models.ranks import ALONE, Ranks
from sf_core.ppo.minibatch import scaled_rewards

log = logging.getLogger(__name__)


RMS_EPSILON = 1e-5
HEAD_GAIN = 0.1

REFILL_STEPS = 5000  # that a resumed run gathers before it learns, if it has lost its replay buffer
POLICY_DELAY = 2  # updates of the critics for each of the actor
TARGET_RATE = 0.01  # at which the target critics follow the critics
MOST_ROUNDS_PER_CALL = 8  # each is POLICY_DELAY updates of the critics, and one of the actor
USUAL_REWARDS_PER_UNIT = 10.0  # of a Q value, so that the first weights and temperature suit rewards of any size
FIRST_TEMPERATURE, TEMPERATURE_OPTIMIZER = 0.01, OptimizerConfig(learning_rate=3e-3, max_grad_norm=0)


class Critics(nn.Module):
    """Two MLPs from an observation and an action to a Q value.

    Each hidden layer's outputs are normalised, which keeps the values of untried actions from running away.
    """

    def __init__(self, in_size: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.in_size, self.networks = in_size, nn.ModuleList()
        for _ in range(2):
            layers = nn.Sequential()
            for inputs, outputs in itertools.pairwise((in_size, *sizes)):
                layers.extend([_linear(inputs, outputs, 1.0), nn.RMSNorm(outputs, RMS_EPSILON), nn.ReLU()])
            self.networks.append(layers.append(_linear((in_size, *sizes)[-1], 1, HEAD_GAIN)))

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Map [batch, inputs] and [batch, action size] to [2, batch]."""
        inputs = torch.cat([obs, actions], 1)
        return torch.stack([network(inputs)[:, 0] for network in self.networks])

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale each hidden unit's weights to length 1. If they grew, each step would turn them less."""
        for layer, following in itertools.pairwise(self.modules()):
            if isinstance(layer, nn.Linear) and isinstance(following, nn.RMSNorm):
                layer.weight /= layer.weight.norm(dim=1, keepdim=True)


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    nn.init.zeros_(layer.bias)
    return layer


@dataclass(frozen=True)
class SACConfig:
    """The parts of a run's config that SAC reads."""

    sac: SacConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    batch_size: int
    env_step_budget: int
    critic_warmup_env_steps: int = 0
    frameskip: int = 1
    steps_per_batch: int = 16


class Minibatches(NamedTuple):
    """Everything that some updates learn from, each [updates, batch, ...]. Rewards are in the critics' units."""

    obs: Any  # these are NumPy arrays, or on the device, tensors
    actions: Any
    rewards: Any
    discounts: Any
    next_obs: Any
    noise: Any  # standard normal, for sampling the policy
    next_noise: Any


class SAC(Algorithm):
    """Soft Actor-Critic. The model is the actor, and its value head is fitted to the critics for `Policy.value`."""

    def __init__(
        self,
        model: ActorCritic,
        config: SACConfig,
        device: torch.device,
        seed: int = 0,
        demonstrations: Sequence[Demonstration] = (),
        ranks: Ranks = ALONE,
        compiler: Compiler = EAGER,
    ) -> None:
        self.model, self._config, self._device = model.to(device), config, device
        self._screening = Screening(model, config.loss)
        self._random, self._columns = np.random.default_rng(seed), columns_of_fields(model.spec)
        actions = model.spec.actions.columns
        self._target_entropy = torch.full((), config.sac.target_entropy_per_action * actions, device=device)
        inputs = max(columns.stop for columns in self._columns.values())
        self.critics = Critics(inputs + actions, config.sac.critic_mlp_layers).to(device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.tensor(math.log(FIRST_TEMPERATURE), device=device, requires_grad=True)
        self.optimizer = Adam(model.parameters(), config.optimizer)
        self._critic_optimizer = Adam(self.critics.parameters(), config.optimizer)
        self._temperature_optimizer = Adam([self.log_temperature], TEMPERATURE_OPTIMIZER)
        self._reward_squares = self._reward_count = self._updates_owed = 0.0
        self._last_statistics = torch.zeros(1, 2, device=device)  # for a batch that pays for no update
        self._policy_parameters = model.policy_parameters
        self._compiled_update, self._compiled_fit = compiler(self._run_rounds), compiler(self._fit_value_head)
        work = POLICY_DELAY * config.batch_size * sum(each.numel() for each in self.critics.parameters())
        rounds = min(config.steps_per_batch * config.sac.updates_per_step / POLICY_DELAY, WORK_PER_CALL / work)
        self._updates_per_call = POLICY_DELAY * min(max(1, int(rounds)), MOST_ROUNDS_PER_CALL)
        self._refill_to = 0  # steps that the buffer must hold before the next update
        self.buffer = ReplayBuffer(transition_dtype(model.spec), config.sac.replay_buffer_size)
        for episode in demonstrations:
            self._remember(transitions_of_demonstration(episode, model.spec))

    def prepare(self, batch: Batch) -> None:
        def zeros(name: str, *leading: int) -> Tensor:
            shape = *leading, self._config.batch_size, *transition_dtype(self.model.spec)[name].shape
            return torch.zeros(shape, device=self._device)

        names = "obs", "action", "reward", "reward", "obs", "action", "action"
        minibatches = Minibatches(*(zeros(name, self._updates_per_call) for name in names))
        self._compiled_update.prepare(minibatches, self._tensor(0.0))
        self._compiled_fit.prepare(zeros("obs"), zeros("action"), self._tensor(1.0))

    def screen(self, batch: Batch) -> None:
        self._screening(batch)

    def set_lr(self, lr: float) -> None:
        for optimizer in (self.optimizer, self._critic_optimizer):
            optimizer.lr.fill_(lr)

    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        loss = build_section(LossConfig, {**vars(self._config.loss), **values})
        optimizer = build_section(OptimizerConfig, {**vars(self._config.optimizer), **values})
        self._config = replace(self._config, loss=loss, optimizer=optimizer)
        for each in (self.optimizer, self._critic_optimizer):
            each.configure(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "critics": _on_cpu(self.critics.state_dict()),
            "target_critics": _on_cpu(self.target_critics.state_dict()),
            "log_temperature": self.log_temperature.item(),
            "critic_moments": _on_cpu(self._critic_optimizer.state_dict()["state"]),
            "temperature_moments": _on_cpu(self._temperature_optimizer.state_dict()["state"]),
            "counts": [self._reward_squares, self._reward_count, self._updates_owed],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critics.load_state_dict(state["critics"])
        self.target_critics.load_state_dict(state["target_critics"])
        self.log_temperature.data.fill_(float(state["log_temperature"]))
        self._critic_optimizer.load_moments(state["critic_moments"])
        self._temperature_optimizer.load_moments(state["temperature_moments"])
        self._reward_squares, self._reward_count, self._updates_owed = counts = list(map(float, state["counts"]))
        if not all(0 <= count < math.inf for count in counts):
            raise ValueError(counts)

    def save_experience(self, folder: Path) -> None:
        if len(self.buffer):
            self.buffer.save(folder)

    def load_experience(self, folder: Path) -> None:
        if not self.buffer.load(folder) and self.env_steps:
            config = self._config
            self._refill_to = min(REFILL_STEPS, self.env_steps // config.frameskip, config.sac.replay_buffer_size)
            log.warning(
                "The run has no replay buffer to resume, as after a download or in a new stage. "
                f"Learning waits until the policy has filled a new one with {self._refill_to:,} steps."
            )

    def learn(
        self,
        batch: Batch,
        meanwhile: Callable[[], None] = lambda: None,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> dict[str, float] | None:
        """Add the batch to the replay buffer, take the updates that it pays for, and return statistics."""
        rows, config = batch.trajectories, self._config
        steps = transitions_of_batch(batch, self.model.spec)
        lags = self.train_step - rows.policy_versions.numpy()[rows.valid.numpy()]
        meanwhile()
        if not len(steps):
            return None
        settings, warms_up = config.optimizer, self.env_steps < config.critic_warmup_env_steps
        self.set_lr(scheduled_lr(settings.lr_schedule, settings.learning_rate, self.env_steps / config.env_step_budget))
        self._remember(steps)
        self.env_steps += len(steps) * config.frameskip
        self._updates_owed += len(steps) * config.sac.updates_per_step * (len(self.buffer) >= self._refill_to)

        statistics = [self._last_statistics]
        while self._updates_owed >= self._updates_per_call:
            statistics.append(self.update(self._sample(self._updates_per_call), warms_up))
            self._updates_owed -= self._updates_per_call
            if out_of_time():
                break
        losses = torch.cat(statistics[1:] or statistics)
        sample = self._sample(1)
        fitted = self._compiled_fit(*map(self._tensor, (sample.obs[0], sample.noise[0], self._reward_unit)))
        on_device = {"critic_loss": losses[:, 0].mean(), **fitted}
        *values, total = torch.stack([*on_device.values(), losses.sum()]).tolist()
        if not all(map(math.isfinite, (*values, total))):
            raise self._diagnose()
        self._last_statistics = losses
        return dict(zip(on_device, values, strict=True)) | {
            "lr": float(self.optimizer.lr),
            "replay_buffer_steps": len(self.buffer),
            "version_diff_min": int(lags.min()),
            "version_diff_avg": float(lags.mean()),
            "version_diff_max": int(lags.max()),
            "reward_min": float(steps["reward"].min()),
            "reward_max": float(steps["reward"].max()),
            "episode_ends": float((steps["terminated"] + steps["truncated"]).sum()),
        }

    def update(self, minibatches: Minibatches, holds_actor: bool) -> Tensor:
        """Update on each minibatch, in whole rounds.

        Returns [rounds, 2]: the critics' loss, and a sum of every loss and gradient norm, which should be finite.
        """
        self.train_step += len(minibatches.rewards)
        tensors = Minibatches(*map(self._tensor, minibatches))
        return self._compiled_update(tensors, self._tensor(holds_actor)).clone()

    def _run_rounds(self, minibatches: Minibatches, holds_actor: Tensor) -> Tensor:
        def one_round(*parts: Tensor) -> list[Tensor]:
            losses, norms = loop(lambda *own: self._update_critics(Minibatches(*own)), *parts)
            of_actor = self._update_actor(Minibatches(*(each[-1] for each in parts)), holds_actor > 0)
            return [losses.mean(), losses.sum() + norms.sum() + sum(of_actor)]

        return torch.stack(loop(one_round, *(each.unflatten(0, (-1, POLICY_DELAY)) for each in minibatches)), 1)

    def _remember(self, steps: np.ndarray) -> None:
        """Store steps, and count each once in the statistics of observations and rewards."""
        self.buffer.add(steps)
        for key, columns in self._columns.items():
            self.model.normalizers[key].update(self._tensor(steps["obs"][:, columns]))
        rewards = scaled_rewards(torch.from_numpy(steps["reward"].copy()), self._config.loss)
        self._reward_squares += rewards.double().square().sum().item()
        self._reward_count += len(steps)

    @property
    def _reward_unit(self) -> float:
        return USUAL_REWARDS_PER_UNIT * (math.sqrt(self._reward_squares / max(self._reward_count, 1)) or 1.0)

    def _sample(self, updates: int) -> Minibatches:
        """Draw minibatches of n-step transitions. They add up rewards alone, not the entropy of the steps between."""
        sac, loss = self._config.sac, self._config.loss
        indices = self.buffer.draw(self._random, (updates, self._config.batch_size), sac.replay_recency)
        first, last, each_reward, lengths = self.buffer.stretches(indices, sac.n_step)
        weights = loss.gamma ** np.arange(sac.n_step, dtype=np.float32) / self._reward_unit
        rewards = np.einsum("s,sub->ub", weights, scaled_rewards(torch.from_numpy(each_reward), loss).numpy())
        ended = last["terminated"] if loss.value_bootstrap else last["terminated"] + last["truncated"]
        discounts = loss.gamma**lengths * (1 - ended)
        noise = self._random.standard_normal((2, *first["action"].shape), np.float32)
        return Minibatches(first["obs"], first["action"], rewards, discounts, last["next_obs"], *noise)

    def _update_critics(self, minibatch: Minibatches) -> list[Tensor]:
        with torch.no_grad():
            next_values, log_probs, _ = self._criticise_policy(
                self.target_critics, minibatch.next_obs, minibatch.next_noise
            )
            soft_values = next_values - self.log_temperature.exp() * log_probs
            targets = torch.addcmul(minibatch.rewards, minibatch.discounts, soft_values)
        loss = (self.critics(_flat(self._inputs(minibatch.obs)), minibatch.actions) - targets).square().mean()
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
        entropy, temperature = -log_probs.detach().mean(), self.log_temperature.detach().exp()
        return {"value": values.mean(), "entropy": entropy, "temperature": temperature}

    def _criticise_policy(self, critics: Critics, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample the policy. Returns the lower Q values, the log-probabilities and the value head's outputs."""
        inputs, starts = self._inputs(obs), torch.zeros(1, len(obs), dtype=torch.bool, device=self._device)
        output = self.model.network(inputs, obs.new_zeros(len(obs), 0), starts)
        actions, log_probs = self.model.distribution(output.parameters[0], {}).squashed_sample(noise)
        return critics(_flat(inputs), actions).amin(0), log_probs, output.values[0]

    def _inputs(self, obs: Tensor) -> Inputs:
        return Inputs({key: obs[:, own].contiguous() for key, own in self._columns.items()}, self.model.normalizers)

    def _tensor(self, array: np.ndarray | float) -> Tensor:
        return torch.tensor(np.array(array, np.float32), device=self._device)

    def _diagnose(self) -> Exception:
        for name, tensor in (*self.model.state_dict().items(), *self.critics.state_dict().items()):
            if not tensor.isfinite().all():
                return RunError(f"The model's {name} is not finite, so these weights are discarded.")
        return NonFiniteUpdate("a loss of SAC was not finite. Lower --learning_rate, or check the model's arithmetic.")


def _flat(obs: Inputs) -> Tensor:
    return concatenate(list(obs.values()), 1)


def _on_cpu(tree: Any) -> Any:
    """Copy nested dicts of tensors to the CPU."""
    return map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), tree)
