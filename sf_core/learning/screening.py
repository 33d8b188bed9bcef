"""Checks of a batch, in host memory, for extreme values that would silently harm learning."""

import logging

import numpy as np

from sf_core.config.sections import LossConfig
from sf_core.learning.batcher import Batch
from sf_core.models.actor_critic import ActorCritic

log = logging.getLogger(__name__)

OUTLIER_FACTOR = 1000.0  # times an element's usual size, or times 1 if that is more
USUAL_QUANTILE, USUAL_SAMPLES = 0.9, 64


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
