"""Networks, which map a sequence of inputs to action distribution parameters and values."""

import contextlib
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.actions import ActionLayout
from sf_core.envs.spec import EnvSpec
from sf_core.models.cores import Core
from sf_core.models.encoders import Encoder, JoinedEncoder
from sf_core.models.layers import concatenate, mlp
from sf_core.models.normalizers import Inputs


class NetworkOutput(NamedTuple):
    """A network's outputs, [T, N, ...], and its RNN state after the last step, [N, state size]."""

    parameters: Tensor
    values: Tensor
    state: Tensor
    features: Tensor  # The policy head read these.


class Network(nn.Module):
    """The base class of networks. They take inputs [T * N, ...], a state [N, state_size] and episode starts [T, N]."""

    state_size: int
    feature_size: int


class Trunk(nn.Module):
    """An encoder followed by a core. With `skip`, the encoder's features are concatenated with the core's output."""

    def __init__(self, encoder: Encoder, core: Core, skip: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.core = core
        self.skips = skip and core.state_size > 0
        self.out_size = core.out_size + encoder.out_size * self.skips

    def forward(self, inputs: Inputs, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(inputs).unflatten(0, episode_starts.shape)
        outputs, state = self.core(features, state, episode_starts)
        return torch.cat([features.float(), outputs.float()], -1) if self.skips else outputs, state


class PrivilegedCritic(nn.Module):
    """Encodes the observations that the critic alone sees, and mixes them with its other features in one more layer.

    It comes after the trunks, so those observations reach neither the actor nor the RNN state.
    """

    def __init__(self, spec: EnvSpec, in_size: int, config: ModelConfig) -> None:
        super().__init__()
        self._keys = [group.key for group in spec.observed_groups if spec.is_for_critic(group.fields[0])]
        self.encoder = JoinedEncoder(list(filter(spec.is_for_critic, spec.observations.fields)), spec.groups, config)
        width = config.encoder_mlp_layers[-1:] or (in_size,)
        self.layers, self.out_size = mlp(in_size + self.encoder.out_size, width, config.nonlinearity)

    def forward(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Map `features`, [T, N, in_size], to [T, N, out_size]. Without its observations, the result is NaN."""
        if not all(map(inputs.has_group, self._keys)):
            return features.new_full((*features.shape[:2], self.out_size), math.nan)
        return self.layers(torch.cat([features, self.encoder(inputs).unflatten(0, features.shape[:2])], -1))


class PolicyHead(nn.Module):
    """The linear layer from features to action distribution parameters.

    A Gaussian's log standard deviations come from the features if `adaptive_stddev`, and are learned parameters
    otherwise.
    """

    learned_stddev: nn.Parameter | None

    def __init__(self, in_size: int, actions: ActionLayout, config: ModelConfig) -> None:
        super().__init__()
        self._parts = actions.parts
        self._config = config
        self._reals = [part.size for part in actions.parts if part.continuous]
        learned = 0 if config.adaptive_stddev else sum(self._reals)
        self.register_parameter("learned_stddev", nn.Parameter(torch.zeros(learned)) if learned else None)
        self.linear = nn.Linear(in_size, actions.parameters - learned)

    def forward(self, features: Tensor) -> Tensor:
        outputs = self.linear(features)
        if self.learned_stddev is None:
            return outputs
        stddevs = self.learned_stddev.expand(*outputs.shape[:-1], -1)
        if len(self._parts) == 1:
            return torch.cat([self._squashed(outputs), stddevs], -1)
        pieces = []
        own_stddevs = iter(stddevs.split(self._reals, -1))
        for part, part_outputs in zip(self._parts, outputs.split([part.size for part in self._parts], -1), strict=True):
            pieces += [self._squashed(part_outputs), next(own_stddevs)] if part.continuous else [part_outputs]
        return torch.cat(pieces, -1)

    def _squashed(self, means: Tensor) -> Tensor:
        limit = self._config.continuous_tanh_scale
        return limit * (means / limit).tanh() if limit else means

    def finish_initializing(self) -> None:
        """Scale the initial weights by `policy_head_gain`, and set the initial standard deviation."""
        self.linear.weight.mul_(self._config.policy_head_gain)
        log_stddev = math.log(self._config.initial_stddev)
        end = 0
        if self.learned_stddev is not None:
            self.learned_stddev.fill_(log_stddev)
            return
        for part in self._parts:
            end += 2 * part.size if part.continuous else part.size
            if part.continuous:
                self.linear.bias[end - part.size : end] = log_stddev


class StandardNetwork(Network):
    """The built-in network: trunk, decoder, then policy and value heads.

    The heads share one trunk and decoder, or have one each, the actor's first. `precision` is that of the matrix
    products in the trunks. Everything else is float32.
    """

    def __init__(self, trunks: list[Trunk], spec: EnvSpec, config: ModelConfig, precision: torch.dtype) -> None:
        super().__init__()
        self._precision = precision
        self._value_gain = config.value_head_gain
        decoders = [mlp(trunk.out_size, config.decoder_mlp_layers, config.nonlinearity) for trunk in trunks]
        self.state_size = sum(trunk.core.state_size for trunk in trunks)
        self.feature_size = decoders[0][1]
        # A checkpoint's optimiser state is indexed by the order of these.
        self.trunks = nn.ModuleList(trunks)
        self.decoders = nn.ModuleList(layers for layers, _ in decoders)
        has_privileges = any(map(spec.is_for_critic, spec.observations.fields))
        critic = PrivilegedCritic(spec, self.feature_size, config) if has_privileges else None
        self.privileged_critic = critic
        self.value_head = nn.Linear(critic.out_size if critic else self.feature_size, 1)
        self.policy_head = PolicyHead(self.feature_size, spec.actions, config)

    @property
    def first_trunk(self) -> Trunk:
        return cast(Trunk, self.trunks[0])

    def finish_initializing(self) -> None:
        """Apply the heads' own initialisation, after the one that all layers get."""
        self.value_head.weight.mul_(self._value_gain)
        self.policy_head.finish_initializing()

    def forward(self, inputs: Inputs, state: Tensor, episode_starts: Tensor) -> NetworkOutput:
        features = []
        states = []
        for trunk, decoder, trunk_state in zip(
            self.trunks, self.decoders, state.chunk(len(self.trunks), -1), strict=True
        ):
            with self._in_precision(state.device):
                output, trunk_state = trunk(inputs, trunk_state, episode_starts)
            features.append(decoder(output.float()))
            states.append(trunk_state)
        state = concatenate(states, -1) if self.state_size else state
        critics = self.privileged_critic(features[-1], inputs) if self.privileged_critic else features[-1]
        values = self.value_head(critics).squeeze(-1)
        return NetworkOutput(self.policy_head(features[0]), values, state, features[0])

    def _in_precision(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        if self._precision is torch.float32:
            return contextlib.nullcontext()
        # With the cache on, the gradients of a weight's many uses would be summed in low precision.
        return torch.autocast(device.type, self._precision, cache_enabled=False)
