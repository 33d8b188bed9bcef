"""Rewriting an ONNX model for an operator set below 18, which is the oldest that PyTorch's exporter writes.

ONNX's own converter has no way down for most of the operators that changed in between.
"""

from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper

from sf_core.errors import UsageError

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
    kind, attributes = node.op_type, {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if node.domain or kind in UNCHANGED or onnx.defs.get_schema(kind, OLDEST_TRACED).since_version <= opset:
        yield node
    elif kind == "Split":  # without sizes, the older one makes equal parts too
        yield helper.make_node(kind, node.input, node.output, axis=attributes.get("axis", 0))
    elif kind.startswith("Reduce") and all(name in constants for name in node.input[1:]):  # its axes were an attribute
        axes = numpy_helper.to_array(constants[node.input[1]]).tolist() if node.input[1:] else None
        yield helper.make_node(
            kind, node.input[:1], node.output, axes=axes or None, keepdims=attributes.get("keepdims", 1)
        )
    elif kind == "LayerNormalization" and attributes.get("axis", -1) < 0:
        yield from _layer_norm(node, list(range(attributes.get("axis", -1), 0)), attributes.get("epsilon", 1e-5))
    else:
        raise _refusal(f"it uses {kind}", opset)


def _layer_norm(node: onnx.NodeProto, axes: list[int], epsilon: float) -> Iterator[onnx.NodeProto]:
    (values, scale, *bias), output = node.input, node.output[0]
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
