"""What a network is given: observations that are normalised only as they are read."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sf_core.envs.observations import ObservationField
from sf_core.models.devices import dtype_of_products
from sf_core.models.normalizers import Normalizer, cache_sized_pieces


class Inputs(Mapping[str, Tensor]):
    """By key: float32 vectors, batch x size, and images, batch x channels x height x width."""

    def __init__(self, raw: Mapping[str, Tensor], normalizers: Mapping[str, Normalizer]) -> None:
        self._raw, self._normalizers = raw, normalizers
        self._whole: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._whole:
            self._whole[key] = self._normalized(key, self._raw[key], torch.float32)
        return self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._normalizers)

    def __len__(self) -> int:
        return len(self._normalizers)

    def pieces(self, key: str) -> Iterator[Tensor]:
        """The same values, a few samples at a time, so that a large batch of images never leaves the cache."""
        raw = self._raw[key]
        return (self._normalized(key, piece, dtype_of_products(raw)) for piece in cache_sized_pieces(raw))

    def _normalized(self, key: str, raw: Tensor, dtype: torch.dtype) -> Tensor:
        values = self._normalizers[key](raw, dtype)
        return values.permute(0, 3, 1, 2) if values.dim() == 4 else values  # the memory stays channels last


def input_shapes(fields: list[ObservationField]) -> dict[str, tuple[int, ...]]:
    return {field.key: (field.shape[-1], *field.shape[:-1]) for field in fields}
