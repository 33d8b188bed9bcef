"""Playing a batch of envs for its scores, with nothing stored."""

from collections.abc import Sequence

import numpy as np
import torch

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import Episode
from sf_core.models.actor_critic import ActorCritic


def share_out(episodes: int, slots: int) -> list[int]:
    return [episodes // slots + (slot < episodes % slots) for slot in range(slots)]


class Evaluation:
    """Each slot owes a fixed number of episodes. Taking the first to finish instead would favour short ones."""

    def __init__(
        self, envs: EnvBatch, model: ActorCritic, quotas: Sequence[float], deterministic: bool, seed: int
    ) -> None:
        self._envs, self._model, self._deterministic = envs, model, deterministic
        self._owed = np.array(quotas, float)
        self._device = model.returns_normalizer.scale.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._out = StepOutputs.allocate(envs.spec, envs.width)
        self._obs = envs.first_obs
        self._state = torch.zeros(envs.width, model.state_size, device=self._device)

    @property
    def done(self) -> bool:
        return not self._owed.any()

    def step(self) -> list[tuple[int, Episode]]:
        """The episodes that ended and count, with the slot of each."""
        counted = []
        for slot, episode in self._envs.step(self._choose_actions(), self._out):
            if self._owed[slot]:
                self._owed[slot] -= 1
                counted.append((slot, episode))
        self._obs = self._out.obs
        return counted

    @torch.inference_mode()
    def log_probs_and_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the last step's actions, and of the observations that they were taken on."""
        policy, actions, values = self._last
        return policy.log_prob(actions)[0].cpu().numpy(), self._model.returns_normalizer.invert(values)[0].cpu().numpy()

    @torch.inference_mode()
    def _choose_actions(self) -> np.ndarray:
        obs = {key: torch.from_numpy(array).to(self._device) for key, array in self._obs.items()}
        starts = torch.from_numpy(self._out.terminated | self._out.truncated).to(self._device)
        policy, values, self._state, _ = self._model.step(obs, self._state, starts)
        actions = policy.mode() if self._deterministic else policy.sample(self._generator)
        self._last = policy, actions, values
        return actions[0].cpu().numpy()
