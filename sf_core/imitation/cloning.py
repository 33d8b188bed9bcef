"""Behaviour cloning: fitting a policy to demonstrated actions by maximum likelihood."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.config.cloning import CloneConfig
from sf_core.config.sections import BatchConfig, OptimizerConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.learning.adam import Adam
from sf_core.models.actor_critic import ActorCritic

PADDING = -1
SHORTFALL_WEIGHT = 2.0  # the likelihood gains at most 1 from each unit of a lower log deviation, so this always wins


class Steps:
    """Episodes laid end to end, so that one index names a step. Final observations, which have no action, are not."""

    def __init__(self, episodes: Sequence[Demonstration]) -> None:
        self.obs = {
            key: torch.from_numpy(np.concatenate([each.obs[key][: len(each)] for each in episodes]))
            for key in episodes[0].obs
        }
        self.actions = torch.from_numpy(np.concatenate([each.actions for each in episodes]))
        self.starts = torch.from_numpy(np.concatenate([np.arange(len(each)) == 0 for each in episodes]))
        self._episodes = np.split(np.arange(len(self.actions)), self.starts.nonzero()[1:, 0].tolist())

    def minibatches(self, batch: BatchConfig, has_memory: bool, random: np.random.Generator) -> Sequence[Tensor]:
        """Deal every step into minibatches of indices, [recurrence, sequences], padded where they run out.

        With memory, each column holds whole episodes and goes on in the next minibatch, so the state can carry over.
        """
        if not has_memory:
            return torch.from_numpy(random.permutation(len(self.actions)))[None].split(batch.batch_size, 1)
        width = min(batch.batch_size // batch.recurrence, len(self._episodes))
        columns: list[tuple[int, int, list[np.ndarray]]] = [(0, index, []) for index in range(max(width, 1))]
        for episode in (self._episodes[index] for index in random.permutation(len(self._episodes))):
            length, index, dealt = columns[0]  # the shortest
            heapq.heapreplace(columns, (length + len(episode), index, [*dealt, episode]))
        table = np.full((max(columns)[0], len(columns)), PADDING)
        for length, index, dealt in columns:
            table[:length, index] = np.concatenate(dealt)
        return torch.from_numpy(table).split(batch.recurrence)


class Minibatch(NamedTuple):
    """Demonstrated steps. Each tensor is [recurrence, sequences, ...]."""

    obs: dict[str, Tensor]
    episode_starts: Tensor
    actions: Tensor
    valid: Tensor  # false for padding


class Cloning:
    """Trains a model on some episodes, and scores it on others. The loss is the mean negative log-probability."""

    def __init__(
        self,
        model: ActorCritic,
        config: CloneConfig,
        batch: BatchConfig,
        device: torch.device,
        seed: int,
        compiler: Compiler = EAGER,
    ) -> None:
        self.model, self._config, self._batch, self._device = model.to(device), config, batch, device
        self._optimizer = Adam(model.parameters(), OptimizerConfig(max_grad_norm=1.0))
        self._random = np.random.default_rng(seed)
        self._low, self._high = torch.from_numpy(model.spec.actions.bounds()).float().to(device)
        self._means = {each: each.detach().clone() for each in model.parameters() if each.requires_grad}
        self._compiler, self._compiled_step = compiler, compiler(self._step)

    def prepare(self, steps: Steps) -> None:
        """Compile the step now, for minibatches of `steps`."""
        indices = steps.minibatches(self._batch, self.model.state_size > 0, np.random.default_rng(0))[0]
        minibatch = self._minibatch(steps, indices, indices.shape)
        self._compiled_step.prepare(minibatch, self._first_state(indices), torch.zeros((), device=self._device))

    def fit_normalizers(self, steps: Steps) -> None:
        """Fit them for good. If later training moved them, the policy would change with no gradient to guide it."""
        for key, normalizer in self.model.normalizers.items():
            for piece in steps.obs[key].split(4096):
                normalizer.update(piece.to(self._device))
            normalizer.fix()

    def train_epoch(self, steps: Steps, epoch: int, should_stop: Callable[[], bool]) -> float:
        """Learn from every step once, at a rate that falls to zero over all epochs. Returns the mean loss.

        The weights end as their mean over the epoch's second half. So an early epoch is fit to keep, though its rate
        is still high.
        """
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, self._random)
        state, total, count = self._first_state(minibatches[0]), 0.0, 0
        for number, indices in enumerate(minibatches):
            done = (epoch + number / len(minibatches)) / self._config.clone_epochs
            self._optimizer.lr.fill_(self._config.clone_learning_rate * (1 - done))
            share = torch.tensor(1 / max(1, number + 1 - len(minibatches) // 2), device=self._device)
            shape = indices.shape if self._compiler.is_eager else minibatches[0].shape
            loss, state = self._compiled_step(self._minibatch(steps, indices, shape), state[: shape[1]], share)
            total, count = total + loss.item(), count + int((indices != PADDING).sum())
            if should_stop():
                return total / count
        for weights, mean in self._means.items():
            weights.detach().copy_(mean)
        return total / count

    @torch.no_grad()
    def loss(self, steps: Steps) -> float:
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, self._random)
        state, losses = self._first_state(minibatches[0]), []
        with self.model.evaluating():
            for indices in minibatches:
                loss, state = self._loss(self._minibatch(steps, indices, indices.shape), state[: indices.shape[1]])
                losses.append(loss.item())
        return math.fsum(losses) / len(steps.actions)

    def _first_state(self, indices: Tensor) -> Tensor:
        return torch.zeros(indices.shape[1], self.model.state_size, device=self._device)

    def _minibatch(self, steps: Steps, indices: Tensor, shape: torch.Size) -> Minibatch:
        indices = functional.pad(indices, (0, shape[1] - indices.shape[1], 0, shape[0] - len(indices)), value=PADDING)
        obs = {key: values[indices].to(self._device) for key, values in steps.obs.items()}
        others = steps.starts[indices], steps.actions[indices], indices != PADDING
        return Minibatch(obs, *(each.to(self._device) for each in others))

    def _step(self, minibatch: Minibatch, state: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step, and move the weights' means by `share` towards the new weights. This is what is compiled."""
        loss, state = self._loss(minibatch, state)
        self._optimizer.step(loss / minibatch.valid.sum(dtype=torch.float32).clamp(min=self._batch.batch_size / 2))
        for weights, mean in self._means.items():
            mean.lerp_(weights.detach(), share)
        return loss.detach(), state

    def _loss(self, minibatch: Minibatch, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the valid steps' losses, and the state after them."""
        obs, starts, actions, valid = minibatch
        output = self.model(obs, state, starts)
        sides = (actions >= self._high).float() - (actions <= self._low).float()
        penalties = SHORTFALL_WEIGHT * output.actions.shortfall(self._config.clone_stddev)
        losses = penalties - output.actions.clipped_log_prob(actions, sides)
        return torch.where(valid, losses, 0.0).sum(), output.state.detach()
