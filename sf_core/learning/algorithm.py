"""The interface between a learning algorithm and the rest of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from sf_core.algo.ranks import Ranks
from sf_core.compiling.compiler import Compiler
from sf_core.learning.adam import Adam
from sf_core.learning.batcher import Batch
from sf_core.models.actor_critic import ActorCritic

WORK_PER_CALL = 10_000_000_000  # parameters times samples in one compiled call: about a second on a CPU


class NonFiniteUpdate(FloatingPointError):
    """An update met NaN or infinity. Those steps were skipped, so the weights are still sound."""


class Algorithm(ABC):
    """Turns batches of experience into better weights. The learner and the checkpoints use nothing else of it."""

    model: ActorCritic
    optimizer: Adam
    train_step = 0  # optimiser steps so far, which is also the policy's version
    env_steps = 0  # frames learned from

    @abstractmethod
    def prepare(self, batch: Batch) -> None:
        """Compile its updates now, for batches like this one. It may overwrite `batch` with any later one."""

    @abstractmethod
    def screen(self, batch: Batch) -> None:
        """Check a new batch in host memory, and correct it in place if need be, before it is copied to the device."""

    @abstractmethod
    def learn(
        self, batch: Batch, meanwhile: Callable[[], None], out_of_time: Callable[[], bool]
    ) -> dict[str, float] | None:
        """Learn from a batch in host memory and return statistics, or None if it held nothing usable.

        `meanwhile` is called while the device works through the update, and may reuse the batch's memory.
        `out_of_time` must be called often, since it sends the heartbeat. If it returns true, the update ends early.
        """

    @abstractmethod
    def set_lr(self, lr: float) -> None:
        """Set the learning rate that an adaptive schedule goes on from."""

    @abstractmethod
    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        """Change settings of the loss and the optimiser, by their flags' names."""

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


class AlgorithmFactory(Protocol):
    """Builds an algorithm around an initialised model, in the learner's process."""

    def __call__(self, model: ActorCritic, *, ranks: Ranks, compiler: Compiler) -> Algorithm: ...
