"""PPO's update in C."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sf_core.learning.batcher import Batch
from sf_core.learning.ppo import PPO
from sf_core.native import structs
from sf_core.native.library import load_functions
from sf_core.native.network import NativeNetwork, normalizer_struct
from sf_core.native.structs import STATISTICS, TILE, pointer_to, working_memory

WORK_PER_CALL = 2_000_000_000  # parameters times samples: a fraction of a second, so that a stop is heard in time
MOST_STEPS_PER_CALL = 1000


class NativePPO(PPO):
    """`PPO` whose update is one call into C, which works in place on the model's and the optimiser's tensors.

    Only an update that would keep the process from its heartbeat is divided among several calls.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._network, self._update = NativeNetwork(self.model), load_functions().update
        self._advantages, self._returns = (
            torch.zeros(self._batching.rollout, self._batching.trajectories) for _ in range(2)
        )
        self._learner = self._describe_learner()
        steps = WORK_PER_CALL // (self._network.gradient_size * self._batching.batch_size)
        self._steps_per_call = min(max(1, steps), MOST_STEPS_PER_CALL)

    def update(self, batch: Batch, out_of_time: Callable[[], bool] = lambda: False) -> dict[str, Tensor]:
        self._describe_update(batch)
        config, first, kept = self._batching, 0, []
        earlier_steps = (config.num_epochs - 1) * config.num_batches_per_epoch
        remaining = (each for _ in range(config.num_epochs) for each in self._minibatches().numpy())
        is_finite = True
        while minibatches := list(itertools.islice(remaining, self._steps_per_call)):
            steps, statistics = len(minibatches), np.empty((len(minibatches), len(STATISTICS)), np.float32)
            order = pointer_to(np.concatenate(minibatches, None), (steps * config.batch_size,), np.int64)
            self._update(self._learner, order, first, steps, pointer_to(statistics, statistics.shape))
            kept.append(statistics[max(0, earlier_steps - first) :])
            is_finite &= bool(np.isfinite(statistics[:, [0, -1]]).all())
            self.train_step, first = self.train_step + steps, first + steps
            if out_of_time():
                break
        if self._config.optimizer.adapts_to_kl:
            self.set_lr(self._learner.model.settings.learning_rate)

        with np.errstate(all="ignore"):
            means = (np.concatenate(kept) if first > earlier_steps else statistics[-1:]).mean(0)
            means = np.append(self._explained(batch.trajectories.valid.numpy()), means)
        means[-1] = means[-1] if is_finite else np.nan  # so that a step of an earlier epoch is reported too
        explores = self._scheduled().exploration_loss_coeff is not None
        unused = {"exploration_loss": not explores, "kl_loss": not self._config.loss.kl_loss_coeff}
        return {
            name: mean
            for name, mean in zip(("explained_variance", *STATISTICS), torch.from_numpy(means).unbind(), strict=True)
            if not unused.get(name)
        }

    def _explained(self, valid: np.ndarray) -> np.float32:
        """Compute `explained_variance` in NumPy, since PyTorch's calls would add a fourteenth to the update."""
        errors, returns = (each.numpy()[valid] for each in (self._advantages, self._returns))
        left, total = (float(each @ each - each.sum() ** 2 / len(each)) for each in (errors, returns))
        scale = self.model.returns_normalizer.scale.item()
        return np.float32(min(max(1 - left * scale**2 / max(total, 1e-12), -1), 1))

    def _describe_learner(self) -> structs.Learner:
        """Fill in what stays the same from one update to the next."""
        config, network, spec = self._batching, self._network, self._network.spec
        periods = {"kl_adaptive_minibatch": 1, "kl_adaptive_epoch": config.num_batches_per_epoch}
        return structs.Learner(
            model=network.trainable(self.optimizer, self.model.parameters()),
            returns_normalizer=normalizer_struct(self.model.returns_normalizer, 1),
            values=working_memory(config.samples + config.trajectories),
            next_values=working_memory(config.samples),
            advantages=pointer_to(self._advantages, (config.rollout, config.trajectories)),
            returns=pointer_to(self._returns, (config.rollout, config.trajectories)),
            old_parameters=working_memory(spec.actions.parameters, TILE),
            sums=working_memory(2, network.struct.observed, dtype=torch.float64),
            batch_size=config.batch_size,
            minibatches=config.num_batches_per_epoch,
            adaptation_period=periods.get(self._config.optimizer.lr_schedule, 0),
        )

    def _describe_update(self, batch: Batch) -> None:
        """Fill in the batch, and the settings as the schedules have them now."""
        config, learner, shape = self._config, self._learner, (self._batching.rollout, self._batching.trajectories)
        if batch.trajectories.valid.shape != shape:
            raise ValueError(f"A batch must be of shape {shape}, not {tuple(batch.trajectories.valid.shape)}.")
        learner.rows, learner.divergence_sum = self._network.trajectories(batch.trajectories), 0.0
        learner.bonuses = None if batch.bonuses is None else pointer_to(batch.bonuses, shape)
        learner.final_count = finals = len(batch.final_steps)
        if finals:
            places = np.ravel_multi_index((batch.final_steps.numpy(), batch.final_columns.numpy()), shape)
            learner.final_samples = pointer_to(places, (finals,), np.int64)
            learner.final_obs = self._network.observations(batch.final_obs, finals)
        values = vars(config.loss) | vars(config.optimizer) | vars(config.batching)
        values |= {name: value or 0.0 for name, value in self._scheduled()._asdict().items()}
        values["learning_rate"] = float(self.optimizer.lr)
        learner.model.settings = structs.Settings(*(values[field[0]] for field in structs.Settings._fields_))
