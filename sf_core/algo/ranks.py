"""Statistics of a batch that is spread over ranks. With one rank, each is what it was given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    samples: Tensor
    mean: Tensor
    squares: Tensor  # the sum of squared deviations from the mean


class Ranks:
    """The ranks that share a batch: here, one. All must make the same calls, in the same order."""

    index, size = 0, 1

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each with its sum over the ranks. They have one dtype and one device."""

    def total(self, share: Tensor) -> Tensor:
        """The sum over the ranks, which gradients pass through."""
        return share if self.size == 1 else _Total.apply(share, self)

    def table(self, row: Sequence[float]) -> list[list[float]]:
        """Every rank's row."""
        rows = torch.zeros(self.size, len(row), dtype=torch.float64)
        rows[self.index] = torch.tensor(row, dtype=torch.float64)
        self.add_up([rows])
        return rows.tolist()

    def merge(self, own: Moments) -> Moments:
        if self.size == 1:
            return own
        count, mean, squares = (each.to(torch.float64, copy=True) for each in own)
        sums, squares = count * mean, squares + count * mean.square()
        self.add_up([count, sums, squares])
        mean = sums / count.clamp(min=1)
        merged = count, mean, (squares - sums * mean).clamp(min=0)
        return Moments(*(new.to(old.dtype) for new, old in zip(merged, own, strict=True)))


ALONE = Ranks()


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor, ranks: Ranks) -> Tensor:
        context.ranks = ranks
        ranks.add_up([total := share.clone()])
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.ranks.add_up([total := gradient.clone()])
        return total, None
