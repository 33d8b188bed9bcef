"""What the launch of a run asks of its algorithm. `learning/algorithm.py` has the learner's side."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from sf_core.config.sections import BatchConfig, Config
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.learning.algorithm import AlgorithmFactory
from sf_core.models.actor_critic import ActorCritic
from sf_core.workers.messages import ModelFactory


class LearnerTerms(NamedTuple):
    """What one policy's algorithm is built from."""

    config: Config
    policy: int
    seed: int
    device: torch.device
    frames_per_step: int
    steps_per_batch: int
    demonstrations: Sequence[Demonstration]


class AlgorithmPlan(ABC):
    """How an algorithm fits into a run. It holds no state, and is used in the runner's process."""

    how_to_explore: str  # ends the sentence "If the reward is only rare, add rewards for progress, or ..."

    @abstractmethod
    def check(self, config: Config, model: ModelFactory, ranks: int, demonstrations: Sequence[Demonstration]) -> None:
        """Raise UsageError for a run that it cannot train. The model's spec is the whole env's."""

    @abstractmethod
    def collected_batch(self, config: Config, spec: EnvSpec) -> BatchConfig:
        """Return the shape of the batch that the learner gathers from the envs."""

    @abstractmethod
    def factory(self, terms: LearnerTerms) -> AlgorithmFactory:
        """Return what builds the algorithm in a policy's learner."""

    @abstractmethod
    def optimizer_steps_per_step(self, config: Config) -> float:
        """Return how many steps the optimiser takes for each step of an agent."""

    def work_per_step(self, config: Config, model: ActorCritic) -> int:
        """Return the work of one optimiser step, as the parameters that it trains times the samples that it takes."""
        return sum(each.numel() for each in model.parameters()) * config.batch.batch_size

    @abstractmethod
    def reads_values(self, config: Config) -> bool:
        """Return whether it learns from the values that the actors estimated."""

    @abstractmethod
    def unused_flags(self, config: Config) -> dict[str, str]:
        """Return the flags that it never reads, each with the reason."""

    def describe(self, config: Config, spec: EnvSpec) -> Iterator[str]:
        """Yield any lines of its own for the banner."""
        yield from ()

    @abstractmethod
    def advice_for_learning(self, config: Config) -> Iterator[str]:
        """Yield ways to make its update cheaper."""

    @abstractmethod
    def advice_for_idle_learner(self) -> str:
        """Return the way to learn more from each step."""
