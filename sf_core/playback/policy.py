"""A trained policy that takes raw observations and gives env-ready actions. Playback is always float32."""

from typing import Any

import torch
from torch import Tensor

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.experiment.checkpoint_format import Checkpoint, CheckpointFormat
from sf_core.models.actor_critic import ActorCritic, ModelOutput


class Policy:
    def __init__(
        self, checkpoint: Checkpoint, format: CheckpointFormat, config: ModelConfig, device: torch.device, seed: int
    ) -> None:
        self.spec: EnvSpec = format.spec
        model = ActorCritic(self.spec, config)
        format.restore_model(checkpoint, model)
        self._model, self._device = model.to(device).for_acting(), device
        self._generator = torch.Generator(device).manual_seed(seed)

    def act(self, obs: Any, state: Tensor | None = None, deterministic: bool = False) -> tuple[Any, Tensor]:
        """The action, and the state to pass with the next observation. Pass None at the start of an episode."""
        output = self._evaluate(obs, state)
        row = output.actions.mode() if deterministic else output.actions.sample(self._generator)
        return self.spec.actions.decode(row[0, 0].cpu().numpy()), output.state

    def value(self, obs: Any, state: Tensor | None = None) -> float:
        """The expected discounted return, after `reward_scale`."""
        return self._model.returns_normalizer.invert(self._evaluate(obs, state).values).item()

    @torch.no_grad()
    def _evaluate(self, obs: Any, state: Tensor | None) -> ModelOutput:
        arrays = self.spec.observations.allocate(1)
        self.spec.observations.write(obs, arrays, 0)
        inputs = {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}
        if state is None:
            state = torch.zeros(1, self._model.core.state_size, device=self._device)
        return self._model.step(inputs, state, torch.zeros(1, dtype=torch.bool, device=self._device))
