"""A model and its samples as C sees them: structs that point to PyTorch's own tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from torch import nn

from sf_core.envs.observations import MASK_KEY
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.encoders import JoinedEncoder, VectorEncoder
from sf_core.models.network import StandardNetwork
from sf_core.models.normalizers import Normalizer
from sf_core.native import structs
from sf_core.native.layers import NativeLayers
from sf_core.native.structs import TILE, array_of, pointer_to, rows_of, working_memory
from sf_core.sampling.rollout_buffers import Trajectories


class NativeNetwork(NativeLayers):
    """An actor-critic of MLPs.

    The observation's fields are the first features. Outputs that are to be concatenated are placed side by side.
    """

    def __init__(self, model: ActorCritic) -> None:
        super().__init__()
        self.spec: EnvSpec = model.spec
        self._inputs = {field.key: self._new_features(field.shape[0]) for field in self.spec.observations.fields}
        observed, network = self.feature_count, cast(StandardNetwork, model.network)

        if critic := network.privileged_critic:
            joined = self._new_features(network.feature_size + critic.encoder.out_size)
            features = self._add_trunk(network, -1, joined[: network.feature_size])
            self._add_encoder(critic.encoder, joined[network.feature_size :])
            critics = self._add_mlp(critic.layers, joined)
        else:
            critics = features = self._add_trunk(network, -1)
        value = self._add_layer(network.value_head.weight, network.value_head.bias, critics)
        value_layers = len(self.layers)
        if len(network.trunks) > 1:
            features = self._add_trunk(network, 0)
        head, stddevs = network.policy_head.linear, network.policy_head.learned_stddev
        outputs = self._add_layer(head.weight, head.bias, features)
        learned = None if stddevs is None else self._add_layer(None, stddevs, range(0))  # a bias alone

        self.struct = structs.Network(
            normalizers=array_of(
                normalizer_struct(model.normalizers[key], len(own)) for key, own in self._inputs.items()
            ),
            layers=array_of(self.layers),
            parts=array_of(self._parts(outputs, learned)),
            features=working_memory(self.feature_count, TILE),
            actions=working_memory(self.spec.actions.columns, TILE),
            mask=working_memory(sum(self.spec.actions.choices), TILE),
            field_count=len(self._inputs),
            layer_count=len(self.layers),
            part_count=len(self.spec.actions.parts),
            feature_count=self.feature_count,
            observed=observed,
            value_layers=value_layers,
            value=value.start,
        )

    def observations(self, obs: Mapping[str, Any], *leading: int) -> structs.Pointer:
        """Describe raw observations, [*leading, ...], field by field."""
        fields = self.spec.observations.fields
        return array_of(rows_of(obs[field.key], leading + field.shape, field.dtype) for field in fields)

    def trajectories(self, rows: Trajectories[Any]) -> structs.Trajectories:
        """Describe trajectories of arrays or CPU tensors."""
        steps, width = shape = tuple(rows.valid.shape)
        actions = self.spec.actions
        struct = structs.Trajectories(
            obs=self.observations(rows.obs, steps + 1, width),
            actions=rows_of(rows.actions, (*shape, actions.columns)),
            action_parameters=rows_of(rows.action_parameters, (*shape, actions.parameters)),
            values=pointer_to(rows.values, shape),
            rewards=pointer_to(rows.rewards, shape),
            policy_versions=pointer_to(rows.policy_versions, shape, np.int64),
            **{name: pointer_to(getattr(rows, name), shape, bool) for name in ("terminated", "truncated", "valid")},
            steps=steps,
            width=width,
        )
        if MASK_KEY in rows.obs:
            struct.mask = rows_of(rows.obs[MASK_KEY], (steps + 1, width, sum(actions.choices)), bool)
        return struct

    def _add_trunk(self, network: StandardNetwork, index: int, outputs: range | None = None) -> range:
        encoder, decoder = (
            cast(JoinedEncoder, network.trunks[index].encoder),
            cast(nn.Sequential, network.decoders[index]),
        )
        return self._add_mlp(decoder, self._add_encoder(encoder, None if decoder else outputs), outputs)

    def _add_encoder(self, joined: JoinedEncoder, outputs: range | None) -> range:
        features = outputs or self._new_features(joined.out_size)
        start = features.start
        for encoder in cast(list[VectorEncoder], joined.fields):
            self._add_mlp(encoder.layers, self._inputs[encoder.key], range(start, start := start + encoder.out_size))
        return features

    def _add_mlp(self, mlp: nn.Sequential, features: range, outputs: range | None = None) -> range:
        modules: list[Any] = list(mlp)
        for linear, activation in zip(modules[::2], modules[1::2], strict=True):
            place = outputs if activation is modules[-1] else None
            features = self._add_layer(linear.weight, linear.bias, features, place, activation.name)
        return features

    def _parts(self, outputs: range, learned: range | None) -> Iterator[structs.Part]:
        """Share out the policy head's outputs. A Gaussian's deviations follow its means, unless they are learned."""
        for part in self.spec.actions.parts:
            first, log_stddevs, outputs = outputs[0], 0, outputs[part.size :]
            if part.continuous and learned is None:
                log_stddevs, outputs = outputs[0], outputs[part.size :]
            elif part.continuous and learned is not None:
                log_stddevs, learned = learned[0], learned[part.size :]
            yield structs.Part(part.size, part.continuous, first, log_stddevs)


def normalizer_struct(normalizer: Normalizer, size: int) -> structs.Normalizer:
    return structs.Normalizer(
        running_mean=pointer_to(normalizer.running_mean, (size,), np.float64),
        running_var=pointer_to(normalizer.running_var, (size,), np.float64),
        count=pointer_to(normalizer.count, (1,), np.float64),
        scale=pointer_to(normalizer.scale, (size,)),
        shift=pointer_to(normalizer.shift, (size,)),
        running=normalizer.running,
        offset=normalizer.offset,
        divisor=normalizer.divisor,
    )
