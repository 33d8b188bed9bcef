"""CUDA graphs, which launch all the kernels of a function in one call."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from sf_core.errors import UsageError
from sf_core.models.actor_critic import ActorCritic, ModelOutput

WARM_UP_CALLS = 3  # libraries allocate and choose algorithms on first use, which a capture forbids

Output = TypeVar("Output")


class Graphed(Generic[Output]):
    """Runs a function of GPU tensors as a CUDA graph: it is captured after a few warm-up calls, then replayed.

    A replay runs no Python, so whatever varies must be an input or a tensor that changes in place. The inputs have the
    shapes of `buffers`, or fewer rows. The next call overwrites the output. `flag` is named in the error message.
    """

    def __init__(self, function: Callable[[dict[str, Tensor]], Output], buffers: dict[str, Tensor], flag: str) -> None:
        self._function, self._buffers, self._flag = function, buffers, flag
        self._device = next(iter(buffers.values())).device
        self._stream, self._graph, self._calls = torch.cuda.Stream(self._device), torch.cuda.CUDAGraph(), 0

    def __call__(self, inputs: Mapping[str, Tensor]) -> Output:
        for name, given in inputs.items():
            buffer = self._buffers[name]
            (buffer[: len(given)] if given.dim() else buffer).copy_(given, non_blocking=True)
        self._calls += 1
        with torch.cuda.device(self._device):
            if self._calls <= WARM_UP_CALLS:
                return self._warm_up()
            if self._calls == WARM_UP_CALLS + 1:
                self._capture()
            self._graph.replay()
        return self._output

    def _warm_up(self) -> Output:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(self._buffers)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self) -> None:
        try:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._output = self._function(self._buffers)
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise UsageError(
                f"The model cannot be captured as a CUDA graph ({cause}). Leave out --{self._flag}, or keep your own "
                "modules from reading values back, as .item() does."
            ) from error


class GraphedSteps:
    """Runs `model.step` as a CUDA graph. A graph has fixed shapes, so the batch is padded to a power of two.

    The output includes the padding rows, and the next call overwrites it. Weights must be updated in place.
    """

    def __init__(self, model: ActorCritic) -> None:
        self._model = model
        self._graphs: dict[int, Graphed[ModelOutput]] = {}

    def __call__(self, obs: Mapping[str, Tensor], state: Tensor, episode_starts: Tensor) -> ModelOutput:
        inputs = {f"obs/{key}": value for key, value in obs.items()} | {"state": state, "starts": episode_starts}
        rows = 1 << (len(state) - 1).bit_length()
        if rows not in self._graphs:
            buffers = {name: given.new_zeros(rows, *given.shape[1:]) for name, given in inputs.items()}
            self._graphs[rows] = Graphed(self._step, buffers, "cuda_graphs")
        return self._graphs[rows](inputs)

    def _step(self, inputs: dict[str, Tensor]) -> ModelOutput:
        obs = {name.removeprefix("obs/"): value for name, value in inputs.items() if name.startswith("obs/")}
        return self._model.step(obs, inputs["state"], inputs["starts"])
