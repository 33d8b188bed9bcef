"""Running normalisation of observations and returns, and inputs that are normalised as they are read."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from sf_core.envs.observations import ObservationField
from sf_core.models.devices import dtype_of_products
from sf_core.models.ranks import ALONE, Moments, Ranks

CLIP = 5.0  # standard deviations
EPSILON = 1e-5
FIXED_COUNT = 1e15  # No run has enough samples to move statistics with this weight.
PIECE_VALUES = 3_600_000  # 14 MB as float32: within the last-level cache, yet enough to spread the cost of each call
THREADS_PER_PIECE = 4  # More threads than this get a larger piece.


def cache_sized_pieces(batch: Tensor) -> tuple[Tensor, ...]:
    """Split a batch along its first axis into pieces that fit the CPU cache.

    It stays whole on a GPU, which is faster that way, and during export, so that the model takes any batch size.
    """
    if batch.device.type != "cpu" or torch.compiler.is_exporting():
        return (batch,)
    values = PIECE_VALUES * max(1, torch.get_num_threads() // THREADS_PER_PIECE)
    return batch.split(max(1, values // batch.shape[1:].numel()))


class Normalizer(nn.Module):
    """Maps x to (x - offset) / divisor, then, if `running`, standardises by running statistics and clips."""

    running_mean: Tensor
    running_var: Tensor
    count: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, shape: tuple[int, ...], running: bool, offset: float = 0.0, divisor: float = 1.0) -> None:
        super().__init__()
        self.running = running
        self.offset = offset
        self.divisor = divisor
        self.register_buffer("running_mean", torch.zeros(shape, dtype=torch.float64), persistent=running)
        self.register_buffer("running_var", torch.ones(shape, dtype=torch.float64), persistent=running)
        self.register_buffer("count", torch.ones(1, dtype=torch.float64), persistent=running)
        # Both steps folded into one multiply and one add.
        self.register_buffer("scale", torch.empty(shape), persistent=False)
        self.register_buffer("shift", torch.empty(shape), persistent=False)
        self._fold()
        self.register_load_state_dict_post_hook(lambda module, _: module._fold())

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        # A GPU converts bytes as it subtracts, which is slow on a CPU.
        centred = x - self.shift if x.is_cuda or x.dtype is torch.float32 else x.float().sub_(self.shift)
        scaled = centred.mul_(self.scale)
        return (scaled.clamp_(-CLIP, CLIP) if self.running else scaled).to(dtype)

    def invert(self, x: Tensor) -> Tensor:
        """Map normalised values back to their original units."""
        return (x.clamp(-CLIP, CLIP) if self.running else x) / self.scale + self.shift

    @torch.no_grad()
    def update(self, batch: Tensor, valid: Tensor | None = None, ranks: Ranks = ALONE) -> None:
        """Merge `batch`, [samples, ...], into the running statistics by the parallel-variance algorithm.

        With `valid`, only those samples count. A batch may be a single sample.
        """
        if not self.running or not len(batch):
            return
        size = torch.full_like(self.count, len(batch))
        if valid is not None:  # The others become the centre below, so they add nothing to the sums.
            batch = torch.where(valid, batch, batch[0])
            size = valid.sum().view(1).double()
        # Sums are taken around a sample, so that float32 loses nothing to a large mean.
        centre = batch[0]
        total = torch.zeros_like(self.running_mean)
        squares = torch.zeros_like(self.running_mean)
        for piece in cache_sized_pieces(batch):
            deviations = piece.to(torch.float32, copy=True).sub_(centre.float())
            total += deviations.sum(0)
            squares += deviations.mul_(deviations).sum(0)
        some = size.clamp(min=1)  # A rank may have no valid sample.
        size, mean, squares = ranks.merge(Moments(size, centre + total / some, squares - total.square() / some))
        mean = (mean - self.offset) / self.divisor
        variance = squares.clamp_(min=0) / ((size - 1).clamp(min=1) * self.divisor**2)

        count = self.count + size
        delta = mean - self.running_mean
        spread = self.running_var * self.count + variance * size + delta.square() * self.count * size / count
        finite = spread.sum().isfinite()  # A batch that overflows is left out.
        self.running_var.copy_(torch.where(finite, spread / count, self.running_var))
        self.running_mean += torch.where(finite, delta * size / count, 0.0)
        self.count.copy_(torch.where(finite, count, self.count))
        self._fold()

    def fix(self) -> None:
        """Keep the statistics as they are, also in every run that starts from them."""
        self.count.fill_(FIXED_COUNT)

    def _fold(self) -> None:
        deviation = (self.running_var + (EPSILON if self.running else 0.0)).sqrt()
        self.scale.copy_(1 / (self.divisor * deviation))
        self.shift.copy_(self.offset + self.divisor * self.running_mean)


class Inputs(Mapping[str, Tensor]):
    """Normalised float32 observations by key: vectors, [batch, size], and images, [batch, channels, height, width]."""

    def __init__(self, raw: Mapping[str, Tensor], normalizers: Mapping[str, Normalizer]) -> None:
        self._raw = raw
        self._normalizers = normalizers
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
        return values.permute(0, 3, 1, 2) if values.dim() == 4 else values  # The memory stays channels last.


def input_shapes(fields: list[ObservationField]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one sample of each field as a network sees it, with channels first."""
    return {field.key: (field.shape[-1], *field.shape[:-1]) for field in fields}
