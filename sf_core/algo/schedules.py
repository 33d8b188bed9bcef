"""Settings that change as training goes on. `progress` is the share of some frames that are spent."""

from typing import NamedTuple

from torch import Tensor

ADAPTATION_FACTOR = 1.5


class Scheduled(NamedTuple):
    """The loss's settings that change between updates. They are tensors in a CUDA graph, which would fix a float."""

    gamma: float | Tensor
    balance_loss_coeff: float | Tensor | None  # None leaves that loss out


def scheduled_lr(schedule: str, base_lr: float, progress: float) -> float:
    return faded(base_lr, progress) if schedule == "linear_decay" else base_lr


def faded(value: float, progress: float) -> float:
    return value * max(0.0, 1 - progress)


def scheduled_discount(first: float, last: float | None, progress: float) -> float:
    """The horizon, 1 / (1 - discount), moves evenly. A short one learns sooner, and a long one more."""
    if last is None:
        return first
    share = min(1.0, progress)
    return 1 - 1 / ((1 - share) / (1 - first) + share / (1 - last))


def kl_adapted_lr(lr: Tensor, divergence: Tensor, threshold: float, lowest: float, highest: float) -> Tensor:
    """Slower when the policy moved twice as far as wanted, faster when half as far. It reads no value back."""
    direction = (divergence < threshold / 2).float() - (divergence > 2 * threshold).float()
    return (lr * ADAPTATION_FACTOR**direction).clamp(lowest, highest)
