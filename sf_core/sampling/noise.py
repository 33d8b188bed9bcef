"""The random numbers that a rollout's actions are sampled with."""

import numpy as np
import torch

from sf_core.config.sections import ExplorationConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.distributions import draw_noise
from sf_core.sampling.rollout_buffers import Trajectories, noise_sizes


class ActionNoise:
    """Draws an env group's noise, a rollout at a time. So its actions do not depend on who chooses them, or when.

    The noise of Gaussian actions may be made an autoregressive process:

        noise_t = correlation * noise_(t-1) + sqrt(1 - correlation^2) * independent noise

    Each step's noise is still standard normal, so its log-probability is the policy's own. That biases the gradient,
    so the correlation fades as the policy is trained. Each rollout and each episode starts afresh.

    The idea is after Hollenstein et al. 2024 (arXiv:2312.11091), who use coloured noise. The first-order process and
    its fading are ours.
    """

    def __init__(self, spec: EnvSpec, config: ExplorationConfig, seed: int) -> None:
        self._config, self._generator = config, torch.Generator().manual_seed(seed)
        self._reals, self._options = noise_sizes(spec)
        self.is_correlated = bool(self._reals and config.noise_correlation)

    def draw(self, noise: np.ndarray) -> None:
        """Fill `noise`, [T, N, columns], with independent numbers."""
        noise[:] = draw_noise(
            noise.shape[:2], self._reals, self._options, self._generator, self._generator.device
        ).numpy()

    def correlate(self, noise: np.ndarray, rows: Trajectories[np.ndarray], step: int) -> None:
        """Make the noise of `step` follow on from that of the step before, which has been taken."""
        left = 1 - rows.policy_versions[step - 1].clip(min=0) / self._config.noise_correlation_steps
        self.is_correlated = bool((left > 0).any())
        follows = ~(rows.idle[step - 1] | rows.episode_starts[step])
        kept = (self._config.noise_correlation * left.clip(min=0) * follows)[:, None]
        last, now = noise[step - 1 : step + 1, :, : self._reals]
        now[:] = kept * last + np.sqrt(1 - kept**2) * now
