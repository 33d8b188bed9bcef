"""The base class of a learning algorithm, which is all that the rest of training knows of one."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sf_core.compiling.compiler import Compiler
from sf_core.config.sections import LossConfig
from sf_core.learning.batcher import Batch
from sf_core.learning.optimizers import Adam
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.ranks import Ranks

log = logging.getLogger(__name__)


WORK_PER_CALL = 10_000_000_000  # parameters times samples in one compiled call: about a second on a CPU

OUTLIER_FACTOR = 1000.0  # times an element's usual size, or times 1 if that is more
USUAL_QUANTILE, USUAL_SAMPLES = 0.9, 64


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


class Screening:
    """Warns of rewards that will be clipped, and limits outliers in normalised observations, in place."""

    def __init__(self, model: ActorCritic, loss: LossConfig) -> None:
        self._keys, self._loss = [key for key, normalizer in model.normalizers.items() if normalizer.running], loss

    def __call__(self, batch: Batch) -> None:
        rows, loss = batch.trajectories, self._loss
        if not loss.reward_sign and _largest(rows.rewards.numpy()) * loss.reward_scale > loss.reward_clip:
            log.warning(
                "Some rewards are larger than --reward_clip (%g), so the agent learns as if they were all that large. "
                "Unless you want that, lower --reward_scale or raise --reward_clip.",
                loss.reward_clip,
            )
        for key in self._keys:
            if rows.obs[key].is_floating_point() and _limit_outliers(rows.obs[key].numpy()):
                log.warning(
                    "Observation %r has rare values over %g times its usual size. They are limited to that size for "
                    "learning, since they would spoil its running statistics for good. Check the env, or rescale it.",
                    key,
                    OUTLIER_FACTOR,
                )


def _largest(values: np.ndarray) -> float:
    return float(max(values.max(), -values.min()))


def _limit_outliers(observations: np.ndarray) -> bool:
    """Limit outliers in `observations`, [T + 1, N, ...], in place. Returns whether there were any."""
    if _largest(observations) <= OUTLIER_FACTOR:
        return False
    samples = observations.reshape(-1, *observations.shape[2:])
    some = samples[np.random.default_rng(0).integers(len(samples), size=USUAL_SAMPLES)]
    usual = np.maximum(np.quantile(np.abs(some), USUAL_QUANTILE, axis=0), 1)
    outliers = np.abs(observations) / OUTLIER_FACTOR > usual
    if found := bool(outliers.any()):
        np.copyto(observations, np.sign(observations) * usual, where=outliers)
    return found
