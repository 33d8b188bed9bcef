"""The `export` command: a run's policy as an ONNX file, from raw observations to env-ready actions.

PyTorch's exporter writes no operator set below 18, so a model is rewritten here for an older one. ONNX's own converter
has no way down for most of the operators that changed in between.
"""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from gymnasium import spaces
from onnx import helper, numpy_helper
from torch import Tensor, nn

from sf_core.config.commands import ExportConfig
from sf_core.envs.actions import action_parts, box_mapping
from sf_core.envs.observations import CODE_BITS, GridField, ImageField, ObservationField, OneHotField
from sf_core.envs.registry import Env
from sf_core.envs.spaces import MASK_KEY, leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError, require_extra
from sf_core.evaluation.players import agent_for_env, agent_for_spec, chosen_agent
from sf_core.files import writing
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts
from sf_core.playback.state import act_from_state, state_size
from sf_core.settings.loading import Settings, require_trust
from sf_core.storage.checkpoints import open_checkpoint

log = logging.getLogger(__name__)


STATE = "rnn_states"
ACTIONS = "output_actions"  # Sample Factory's export has these two names.
REWARD = "last_reward"
EXAMPLE_BATCH = 2  # A tracer would take 1 for a constant.

OLDEST_TRACED = 18
# Their later versions only take more types, or optional inputs that the checker would refuse.
UNCHANGED = {
    "Identity",
    "Where",
    "GreaterOrEqual",
    "LessOrEqual",
    "LeakyRelu",
    "PRelu",
    "Pad",
    "ScatterElements",
    "ScatterND",
}


class ExportedPolicy(nn.Module):
    """The module that is traced for ONNX: preprocessing, the model and action decoding.

    `forward` takes tensors in the order of `examples` and returns them in the order of `output_names`. Each has a batch
    axis first. A nested action has one output for each leaf.
    """

    def __init__(self, model: ActorCritic, spec: EnvSpec, deterministic: bool) -> None:
        super().__init__()
        self.model = model
        self._spec = spec
        self._deterministic = deterministic
        self._actions = list(leaves(spec.action_space))
        for space in (*(field.space for field in spec.observations.fields), *(leaf for _, leaf in self._actions)):
            if isinstance(space, spaces.Text | spaces.OneOf):
                raise UsageError(f"A {type(space).__name__} space has no form as a tensor. Use load_policy instead.")
        self.examples = {field.key: _blank(field.space.shape, field.space.dtype) for field in spec.observations.fields}
        self.output_names = ["/".join(map(str, (ACTIONS, *path))) for path, _ in self._actions]
        if spec.masks:
            self.examples[MASK_KEY] = _blank((spec.masks.size,), bool)
        if model.state_size:
            self.examples[STATE] = _blank((state_size(model),), np.float32)
            self.output_names.append(f"output_{STATE}")
        if model.spec.reads_last_reward:
            if REWARD in self.examples:
                raise UsageError(f"The observation has a key {REWARD!r}, as the reward's input would. Use load_policy.")
            self.examples[REWARD] = _blank((), np.float32)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self.examples, tensors, strict=True))
        batch = tensors[0].shape[0]
        obs = {field.key: _arranged(field, given[field.key]) for field in self._spec.observations.fields}
        obs = self.model.spec.by_group(obs)
        if self._spec.masks:
            obs[MASK_KEY] = given[MASK_KEY]
        state = given[STATE] if self.model.state_size else torch.zeros(batch, 0)
        noise = None if self._deterministic else self.model.draw_noise(batch)
        rows, _, _, state, _ = act_from_state(self.model, obs, state, given.get(REWARD), noise)
        widths = [sum(part.columns for part in action_parts(leaf)) for _, leaf in self._actions]
        pairs = zip(self._actions, rows.split(widths, 1), strict=True)
        actions = [_decoded(leaf, columns, self._spec) for (_, leaf), columns in pairs]
        return [*actions, state] if self.model.state_size else actions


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
    values = columns.reshape(-1, *space.shape)
    dtype = _blank((), space.dtype).dtype
    if not isinstance(space, spaces.Box):
        return (values.long() + torch.tensor(np.asarray(getattr(space, "start", 0)).tolist())).to(dtype)
    *numbers, is_whole = box_mapping(space, spec.rescale_actions)
    values = values.tanh() if spec.squash_actions else values
    centre, radius, low, high = (torch.tensor(np.asarray(each).tolist(), dtype=torch.float64) for each in numbers)
    values = torch.minimum(torch.maximum(centre + radius * values.double(), low), high)
    return (values.round() if is_whole else values).to(dtype)


def run_export(settings: Settings, options: ExportConfig, env: Env, custom: CustomParts) -> None:
    """Write the policy as ONNX, and log its inputs and outputs. An env is built only if the spaces are not stored."""
    require_extra("onnx", "onnxscript", "export")
    path = Path(options.output).expanduser() if options.output else settings.folder.path / "policy.onnx"
    if path.suffix != ".onnx":
        raise UsageError(f"--output must end in .onnx, so that no other kind of file is written over, not {path}.")
    checkpoint = open_checkpoint(chosen_agent(settings.config.location))
    if "spaces" in checkpoint:
        stored = EnvSpec.from_plain(checkpoint["spaces"])
        spec = stored.for_model(settings.config.model)
        model = agent_for_spec(settings, checkpoint, spec, custom)
    else:
        require_trust(settings)
        model, spec, _ = agent_for_env(settings, checkpoint, env, custom)

    spec = spec.without_keys(settings.config.model.critic_obs_keys)
    deterministic = settings.config.evaluation.eval_deterministic

    exported = _trace(ExportedPolicy(model, spec, deterministic).eval(), max(options.opset, OLDEST_TRACED))
    proto = exported.model_proto
    if options.opset < OLDEST_TRACED:
        lower_opset(proto, options.opset)
    with writing(path, "Choose another --output.") as temporary:
        temporary.write_bytes(_serialized(proto, options.opset))
    log.info("Saved %s. It %s.", path, "takes the most likely action" if deterministic else "samples its actions")
    for role, values in (("Input", exported.model.graph.inputs), ("Output", exported.model.graph.outputs)):
        for value in values:
            log.info("  %s %s: %s %s", role, value.name, value.dtype.numpy(), value.shape)


def _serialized(model: Any, opset: int) -> bytes:
    from onnx.helper import find_min_ir_version_for

    if any(each.version != opset for each in model.opset_import if not each.domain):
        raise UsageError(f"This model cannot be written in opset {opset}. Choose another --opset.")
    # The exporter claims its own newest file format, which older runtimes refuse whatever the file holds.
    model.ir_version = find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model.SerializeToString()


def _trace(policy: ExportedPolicy, opset: int) -> Any:
    batch = {0: torch.export.Dim("batch", max=2**31)}  # PyTorch 2.7 needs a limit
    try:
        with torch.no_grad(), _quietly():
            return torch.onnx.export(
                policy,
                (list(policy.examples.values()),),
                input_names=list(policy.examples),
                output_names=policy.output_names,
                dynamic_shapes=([batch] * len(policy.examples),),
                opset_version=opset,
                dynamo=True,  # This is the default only from PyTorch 2.9.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"The model cannot be traced ({cause}). Custom modules must work with torch.export.") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings, which are about its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """Change a model of opset 18 into one of `opset`, in place, or raise UsageError."""
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    nodes = [lowered for node in graph.node for lowered in _lowered(node, opset, constants)]
    del graph.node[:]
    graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    for unused in [each for each in graph.initializer if each.name not in used]:
        graph.initializer.remove(unused)
    for each in model.opset_import:
        each.version = each.version if each.domain else opset
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise _refusal(str(error).splitlines()[0], opset) from None


def _lowered(node: onnx.NodeProto, opset: int, constants: dict[str, onnx.TensorProto]) -> Iterator[onnx.NodeProto]:
    kind = node.op_type
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if node.domain or kind in UNCHANGED or onnx.defs.get_schema(kind, OLDEST_TRACED).since_version <= opset:
        yield node
    elif kind == "Split":  # Without sizes, the older operator makes equal parts too.
        yield helper.make_node(kind, node.input, node.output, axis=attributes.get("axis", 0))
    elif kind.startswith("Reduce") and all(name in constants for name in node.input[1:]):  # Its axes were an attribute.
        axes = numpy_helper.to_array(constants[node.input[1]]).tolist() if node.input[1:] else None
        yield helper.make_node(
            kind, node.input[:1], node.output, axes=axes or None, keepdims=attributes.get("keepdims", 1)
        )
    elif kind == "LayerNormalization" and attributes.get("axis", -1) < 0:
        yield from _layer_norm(node, list(range(attributes.get("axis", -1), 0)), attributes.get("epsilon", 1e-5))
    else:
        raise _refusal(f"it uses {kind}", opset)


def _layer_norm(node: onnx.NodeProto, axes: list[int], epsilon: float) -> Iterator[onnx.NodeProto]:
    (values, scale, *bias) = node.input
    output = node.output[0]
    mean, centred, square, variance, small, padded, deviation, standard, scaled = (
        f"{output}/step{n}" for n in range(9)
    )
    yield helper.make_node("ReduceMean", [values], [mean], axes=axes)
    yield helper.make_node("Sub", [values, mean], [centred])
    yield helper.make_node("Mul", [centred, centred], [square])
    yield helper.make_node("ReduceMean", [square], [variance], axes=axes)
    yield helper.make_node(
        "Constant", [], [small], value=helper.make_tensor(small, onnx.TensorProto.FLOAT, [], [epsilon])
    )
    yield helper.make_node("Add", [variance, small], [padded])
    yield helper.make_node("Sqrt", [padded], [deviation])
    yield helper.make_node("Div", [centred, deviation], [standard])
    yield helper.make_node("Mul", [standard, scale], [scaled])
    yield helper.make_node("Add" if bias else "Identity", [scaled, *bias], [output])


def _refusal(cause: str, opset: int) -> UsageError:
    return UsageError(f"This model cannot be written in opset {opset}: {cause}. Use --opset={OLDEST_TRACED}.")
