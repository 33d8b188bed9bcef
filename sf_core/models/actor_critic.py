"""The model: encoders, a core, and a policy head and a value head that share them."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.cores import build_core
from sf_core.models.distributions import ActionDistribution
from sf_core.models.encoders import Encoder, build_encoder
from sf_core.models.normalizers import Normalizer


class ModelOutput(NamedTuple):
    actions: ActionDistribution
    values: Tensor  # in the units of `returns_normalizer`
    state: Tensor


class ActorCritic(nn.Module):
    """`precision` is that of the products in the encoders and the core. Everything else is float32."""

    def __init__(self, spec: EnvSpec, config: ModelConfig, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.precision = precision
        self._choices = spec.actions.choices
        # A checkpoint's optimiser state is indexed by the order of these.
        self.returns_normalizer = Normalizer((1,), config.normalize_returns)
        self.encoders = nn.ModuleList(build_encoder(field, config) for field in spec.observations.fields)
        self.core = build_core(sum(encoder.out_size for encoder in self.field_encoders), config)
        self.value_head = nn.Linear(self.core.out_size, 1)
        self.policy_head = nn.Linear(self.core.out_size, sum(self._choices))
        for parameter in self.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    @property
    def field_encoders(self) -> list[Encoder]:
        return cast(list[Encoder], list(self.encoders))

    @torch.no_grad()
    def initialize(self) -> None:
        """Orthogonal weights for a new run. It is slow, so models that load their weights skip it.

        The policy head is not scaled down, as is often advised: that starves a deep encoder of policy gradient.
        """
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape)))
                layer.bias.zero_()

    def for_acting(self) -> "ActorCritic":
        """Keep the weights in the precision that they are used in, instead of converting them at every step."""
        for parameter in (*self.encoders.parameters(), *self.core.parameters()):
            parameter.data = parameter.data.to(self.precision)
        return self.requires_grad_(False).eval()

    def forward(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        """Run raw observations, time x batch x ..., from `state`, batch x size."""
        if self.precision is torch.float32:
            features, state = self._features(obs, state, episode_starts)
        else:
            # With the cache on, the gradients of a weight's many uses would be summed in low precision.
            with torch.autocast(state.device.type, self.precision, cache_enabled=False):
                features, state = self._features(obs, state, episode_starts)
            features = features.float()
        actions = ActionDistribution(self.policy_head(features), self._choices)
        return ModelOutput(actions, self.value_head(features).squeeze(-1), state)

    def step(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        """One step, from inputs without a time axis. Actions and values keep a time axis of length one."""
        return self({key: value[None] for key, value in obs.items()}, state, episode_starts[None])

    def _features(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        encoded = torch.cat([encoder(obs[encoder.key].flatten(0, 1)) for encoder in self.field_encoders], -1)
        return self.core(encoded.unflatten(0, episode_starts.shape), state, episode_starts)
