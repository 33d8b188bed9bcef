"""The interface that eager PyTorch, XLA and CUDA graphs share, and the compiler for CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sf_core.errors import UsageError, describe_shortage

Output = TypeVar("Output")

WARM_UP_CALLS = 3  # Libraries allocate and choose algorithms on first use, which a capture forbids.


class Compiler:
    """Makes functions of tensors faster. This base class runs them eagerly, as they are.

    A compiled function runs no Python. So whatever varies must be an argument, or a tensor that changes in place. It
    returns tensors, which its next call overwrites.
    """

    is_eager = True

    def __call__(self, function: Callable[..., Output]) -> "Compiled[Output]":
        return Compiled(self, function)

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        """Compile a function that finds its inputs in tensors that it holds. This costs the least for each call."""
        return function

    def calling(self, while_waiting: Callable[[], object]) -> "Compiler":
        """Return this compiler, set to call `while_waiting` often during a long compilation."""
        return self


EAGER = Compiler()


class Compiled(Generic[Output]):
    """A function that is compiled for each set of shapes, and for each value of the arguments that are not tensors."""

    def __init__(self, compiler: Compiler, function: Callable[..., Output]) -> None:
        self._compiler = compiler
        self._function = function
        self._versions: dict[Any, tuple[Callable[[], Output], list[Any]]] = {}

    def __call__(self, *arguments: Any) -> Output:
        if self._compiler.is_eager:
            return self._function(*arguments)
        leaves = tree_leaves(arguments)
        if (key := _signature(leaves)) not in self._versions:
            self.prepare(
                *tree_map_only(Tensor, lambda each: each.clone(memory_format=torch.contiguous_format), arguments)
            )
        bound, buffers = self._versions[key]
        for buffer, leaf in zip(buffers, leaves, strict=True):
            if buffer is not leaf and isinstance(leaf, Tensor):
                buffer.copy_(leaf)
        return bound()

    def prepare(self, *arguments: Any) -> None:
        """Compile it now for arguments like these. It keeps their tensors, and each call copies its own into them."""
        if not self._compiler.is_eager:
            leaves = tree_leaves(arguments)
            self._versions[_signature(leaves)] = self._compiler.bind(lambda: self._function(*arguments)), leaves


def _signature(leaves: list[Any]) -> tuple[Any, ...]:
    return tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


@dataclass(frozen=True)
class CudaGraphs(Compiler):
    """Captures a function on the current GPU after a few calls, and then replays it. An error names `flag`."""

    flag: str
    is_eager = False

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        return _Graph(function, self.flag)


class _Graph(Generic[Output]):
    def __init__(self, function: Callable[[], Output], flag: str) -> None:
        self._function = function
        self._flag = flag
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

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
            if describe_shortage(error):
                raise
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise UsageError(
                f"The model cannot be captured as a CUDA graph ({cause}). Leave out --{self._flag}, or keep your own "
                "modules from reading values back, as .item() does."
            ) from error
