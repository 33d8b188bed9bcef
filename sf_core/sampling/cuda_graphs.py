"""A model's step as a CUDA graph, which launches all of its kernels in one call."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sf_core.models.actor_critic import ActorCritic, ModelOutput

WARM_UP_STEPS = 3  # libraries allocate and choose algorithms on first use, which a capture forbids


class GraphedSteps:
    """Called like `model.step`. A graph has fixed shapes, so the batch is padded to a power of two.

    The output has the padding's rows too, and holds until the next call. Weights must be updated in place.
    """

    def __init__(self, model: ActorCritic) -> None:
        self._model = model
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], ModelOutput]] = {}

    def __call__(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        given, rows = [*obs.values(), state, episode_starts], 1 << (len(state) - 1).bit_length()
        with torch.cuda.device(state.device):
            if rows not in self._graphs:
                self._capture(list(obs), [tensor.new_zeros(rows, *tensor.shape[1:]) for tensor in given])
            graph, inputs, output = self._graphs[rows]
            for fixed, tensor in zip(inputs, given, strict=True):
                fixed[: len(tensor)] = tensor
            graph.replay()
        return output

    def _capture(self, keys: list[str], inputs: list[Tensor]) -> None:
        arguments = dict(zip(keys, inputs[:-2], strict=True)), inputs[-2], inputs[-1]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                self._model.step(*arguments)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            output = self._model.step(*arguments)
        self._graphs[len(inputs[0])] = graph, inputs, output
