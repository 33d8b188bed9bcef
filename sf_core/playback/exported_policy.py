"""A policy as one torch module, from raw observations to env-ready actions, so that a tracer sees all of it."""

import itertools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sf_core.envs.actions import action_parts, box_mapping
from sf_core.envs.leaves import leaves
from sf_core.envs.observations import CODE_BITS, MASK_KEY, GridField, ImageField, ObservationField, OneHotField
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.actor_critic import ActorCritic

STATE, ACTIONS = "rnn_states", "output_actions"  # the names that Sample Factory's export has
EXAMPLE_BATCH = 2  # a tracer would take 1 for a constant


class ExportedPolicy(nn.Module):
    """The module that is traced for ONNX: preprocessing, the model and action decoding.

    `forward` takes tensors in the order of `examples` and returns them in the order of `output_names`. Each has a batch
    axis first. A nested action has one output for each leaf.
    """

    def __init__(self, model: ActorCritic, spec: EnvSpec, deterministic: bool) -> None:
        super().__init__()
        self.model, self._spec, self._deterministic = model, spec, deterministic
        self._actions = list(leaves(spec.action_space))
        for space in (*(field.space for field in spec.observations.fields), *(leaf for _, leaf in self._actions)):
            if isinstance(space, spaces.Text | spaces.OneOf):
                raise UsageError(f"A {type(space).__name__} space has no form as a tensor. Use load_policy instead.")
        self.examples = {field.key: _blank(field.space.shape, field.space.dtype) for field in spec.observations.fields}
        self.output_names = ["/".join(map(str, (ACTIONS, *path))) for path, _ in self._actions]
        if spec.masks:
            self.examples[MASK_KEY] = _blank((spec.masks.size,), bool)
        if model.state_size:
            self.examples[STATE] = _blank((model.state_size,), np.float32)
            self.output_names.append(f"output_{STATE}")

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, batch = dict(zip(self.examples, tensors, strict=True)), tensors[0].shape[0]
        obs = {field.key: _arranged(field, given[field.key]) for field in self._spec.observations.fields}
        if self._spec.masks:
            obs[MASK_KEY] = given[MASK_KEY]
        state = given[STATE] if self.model.state_size else torch.zeros(batch, 0)
        noise = None if self._deterministic else self.model.draw_noise(batch)
        rows, _, _, state = self.model.act(obs, state, torch.zeros(batch, dtype=torch.bool), noise)
        widths = [sum(part.columns for part in action_parts(leaf)) for _, leaf in self._actions]
        pairs = zip(self._actions, rows.split(widths, 1), strict=True)
        actions = [_decoded(leaf, columns, self._spec) for (_, leaf), columns in pairs]
        return actions + [state] * bool(self.model.state_size)


def _blank(shape: tuple[int, ...], dtype: Any) -> Tensor:
    return torch.from_numpy(np.zeros((EXAMPLE_BATCH, *shape), dtype))


def _arranged(field: ObservationField, value: Tensor) -> Tensor:
    """Convert a batch of one raw observation field to the model's input, [batch, *field.shape]."""
    if isinstance(field, OneHotField):
        elements = value.reshape(value.shape[0], -1).long().index_select(1, torch.tensor(field.elements.tolist()))
        return (elements == torch.tensor(field.values.tolist())).float()
    if isinstance(field, GridField):
        planes = [(value.reshape(value.shape[0], -1).float() / 2**bit).floor() for bit in range(CODE_BITS + 1)]
        return torch.cat([*(plane - 2 * higher for plane, higher in itertools.pairwise(planes)), planes[-1]], 1)
    if isinstance(field, ImageField):
        value = value.permute(0, *(axis + 1 for axis in field.axes))
    return value.float().reshape(-1, *field.shape)


def _decoded(space: Any, columns: Tensor, spec: EnvSpec) -> Tensor:
    """Convert the model's action columns for one leaf space to the env's actions, [batch, *space.shape]."""
    values, dtype = columns.reshape(-1, *space.shape), _blank((), space.dtype).dtype
    if not isinstance(space, spaces.Box):
        return (values.long() + torch.tensor(np.asarray(getattr(space, "start", 0)).tolist())).to(dtype)
    *numbers, is_whole = box_mapping(space, spec.rescale_actions)
    values = values.tanh() if spec.squash_actions else values
    centre, radius, low, high = (torch.tensor(np.asarray(each).tolist(), dtype=torch.float64) for each in numbers)
    values = torch.minimum(torch.maximum(centre + radius * values.double(), low), high)
    return (values.round() if is_whole else values).to(dtype)
