"""The actor-critic model: normalisers around a network that gives an action distribution and a value."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.field_groups import FieldGroup
from sf_core.envs.observations import PLAIN_KEY
from sf_core.envs.spaces import MASK_KEY
from sf_core.envs.spec import LAST_REWARD, EnvSpec
from sf_core.errors import UsageError
from sf_core.models.cores import AttentionCore, Core, GruCore, LstmCore, StackedCore
from sf_core.models.custom import Custom, CustomCore, CustomEncoder, CustomNetwork, CustomParts, ExtraHead
from sf_core.models.distributions import ActionDistribution, draw_noise
from sf_core.models.encoders import JoinedEncoder
from sf_core.models.network import Network, StandardNetwork, Trunk
from sf_core.models.normalizers import Inputs, Normalizer, PixelNormalizer, ReturnsNormalizer, input_shapes

NO_CUSTOM_PARTS = CustomParts()
INITIALIZERS = {"orthogonal": nn.init.orthogonal_, "xavier_uniform": nn.init.xavier_uniform_}


class ModelOutput(NamedTuple):
    """A forward pass's result: actions and values for [T, N] steps, the last RNN state, and the policy's features."""

    actions: ActionDistribution
    values: Tensor  # These are in the units of `returns_normalizer`.
    state: Tensor
    features: Tensor


class Decision(NamedTuple):
    """What a policy chose for N agents, and why. Each tensor is [N, ...]."""

    actions: Tensor
    parameters: Tensor  # These describe the distribution that the actions came from.
    values: Tensor  # These are in the units of `returns_normalizer`.
    state: Tensor
    features: Tensor  # The policy head read these.


class ActorCritic(nn.Module):
    """The policy and value function of one kind of agent, with its observation and return normalisers."""

    def __init__(
        self,
        spec: EnvSpec,
        config: ModelConfig,
        precision: torch.dtype = torch.float32,
        custom: CustomParts = NO_CUSTOM_PARTS,
    ) -> None:
        super().__init__()
        self.spec = spec = spec.grouped_for(config)
        self.precision = precision
        self.custom_parts = custom.names
        self._parts = spec.actions.parts
        self.config = config
        self.normalizers = {group.key: _build_normalizer(group, spec, config) for group in spec.groups}
        self.obs_normalizers = nn.ModuleList(self.normalizers.values())  # A key need not be a valid module name.
        group_of = {key: group for group in spec.groups for key in group.columns}
        self.group_of = {field.key: group_of[field.key] for field in spec.fields}
        self.returns_normalizer = ReturnsNormalizer(config.normalize_returns, config.is_relative)
        self.network = _build_network(spec, config, precision, custom)
        self.extra_head = ExtraHead(custom.extra_head, self.network.feature_size) if custom.extra_head else None
        self.state_size = self.network.state_size
        self._customs = [module for module in self.modules() if isinstance(module, Custom)]

    @property
    def device(self) -> torch.device:
        return self.returns_normalizer.scale.device

    @torch.no_grad()
    def initialize(self) -> None:
        """Initialise the weights for a new run. It is slow, so models that load their weights skip it."""
        draw = INITIALIZERS.get(self.config.policy_initialization)
        for layer in _our_modules(self):
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                if draw:
                    layer.weight.copy_(draw(torch.empty(layer.weight.shape), self.config.policy_init_gain))
                layer.bias.zero_()
        if isinstance(self.network, StandardNetwork):
            self.network.finish_initializing()

    def for_acting(self) -> "ActorCritic":
        """Prepare for inference: freeze the weights, and convert them to `precision` once instead of every step."""
        if isinstance(self.network, StandardNetwork):
            for module in _our_modules(self.network.trunks):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(self.precision)
        return self.requires_grad_(False).eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put custom modules in eval mode inside the block. The built-in ones behave the same in both modes."""
        for module in self._customs:
            module.eval()
        yield
        for module in self._customs:
            module.train()

    @functools.cached_property
    def policy_parameters(self) -> list[Tensor]:
        """The weights that the actions have a gradient for, which finds them in a custom model too."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        device = trained[0].device
        obs = {key: torch.from_numpy(array).to(device) for key, array in self.spec.allocate(2).items()}
        state = torch.zeros(2, self.state_size, device=device)
        starts = torch.zeros(2, dtype=torch.bool, device=device)
        with self.evaluating(), torch.enable_grad():
            outputs = self.step(obs, state, starts).actions.parameters
            gradients = torch.autograd.grad(outputs.sum(), trained, allow_unused=True)
        return [parameter for parameter, gradient in zip(trained, gradients, strict=True) if gradient is not None]

    def forward(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        """Run the model on raw `obs`, [T, N, ...], from RNN `state`, [N, state size]. `episode_starts` is [T, N]."""
        parameters, values, state, features = self.network(self.inputs(obs), state, episode_starts)
        return ModelOutput(self.distribution(parameters, obs), values, state, features)

    def step(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        """Run one step on inputs [N, ...]. The actions and values keep a time axis: [1, N, ...]."""
        return self({key: value[None] for key, value in obs.items()}, state, episode_starts[None])

    def act(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor, noise: Tensor | None) -> Decision:
        """Choose actions for inputs [N, ...], by sampling with `noise`, or without it the most likely ones."""
        policy, values, state, features = self.step(obs, state, episode_starts)
        actions = policy.mode() if noise is None else policy.sample(noise)
        return Decision(actions[0], policy.parameters[0], values[0], state, features[0])

    def draw_noise(self, rows: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw the noise that `act` takes."""
        actions = self.spec.actions
        return draw_noise([rows], actions.reals, sum(actions.choices), generator, self.device)

    def inputs(self, obs: Mapping[str, Tensor]) -> Inputs:
        """Turn raw observations, [T, N, ...], into the network's inputs, [T * N, ...]. The critic's are optional."""
        raw = {key: obs[key].flatten(0, 1) for key in self.normalizers if key in obs}
        return Inputs(raw, self.normalizers, self.group_of)

    def distribution(self, parameters: Tensor, obs: Mapping[str, Tensor]) -> ActionDistribution:
        """Build the action distribution. Acting and learning both use this, so both apply the action mask in `obs`."""
        return ActionDistribution(parameters, self._parts, obs.get(MASK_KEY))


def _build_normalizer(group: FieldGroup, spec: EnvSpec, config: ModelConfig) -> Normalizer:
    field, *others = group.fields
    if field in spec.last_step_fields:  # An action is in the model's own units already.
        return Normalizer(field.shape, running=field.key == LAST_REWARD, relative=True)
    offset, divisor = (config.obs_subtract_mean, config.obs_scale) if field.key == PLAIN_KEY else (0.0, 1.0)
    kind = PixelNormalizer if field.is_image and field.dtype == "uint8" else Normalizer
    return kind(group.shape, config.normalizes(field.key), config.is_relative, offset, divisor, bool(others))


def _build_network(spec: EnvSpec, config: ModelConfig, precision: torch.dtype, custom: CustomParts) -> Network:
    fields = [field for field in spec.observations.fields if not spec.is_for_critic(field)]
    if not fields:
        raise UsageError("--critic_obs_keys leaves the actor nothing to observe. Name fewer keys.")
    if custom.model and len(fields) < len(spec.observations.fields):
        raise UsageError(
            "--critic_obs_keys needs the built-in critic. Pass encoder= and core= in place of model=, or "
            "critic_obs_keys=[] if your model keeps those keys from its actor."
        )
    fields += spec.last_step_fields
    if custom.model:
        return CustomNetwork(custom.model, input_shapes(fields), spec.actions.parameters)
    trunks = []
    for _ in range(1 if config.actor_critic_share_weights else 2):
        encoder = (
            CustomEncoder(custom.encoder, input_shapes(fields))
            if custom.encoder
            else JoinedEncoder(fields, spec.groups, config)
        )
        core = CustomCore(custom.core, encoder.out_size) if custom.core else _build_core(encoder.out_size, config)
        trunks.append(Trunk(encoder, core, config.rnn_skip))
    return StandardNetwork(trunks, spec, config, precision)


def _build_core(in_size: int, config: ModelConfig) -> Core:
    if not config.use_rnn:
        return Core(in_size)
    attention = functools.partial(AttentionCore, window=config.attention_window)
    kinds: dict[str, Callable[[int, int], Core]] = {"gru": GruCore, "lstm": LstmCore, "attention": attention}
    sizes = [in_size] + [config.rnn_size] * (config.rnn_num_layers - 1)
    return StackedCore([kinds[config.rnn_type](size, config.rnn_size) for size in sizes])


def _our_modules(root: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(root, Custom):
        yield root
        for child in root.children():
            yield from _our_modules(child)


def describe_model(model: ActorCritic, spec: EnvSpec, config: ModelConfig) -> list[str]:
    """Return a line for each observation field, one for the actions and one for the network."""
    network = model.network
    fields = model.spec.fields
    encoder = network.first_trunk.encoder if isinstance(network, StandardNetwork) else None
    readers = encoder.descriptions if isinstance(encoder, JoinedEncoder) else {}
    if isinstance(network, StandardNetwork) and (critic := network.privileged_critic):
        readers = readers | {key: f"{text}, for the critic alone" for key, text in critic.encoder.descriptions.items()}
    lines = [f"Observation {field.key!r}: {field} -> {readers.get(field.key, 'your own module')}" for field in fields]

    source = "the observation" if spec.observations.has_mask else "the info"
    lines.append(f"Actions: {spec.actions}" + (f", masked by action_mask in {source}" if spec.masks else ""))

    parts = [f"your {name.replace('_', ' ')}" for name in model.custom_parts]
    if isinstance(network, StandardNetwork):
        if config.use_rnn and "core" not in model.custom_parts:
            attention = f"attention over {config.attention_window} steps"
            kind = attention if config.rnn_type == "attention" else config.rnn_type.upper()
            parts.append(f"{kind} {[config.rnn_size] * config.rnn_num_layers}")
        if network.first_trunk.skips:
            parts.append("a skip around the core")
        if config.decoder_mlp_layers:
            parts.append(f"decoder {list(config.decoder_mlp_layers)}")
        parts += [config.nonlinearity, "shared critic" if config.actor_critic_share_weights else "separate critic"]
    size = sum(parameter.numel() for parameter in model.parameters())
    return [*lines, f"Model: {', '.join(parts)}, {size:,} parameters"]
