"""Behaviour cloning: fitting a policy to demonstrated actions by maximum likelihood."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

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


class Cloning:
    """Trains a model on some episodes, and scores it on others. The loss is the mean negative log-probability."""

    def __init__(
        self, model: ActorCritic, config: CloneConfig, batch: BatchConfig, device: torch.device, seed: int
    ) -> None:
        self.model, self._config, self._batch, self._device = model.to(device), config, batch, device
        self._optimizer = Adam(model.parameters(), OptimizerConfig(max_grad_norm=1.0))
        self._random = np.random.default_rng(seed)
        self._low, self._high = torch.from_numpy(model.spec.actions.bounds()).float().to(device)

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
        averaged = AveragedModel(self.model)
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, self._random)
        total = count = 0.0
        for number, losses in enumerate(self._losses(steps, minibatches)):
            done = (epoch + number / len(minibatches)) / self._config.clone_epochs
            self._optimizer.lr = self._config.clone_learning_rate * (1 - done)
            self._optimizer.step(losses.sum() / max(len(losses), self._batch.batch_size / 2))
            total, count = total + losses.sum().item(), count + len(losses)
            if 2 * (number + 1) > len(minibatches):
                averaged.update_parameters(self.model)
            if should_stop():
                return total / count
        self.model.load_state_dict(averaged.module.state_dict())
        return total / count

    @torch.no_grad()
    def loss(self, steps: Steps) -> float:
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, self._random)
        with self.model.evaluating():
            return math.fsum(losses.sum().item() for losses in self._losses(steps, minibatches)) / len(steps.actions)

    def _losses(self, steps: Steps, minibatches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield the loss of each step of each minibatch."""
        state = torch.zeros(minibatches[0].shape[1], self.model.state_size, device=self._device)
        for indices in minibatches:
            obs = {key: values[indices].to(self._device) for key, values in steps.obs.items()}
            output = self.model(obs, state[: indices.shape[1]], steps.starts[indices].to(self._device))
            actions, state = steps.actions[indices].to(self._device), output.state.detach()
            sides = (actions >= self._high).float() - (actions <= self._low).float()
            penalties = SHORTFALL_WEIGHT * output.actions.shortfall(self._config.clone_stddev)
            yield (penalties - output.actions.clipped_log_prob(actions, sides))[(indices != PADDING).to(self._device)]
