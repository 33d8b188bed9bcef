"""The interface that eager PyTorch, XLA and CUDA graphs share."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Output = TypeVar("Output")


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
        self._compiler, self._function = compiler, function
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
