"""The base class of a learning algorithm, which is all that the runner and the learner know of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.config.algorithm import Unused
from sf_core.config.sections import LARGEST_FLOAT, Config
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam, scheduled_lr
from sf_core.learning.rewards import RewardStatistics
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU
from sf_core.models.ranks import ALONE, Ranks

# One compiled call takes this many parameters times samples, which is about a second on a CPU.
WORK_PER_CALL = 10_000_000_000


class NonFiniteUpdate(FloatingPointError):
    """An update met NaN or infinity. Those steps were skipped, so the weights are still sound."""


@dataclass(frozen=True)
class AlgorithmContext:
    """What an algorithm needs to know of its run, besides the config."""

    device: torch.device = CPU
    seed: int = 0
    policy: int = 0
    frames_per_step: int = 1
    steps_per_batch: int = 16
    demonstrations: Sequence[Demonstration] = ()
    ranks: Ranks = ALONE
    compiler: Compiler = EAGER
    batch_device: torch.device = CPU  # Batches arrive there. It is the learner's own if a simulator shares that.


class SampleStats(NamedTuple):
    """The samples of a batch that were learned from, on all ranks together. A lag is counted in optimiser steps."""

    samples: int
    least_lag: float
    mean_lag: float
    most_lag: float
    lowest_reward: float
    highest_reward: float
    episode_ends: float


@dataclass
class UpdateStats:
    """What an update reports. The display and the diagnosis read the named fields, and `others` only become curves."""

    batch: SampleStats
    entropy: float
    kl_divergence: float | None = None  # Only an on-policy algorithm has this and the next.
    explained_variance: float | None = None
    others: dict[str, float] = field(default_factory=dict)

    def scalars(self) -> dict[str, float]:
        """Return every statistic by the name of its curve."""
        named = {
            "entropy": self.entropy,
            "kl_divergence": self.kl_divergence,
            "explained_variance": self.explained_variance,
            "version_diff_min": self.batch.least_lag,
            "version_diff_avg": self.batch.mean_lag,
            "version_diff_max": self.batch.most_lag,
            "reward_min": self.batch.lowest_reward,
            "reward_max": self.batch.highest_reward,
            "episode_ends": self.batch.episode_ends,
        }
        return self.others | {name: value for name, value in named.items() if value is not None}


class Algorithm(ABC):
    """Turns batches of experience into better weights.

    The class methods tell the runner how the algorithm fits into a run. An instance lives in a policy's learner.
    """

    # It ends the sentence "If the reward is only rare, add rewards for progress, or ...".
    how_to_explore: ClassVar[str]
    # It ends the sentence "The envs hold the run back. Add workers, or ...".
    how_to_learn_more: ClassVar[str]

    optimizer: Adam  # A subclass sets it. It moves the model's weights, and is saved with them.

    def __init__(self, model: ActorCritic, config: Config, context: AlgorithmContext) -> None:
        self.model = model.to(context.device)
        self.config = config
        self.context = context
        self.train_step = 0  # This counts the optimiser's steps, and is also the policy's version.
        self.env_steps = 0  # This counts the frames that were learned from.
        self.reward_statistics = RewardStatistics()

    @classmethod
    @abstractmethod
    def check(
        cls, config: Config, spec: EnvSpec, model: ActorCritic, ranks: int, demonstrations: Sequence[Demonstration]
    ) -> None:
        """Raise UsageError for a run that it cannot train. `spec` is the whole env's, and `model` has only shapes."""

    @classmethod
    @abstractmethod
    def trajectories_per_batch(cls, config: Config, num_agents: int) -> int:
        """Return how many trajectories the learner gathers for an update, if this many agents play side by side."""

    @classmethod
    @abstractmethod
    def optimizer_steps_per_step(cls, config: Config) -> float:
        """Return how many steps the optimiser takes for each step of an agent."""

    @classmethod
    def work_per_step(cls, config: Config, model: ActorCritic) -> int:
        """Return the work of one optimiser step, as the parameters that it trains times the samples that it takes."""
        return sum(each.numel() for each in model.parameters()) * config.batch.batch_size

    @classmethod
    def reads_values(cls, config: Config) -> bool:
        """Return whether it learns from the values that the actors estimated."""
        return False

    @classmethod
    def unused_flags(cls, config: Config) -> Iterator[Unused]:
        """Yield the flags that it does not read in this run. Those of other algorithms go without saying."""
        yield from ()

    @classmethod
    def describe(cls, config: Config, spec: EnvSpec) -> Iterator[str]:
        """Yield any lines of its own for the banner."""
        yield from ()

    @classmethod
    @abstractmethod
    def ways_to_learn_faster(cls, config: Config) -> Iterator[str]:
        """Yield the changes of flags that would make its update cheaper."""

    @abstractmethod
    def prepare(self, batch: Batch) -> None:
        """Compile its updates now, for batches like this one. It may overwrite `batch` with any later one."""

    @abstractmethod
    def learn(self, batch: Batch, meanwhile: Callable[[], None], out_of_time: Callable[[], bool]) -> UpdateStats | None:
        """Learn from a batch on `context.batch_device` and return statistics, or None if none of it is usable.

        `meanwhile` is called while the device works through the update, and may reuse the batch's memory.
        `out_of_time` must be called often, since it sends the heartbeat. If it returns true, the update ends early.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Copy out what a resume needs besides the model, optimiser and counters, as CPU tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the result of `state_dict`."""

    def save_experience(self, folder: Path) -> None:  # noqa: B027
        """Write any past steps that are kept to learn from. They go beside the checkpoints, and are never shared."""

    def load_experience(self, folder: Path) -> None:  # noqa: B027
        """Go on from what `save_experience` wrote, or do without it if it is not there."""

    @property
    def optimizers(self) -> list[Adam]:
        """The optimisers that follow the flags and the learning rate's schedule."""
        return [self.optimizer]

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return self.env_steps / self.config.run.train_for_env_steps

    @property
    def critic_warms_up(self) -> bool:
        """Whether the policy is held still, so that the critic alone learns."""
        return self.env_steps < self.config.optimizer.critic_warmup_env_steps

    @property
    def reward_limit(self) -> float:
        """The size beyond which a scaled reward is squashed."""
        return self.reward_statistics.limit if self.config.model.is_relative else LARGEST_FLOAT

    def set_lr(self, lr: float) -> None:
        """Set the learning rate that an adaptive schedule goes on from."""
        for optimizer in self.optimizers:
            optimizer.lr.fill_(lr)

    def follow_lr_schedule(self) -> None:
        """Set the learning rate for the frames so far. An adaptive rate is left to the update."""
        config = self.config.optimizer
        if not config.adapts_to_kl:
            self.set_lr(scheduled_lr(config.lr_schedule, config.learning_rate, self.progress))

    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        """Change settings of the loss and the optimiser, by their flags' names."""
        self.config = self.config.with_values(values)
        for optimizer in self.optimizers:
            optimizer.configure(self.config.optimizer)

    def sample_stats(self, batch: Batch) -> SampleStats:
        """Describe the valid samples of a batch. Every rank must call this."""
        rows = batch.trajectories
        valid = rows.valid.numpy(force=True)
        lags = self.train_step - rows.policy_versions.numpy(force=True)[valid]
        rewards = rows.rewards.numpy(force=True)[valid]
        row: list[Any] = [
            len(lags),
            lags.sum(),
            lags.min(initial=self.train_step),
            lags.max(initial=0),
            rewards.min(initial=np.inf),
            rewards.max(initial=-np.inf),
            np.count_nonzero(rows.episode_starts.numpy(force=True)[1:] & valid),
        ]
        counts, lag_sums, least, most, lowest, highest, ends = zip(*self.context.ranks.table(row), strict=True)
        return SampleStats(
            samples=int(sum(counts)),
            least_lag=min(least),
            mean_lag=sum(lag_sums) / max(1, sum(counts)),
            most_lag=max(most),
            lowest_reward=min(lowest),
            highest_reward=max(highest),
            episode_ends=sum(ends),
        )

    def non_finite_error(self, cause: str, *other_modules: nn.Module) -> Exception:
        """Return what to raise once `cause` was not finite. The run can go on only if all weights still are."""
        for module in (self.model, *other_modules):
            for name, tensor in module.state_dict().items():
                # No optimiser guards a layer's own statistics.
                if not tensor.isfinite().all():
                    return RunError(f"The model's {name} is not finite, so these weights are discarded.")
        return NonFiniteUpdate(f"{cause} was not finite. Lower --learning_rate, or check the model's arithmetic.")
