"""Temporally correlated exploration noise for Gaussian actions."""

import math

import numpy as np

from sf_core.algo.schedules import faded
from sf_core.config.sections import ExplorationConfig
from sf_core.envs.actions import ActionLayout
from sf_core.sampling.rollout_buffers import Trajectories


class CorrelatedNoise:
    """Turns the independent noise of sampled actions into an autoregressive process.

        noise_t = correlation * noise_(t-1) + sqrt(1 - correlation^2) * independent noise

    Each step's noise is still standard normal, so its log-probability is the policy's own. That biases the gradient,
    so the correlation fades as the policy is trained. The last noise is read back from the rollout, so each rollout
    and each episode starts afresh.

    The idea is after Hollenstein et al. 2024 (arXiv:2312.11091), who use coloured noise. The first-order process and
    its fading are ours.
    """

    def __init__(self, actions: ActionLayout, config: ExplorationConfig) -> None:
        self._config = config
        self._gaussians: list[tuple[slice, slice, slice]] = []  # the columns of the action, means and log deviations
        column = parameter = 0
        for part in actions.parts:
            if part.continuous and config.noise_correlation:
                starts = column, parameter, parameter + part.size
                own, means, log_stddevs = (slice(start, start + part.size) for start in starts)
                self._gaussians.append((own, means, log_stddevs))
            column, parameter = column + part.columns, parameter + part.size * (1 + part.continuous)

    def is_on(self, version: int) -> bool:
        return bool(self._gaussians) and version < self._config.noise_correlation_steps

    def apply(self, rows: Trajectories[np.ndarray], step: int, chosen: np.ndarray | slice, version: int) -> None:
        """Change the actions that were just sampled at `step` for the `chosen` trajectories, in place."""
        if not (step and self.is_on(version)):
            return
        kept = faded(self._config.noise_correlation, max(version, 0) / self._config.noise_correlation_steps)
        follows = ~(rows.idle[step - 1] | rows.episode_starts[step])
        follows = (follows if isinstance(chosen, slice) else follows & chosen)[:, None]
        actions, parameters = rows.actions[step - 1 : step + 1], rows.action_parameters[step - 1 : step + 1]
        for own, means, log_stddevs in self._gaussians:
            last, now = actions[..., own] - parameters[..., means]
            last *= np.exp(parameters[1, :, log_stddevs] - parameters[0, :, log_stddevs])
            mixed = kept * last + math.sqrt(1 - kept**2) * now
            np.copyto(actions[1, :, own], parameters[1, :, means] + mixed, where=follows)
