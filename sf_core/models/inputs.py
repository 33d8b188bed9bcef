"""The network's inputs: observations that are normalised lazily, as they are read."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sf_core.envs.observations import ObservationField
from sf_core.models.devices import dtype_of_products
from sf_core.models.normalizers import Normalizer, cache_sized_pieces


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

    def in_pieces(self, key: str) -> Iterator[Tensor]:
        """Yield a few samples at a time, so that they stay in the CPU cache, in the dtype of matrix products."""
        for piece in cache_sized_pieces(self._raw[key]):
            yield self._normalized(key, piece, dtype_of_products(piece))

    def _normalized(self, key: str, raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = self._normalizers[key](raw, dtype)
        return values.permute(0, 3, 1, 2) if values.dim() == 4 else values  # the memory stays channels last


def input_shapes(fields: list[ObservationField]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one sample of each field as a network sees it, with channels first."""
    return {field.key: (field.shape[-1], *field.shape[:-1]) for field in fields}
