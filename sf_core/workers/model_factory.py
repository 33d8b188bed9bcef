"""How each process builds its own copy of the model."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.cores import RecurrentCore
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU
from sf_core.processes.cloudpickled import CloudpickleWrapper


@dataclass(frozen=True)
class ModelFactory:
    """All that is needed to build a model. It is sent to processes in place of the model itself."""

    spec: EnvSpec
    config: ModelConfig
    custom: CloudpickleWrapper[CustomParts]
    device: torch.device = CPU
    precision: torch.dtype = torch.float32
    fused_rnn: bool = True

    def build(self) -> ActorCritic:
        """Build a model on the CPU, to be moved to `device` by its user."""
        model = ActorCritic(self.spec, self.config, self.precision, self.custom.value)
        for core in model.modules():
            if isinstance(core, RecurrentCore):
                core.fused = self.fused_rnn
        return model

    @functools.cached_property
    def template(self) -> ActorCritic:
        """The runner's one copy, for its shapes alone."""
        return self.build().to("meta")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "template"}
