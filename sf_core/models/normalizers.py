"""Running normalisation of observations and returns, and inputs that are normalised as they are read."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sf_core.envs.field_groups import FieldGroup
from sf_core.envs.observations import ObservationField
from sf_core.models.devices import converted, dtype_of_products
from sf_core.models.ranks import ALONE, Moments, Ranks

CLIP = 5.0  # standard deviations
SQUASH_LIMIT = 10.0  # Beyond this many standard deviations, an input is squashed.
EPSILON = 1e-5  # Clipped normalisation adds this to the variance.
OUTLIER_FACTOR = 1000.0  # A value is an outlier at this multiple of the usual spread.
USUAL_SAMPLES = 64  # The usual spread is read from about this many samples of a batch.
LARGEST = torch.finfo(torch.float32).max
SMALLEST = torch.finfo(torch.float32).tiny
FIXED_COUNT = 1e15  # No run has enough samples to move statistics with this weight.
PIECE_VALUES = 1_800_000  # 7 MB as float32: within the last-level cache, yet enough to spread the cost of each call
GPU_PIECE_VALUES = 64_000_000  # 256 MB as float32
THREADS_PER_PIECE = 4  # More threads than this get a larger piece.


def pieces_of(batch: Tensor) -> tuple[Tensor, ...]:
    """Split a batch along its first axis into even pieces that, as float32, fit a CPU's cache or any GPU's memory.

    It stays whole during export, so that the model takes any batch size.
    """
    if torch.compiler.is_exporting():
        return (batch,)
    threads = max(1, torch.get_num_threads() // THREADS_PER_PIECE)
    values = PIECE_VALUES * threads if batch.is_cpu else GPU_PIECE_VALUES
    return batch.tensor_split(max(1, min(len(batch), round(batch.numel() / values))))


def squashed(x: Tensor, limit: Any) -> Tensor:
    """Leave x as it is up to a size of `limit`, and beyond that map it to limit (1 + log(1 + log(|x| / limit))).

    Unlike a clip, this keeps different values apart. Yet no float32 comes out at more than 5.5 times the limit, which
    is a float or a scalar tensor.
    """
    factor = x.abs().div_(limit).clamp_(1.0, LARGEST).log_().add_(1.0).log_().add_(1.0)
    return x.clamp(-limit, limit).mul_(factor)


class Normalizer(nn.Module):
    """Maps x to (x - offset) / divisor, then, if `running`, standardises each element by its running statistics.

    With `relative`, nothing is in the units of x. The statistics are the samples' own, an element that has not yet
    varied comes out as zero, and large results are squashed. Otherwise it computes what Sample Factory does: the
    statistics begin with one imagined sample, the variance has an epsilon, and large results are clipped.

    With `counts_each`, every element has its own count of samples. The fields of a group need that, since a warm start
    may know only some of them.
    """

    running_mean: Tensor
    running_var: Tensor
    count: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        running: bool,
        relative: bool,
        offset: float = 0.0,
        divisor: float = 1.0,
        counts_each: bool = False,
    ) -> None:
        super().__init__()
        self.running = running
        self.relative = running and relative
        self.offset = offset
        self.divisor = divisor
        self.register_buffer("running_mean", torch.empty(shape, dtype=torch.float64), persistent=running)
        self.register_buffer("running_var", torch.empty(shape, dtype=torch.float64), persistent=running)
        self.register_buffer("count", torch.empty(shape if counts_each else 1, dtype=torch.float64), persistent=running)
        # Both steps folded into one multiply and one add.
        self.register_buffer("scale", torch.empty(shape), persistent=False)
        self.register_buffer("shift", torch.empty(shape), persistent=False)
        self.reset()
        self.register_load_state_dict_post_hook(lambda module, _: module._fold())

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or x.dtype is torch.float32:  # A GPU converts bytes as it subtracts, which is slow on a CPU.
            centred = x - self.shift
        else:
            centred = converted(x, torch.float32).sub_(self.shift)
        return self._limited(centred.mul_(self.scale))

    def reset(self) -> None:
        """Forget every sample."""
        self.running_mean.zero_()
        self.running_var.fill_(0.0 if self.relative else 1.0)
        self.count.fill_(0.0 if self.relative else 1.0)
        self._fold()

    @torch.no_grad()
    def update(self, batch: Tensor, valid: Tensor | None = None, ranks: Ranks = ALONE) -> None:
        """Merge `batch`, [samples, ...], into the running statistics by the parallel-variance algorithm.

        With `valid`, only those samples count. A batch may be a single sample.
        """
        if not self.running or not len(batch):
            return
        size, mean, squares = ranks.merge(self._moments(batch, valid))
        mean = (mean - self.offset) / self.divisor
        variance = squares.clamp_(min=0) / ((size - 1).clamp(min=1) * self.divisor**2)

        weight = size / (self.count + size).clamp(min=1)
        if self.relative:  # Fixed statistics say nothing of an element that never varied, so it takes the batch's.
            weight = torch.where((self.count >= FIXED_COUNT) & (self.running_var == 0), 1.0, weight)
        delta = mean - self.running_mean
        variance = (1 - weight) * (self.running_var + weight * delta.square()) + weight * variance
        finite = variance.sum().isfinite()  # The returns of a batch may overflow, and it is then left out.
        self.running_var.copy_(torch.where(finite, variance, self.running_var))
        self.running_mean += torch.where(finite, weight * delta, 0.0)
        self.count += torch.where(finite, size, 0.0)
        self._fold()

    def fix(self) -> None:
        """Keep the statistics as they are, also in every run that starts from them."""
        self.count.fill_(FIXED_COUNT)

    def _limited(self, standardized: Tensor) -> Tensor:
        if self.relative:
            return squashed(standardized, SQUASH_LIMIT)
        return standardized.clamp_(-CLIP, CLIP) if self.running else standardized

    def _moments(self, batch: Tensor, valid: Tensor | None) -> Moments:
        size = self.count.new_full((1,), len(batch))
        if valid is not None:  # The others become the centre below, so they add nothing to the sums.
            size = valid.sum().view(1).double()
        centre, reach = self._usual_range(batch)
        total = torch.zeros_like(self.running_mean)
        squares = torch.zeros_like(self.running_mean)
        for piece in pieces_of(batch if valid is None else torch.where(valid, batch, centre)):
            deviations = converted(piece, centre.dtype).sub_(centre)
            if reach is not None:
                deviations.masked_fill_(deviations.abs() > reach, 0.0)
            total += deviations.sum(0)
            squares += deviations.mul_(deviations).sum(0)
        some = size.clamp(min=1)  # A rank may have no valid sample.
        return Moments(size, centre + total / some, squares - total.square() / some)

    def _usual_range(self, batch: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a usual value of each element, and how far from it an outlier is, or None if none can be one.

        Sums are taken around that value, so that nothing is lost to a large mean, and it stands in for each outlier,
        which would spoil the statistics for good. Its dtype is one in which the squares cannot overflow.
        """
        if not batch.is_floating_point():
            return batch[0].float(), None
        # An odd stride does not keep meeting the same few envs.
        ordered = batch[:: len(batch) // USUAL_SAMPLES | 1].double().sort(0).values
        tenth = (len(ordered) + 7) // 10
        usual = ordered[tenth : len(ordered) - tenth]
        # One value may stand for infinity however often it comes, so the centre and the spread avoid the extreme.
        centre = torch.where(usual[0].abs() < usual[-1].abs(), usual[0], usual[-1])
        distances = (usual - centre).abs()
        furthest = distances.amax(0)
        spread = distances.masked_fill(distances == furthest, 0.0).amax(0)

        deviation = self.divisor * self.running_var.sqrt()
        is_extreme = (spread == 0) & (deviation > 0) & ((centre - self.shift).abs() > OUTLIER_FACTOR * deviation)
        spread = torch.maximum(spread, deviation)
        spread = torch.where(spread > 0, spread, furthest)
        return torch.where(is_extreme, self.shift, centre), torch.where(spread > 0, OUTLIER_FACTOR * spread, math.inf)

    def _fold(self) -> None:
        has_epsilon = self.running and not self.relative
        scale = 1 / (self.divisor * (self.running_var + EPSILON * has_epsilon).sqrt())
        if self.relative:
            scale = torch.where(self.running_var > 0, scale.clamp(SMALLEST, LARGEST), 0.0)
        self.scale.copy_(scale)
        self.shift.copy_(self.offset + self.divisor * self.running_mean)


class PixelNormalizer(Normalizer):
    """Standardises images of bytes, for which logarithms are too slow.

    A byte has no outliers, so beyond the limit a straight line is enough. Over all 255 steps it rises by one limit.
    """

    def _limited(self, standardized: Tensor) -> Tensor:
        if not self.relative:
            return super()._limited(standardized)
        slope = (SQUASH_LIMIT / (255 * self.scale)).clamp_(max=1.0)
        return standardized.clamp(-SQUASH_LIMIT, SQUASH_LIMIT).lerp_(standardized, slope)


class ReturnsNormalizer(Normalizer):
    """Standardises returns. If `relative`, they are not squashed, since a value is their mean, rare ones included."""

    def __init__(self, running: bool, relative: bool) -> None:
        super().__init__((1,), running, relative)

    def invert(self, x: Tensor) -> Tensor:
        """Map standardised values back to the units of rewards."""
        if self.relative:  # While all returns have been the same, that is every value.
            return torch.where(self.scale > 0, x / self.scale, 0.0) + self.shift
        return (x.clamp(-CLIP, CLIP) if self.running else x) / self.scale + self.shift

    def _limited(self, standardized: Tensor) -> Tensor:
        return standardized if self.relative else super()._limited(standardized)

    def _usual_range(self, batch: Tensor) -> tuple[Tensor, None]:
        """Outliers were squashed among the rewards. In any units, only float64 holds the squares."""
        return batch[0].double() if self.relative else batch[0], None


class Inputs(Mapping[str, Tensor]):
    """Normalised float32 observations by key: vectors, [batch, size], and images, [batch, channels, height, width].

    `raw` and `normalizers` are by group, and `group_of` has the group of each field.
    """

    def __init__(
        self, raw: Mapping[str, Tensor], normalizers: Mapping[str, Normalizer], group_of: Mapping[str, FieldGroup]
    ) -> None:
        self._raw = raw
        self._normalizers = normalizers
        self._group_of = group_of
        self._whole: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        group = self._group_of[key]
        whole = self.of_group(group.key)
        return whole[:, group.columns[key]].contiguous() if len(group.fields) > 1 else whole

    def __iter__(self) -> Iterator[str]:
        return (key for key, group in self._group_of.items() if group.key in self._raw)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def has_group(self, key: str) -> bool:
        return key in self._raw

    def of_group(self, key: str) -> Tensor:
        if key not in self._whole:
            self._whole[key] = self._normalized(key, self._raw[key])
        return self._whole[key]

    def in_pieces(self, key: str, height: int, width: int) -> Iterator[Tensor]:
        """Yield the top left of a few images at a time, in the dtype of matrix products."""
        for piece in pieces_of(self._raw[key]):
            images = self._normalized(key, piece)[..., :height, :width]
            yield images.to(dtype_of_products(piece)).contiguous(memory_format=torch.channels_last)

    def _normalized(self, key: str, raw: Tensor) -> Tensor:
        values = self._normalizers[key](raw)
        return values.permute(0, 3, 1, 2) if values.dim() == 4 else values  # The memory stays channels last.


def input_shapes(fields: list[ObservationField]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one sample of each field as a network sees it, with channels first."""
    return {field.key: (field.shape[-1], *field.shape[:-1]) for field in fields}
