"""Layers and their optimiser as C sees them: structs that point to PyTorch's own tensors."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from sf_core.learning.adam import Adam
from sf_core.native import structs
from sf_core.native.structs import TILE, WIDEST_VECTOR, array_of, pointer_to, working_memory


class NativeLayers:
    """A list of layers, each of which reads one range of features and writes another."""

    struct: structs.Network

    def __init__(self) -> None:
        self.layers: list[structs.Layer] = []
        self.gradient_starts: dict[Tensor, int] = {}  # where each parameter's begins in the whole gradient
        self.gradient_size = self.feature_count = 0

    def trainable(self, optimizer: Adam, parameters: Iterable[Tensor]) -> structs.Trainable:
        """Describe the network with an optimiser, which is to step these of its parameters."""
        struct = optimized(optimizer, {each: self.gradient_starts[each] for each in parameters}, self.gradient_size)
        struct.network, struct.feature_gradients = self.struct, working_memory(self.feature_count, TILE)
        struct.transposed = working_memory(TILE, max(layer.inputs for layer in self.layers) + WIDEST_VECTOR)
        return struct

    def _new_features(self, count: int) -> range:
        self.feature_count += count
        return range(self.feature_count - count, self.feature_count)

    def _add_layer(
        self,
        weight: Tensor | None,
        bias: Tensor,
        inputs: range,
        outputs: range | None = None,
        activation: str | None = None,
    ) -> range:
        outputs = outputs or self._new_features(len(bias))
        layer = structs.Layer(
            weight=None if weight is None else pointer_to(weight, (len(outputs), len(inputs))),
            bias=pointer_to(bias, (len(outputs),)),
            input=inputs.start,
            inputs=len(inputs),
            output=outputs.start,
            outputs=len(outputs),
            activation=structs.ACTIVATIONS.index(activation),
            gradient=self.gradient_size,
        )
        self.layers.append(layer)
        for parameter in (bias,) if weight is None else (weight, bias):
            self.gradient_starts[parameter] = self.gradient_size
            self.gradient_size += parameter.numel()
        return outputs


def optimized(optimizer: Adam, gradient_starts: Mapping[Tensor, int], gradient_size: int) -> structs.Trainable:
    """Describe parameters with their optimiser's state, and no network."""
    parameters = []
    for index, parameter in enumerate(optimizer.parameters):
        if parameter in gradient_starts:
            state, shape = optimizer.state_of(index), tuple(parameter.shape)
            pointers = (pointer_to(each, shape) for each in (parameter, state["exp_avg"], state["exp_avg_sq"]))
            place = parameter.numel(), gradient_starts[parameter]
            parameters.append(structs.Parameter(*pointers, pointer_to(state["step"], ()), *place))
    return structs.Trainable(
        parameters=array_of(parameters),
        gradient=working_memory(gradient_size + WIDEST_VECTOR),
        parameter_count=len(parameters),
        gradient_size=gradient_size,
    )
