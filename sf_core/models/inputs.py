"""The network's inputs: observations that are normalised lazily, as they are read."""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from sf_core.envs.observations import ObservationField
from sf_core.models.devices import dtype_of_products
from sf_core.models.normalizers import Normalizer, cache_sized_pieces

Layer = Callable[[Tensor], Tensor]
View = tuple[torch.Size, tuple[int, ...]]


class Inputs(Mapping[str, Tensor]):
    """Normalised float32 observations by key: vectors, [batch, size], and images, [batch, channels, height, width]."""

    def __init__(self, raw: Mapping[str, Tensor], normalizers: Mapping[str, Normalizer]) -> None:
        self._raw, self._normalizers = raw, normalizers
        self._whole: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._whole:
            self._whole[key] = self._normalized(key, self._raw[key], torch.float32)
        return self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._raw)

    def __len__(self) -> int:
        return len(self._raw)

    def in_pieces(self, key: str, layer: Layer) -> Iterator[Tensor]:
        """Yield `layer`'s outputs for a few samples at a time, so that normalised images stay in the CPU cache."""
        raw = self._raw[key]
        for piece in cache_sized_pieces(raw):
            yield _without_keeping_input(layer, functools.partial(self._normalized, key, piece, dtype_of_products(raw)))

    def _normalized(self, key: str, raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = self._normalizers[key](raw, dtype)
        return values.permute(0, 3, 1, 2) if values.dim() == 4 else values  # the memory stays channels last


def _without_keeping_input(layer: Layer, make_input: Callable[[], Tensor]) -> Tensor:
    """Apply `layer`, and on a CPU recompute its input in the backward pass instead of saving it.

    Normalised frames are the largest saved tensors, and are as quick to recompute as to read from memory.
    """
    images = make_input()
    if not (images.is_cpu and torch.is_grad_enabled()):
        return layer(images)
    address = images.data_ptr()

    def store(tensor: Tensor) -> Tensor | View:
        return (tensor.shape, tensor.stride()) if tensor.data_ptr() == address else tensor.detach()

    def fetch(stored: Tensor | View) -> Tensor:
        return stored if isinstance(stored, Tensor) else make_input().as_strided(*stored)

    with torch.autograd.graph.saved_tensors_hooks(store, fetch):
        return layer(images)


def input_shapes(fields: list[ObservationField]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one sample of each field as a network sees it, with channels first."""
    return {field.key: (field.shape[-1], *field.shape[:-1]) for field in fields}
