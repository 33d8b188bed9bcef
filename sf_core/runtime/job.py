"""What the components of one training run are built from."""

from collections.abc import Callable
from dataclasses import dataclass

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic


class PortableFactory:
    """An env factory that reaches a worker even if it is a lambda, and fails to load only where that is reported."""

    def __init__(self, make_env: Callable[[], gym.Env]) -> None:
        self._pickled = cloudpickle.dumps(make_env)

    def __call__(self) -> gym.Env:
        return cloudpickle.loads(self._pickled)()


@dataclass(frozen=True)
class ModelRecipe:
    spec: EnvSpec
    config: ModelConfig
    device: torch.device
    precision: torch.dtype

    def build(self) -> ActorCritic:
        """A model on the CPU, to be moved to `device` by its user."""
        return ActorCritic(self.spec, self.config, self.precision)


def derive_seeds(seed: int, env_steps: int, purpose: str, count: int) -> list[int]:
    """Unrelated streams for each purpose. Mixing in the step count keeps a resumed run from replaying its start."""
    sequence = np.random.SeedSequence([seed, env_steps, *purpose.encode()])
    return (sequence.generate_state(count) >> 1).tolist()
