"""Schedules for the learning rate, discount and loss coefficients. `progress` goes from 0 to 1 over a schedule."""

from torch import Tensor

ADAPTATION_FACTOR = 1.5


def scheduled_lr(schedule: str, base_lr: float, progress: float) -> float:
    return faded(base_lr, progress) if schedule == "linear_decay" else base_lr


def faded(value: float, progress: float) -> float:
    """Decay `value` linearly to zero."""
    return value * max(0.0, 1 - progress)


def scheduled_discount(first: float, last: float | None, progress: float) -> float:
    """Move the discount from `first` to `last`, linearly in the horizon 1 / (1 - discount).

    A short horizon learns sooner, and a long one learns more in the end.
    """
    if last is None:
        return first
    share = min(1.0, progress)
    return 1 - 1 / ((1 - share) / (1 - first) + share / (1 - last))


def kl_adapted_lr(lr: Tensor, divergence: Tensor, threshold: float, lowest: float, highest: float) -> Tensor:
    """Lower the learning rate if the KL divergence is over twice `threshold`, and raise it if under half.

    It uses only tensor operations, so the host does not wait for the GPU.
    """
    direction = (divergence < threshold / 2).float() - (divergence > 2 * threshold).float()
    return (lr * ADAPTATION_FACTOR**direction).clamp(lowest, highest)
