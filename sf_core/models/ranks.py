"""Sums and statistics across the ranks of data-parallel training. With one rank, inputs are unchanged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The sample count, mean and squared deviations of a batch, in a form that can be merged."""

    samples: Tensor
    mean: Tensor
    squares: Tensor  # This is the sum of squared deviations from the mean.


class Ranks:
    """Collective operations over the ranks that share a batch. This base class is the single-rank case.

    All ranks must make the same calls in the same order.
    """

    index = 0
    size = 1

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """All-reduce: replace each tensor with its sum over the ranks. They must share a dtype and a device."""

    def total(self, share: Tensor) -> Tensor:
        """Return the sum over the ranks, differentiably."""
        return share if self.size == 1 else _Total.apply(share, self)

    def table(self, row: Sequence[float]) -> list[list[float]]:
        """All-gather: return every rank's row, in rank order."""
        if self.size == 1:
            return [list(map(float, row))]
        rows = torch.zeros(self.size, len(row), dtype=torch.float64)
        rows[self.index] = torch.tensor(row, dtype=torch.float64)
        self.add_up([rows])
        return rows.tolist()

    def merge(self, moments: Moments) -> Moments:
        """Combine each rank's moments into those of the whole batch."""
        if self.size == 1:
            return moments
        count, mean, squares = (each.to(torch.float64, copy=True) for each in moments)
        sums = count * mean
        squares = squares + count * mean.square()
        self.add_up([count, sums, squares])
        mean = sums / count.clamp(min=1)
        merged = count, mean, (squares - sums * mean).clamp(min=0)
        return Moments(*(new.to(old.dtype) for new, old in zip(merged, moments, strict=True)))


ALONE = Ranks()


class _Total(torch.autograd.Function):
    """A differentiable all-reduce."""

    @staticmethod
    def forward(context: Any, share: Tensor, ranks: Ranks) -> Tensor:
        context.ranks = ranks
        ranks.add_up([total := share.clone()])
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.ranks.add_up([total := gradient.clone()])
        return total, None
