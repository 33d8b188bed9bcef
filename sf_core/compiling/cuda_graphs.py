"""CUDA graphs, which launch all the kernels of a function in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from sf_core.compiling.compiler import Compiler, Output
from sf_core.errors import UsageError

WARM_UP_CALLS = 3  # libraries allocate and choose algorithms on first use, which a capture forbids


@dataclass(frozen=True)
class CudaGraphs(Compiler):
    """Captures a function on the current GPU after a few calls, and then replays it. An error names `flag`."""

    flag: str
    is_eager = False

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        return _Graph(function, self.flag)


class _Graph(Generic[Output]):
    def __init__(self, function: Callable[[], Output], flag: str) -> None:
        self._function, self._flag = function, flag
        self._stream, self._graph, self._calls = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0

    def __call__(self) -> Output:
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._warm_up()
        if self._calls == WARM_UP_CALLS + 1:
            self._capture()
        self._graph.replay()
        return self._output

    def _warm_up(self) -> Output:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self) -> None:
        try:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._output = self._function()
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise UsageError(
                f"The model cannot be captured as a CUDA graph ({cause}). Leave out --{self._flag}, or keep your own "
                "modules from reading values back, as .item() does."
            ) from error
