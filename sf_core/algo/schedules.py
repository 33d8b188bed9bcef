"""Learning-rate schedules."""

from torch import Tensor

ADAPTATION_FACTOR = 1.5


def scheduled_rate(schedule: str, base_rate: float, progress: float) -> float:
    """`progress` is the share of the frame budget that is spent, so a resumed run carries on where it was."""
    return base_rate * max(0.0, 1 - progress) if schedule == "linear_decay" else base_rate


def kl_adapted_rate(rate: Tensor, divergence: Tensor, threshold: float, lowest: float, highest: float) -> Tensor:
    """Slower when the policy moved twice as far as wanted, faster when half as far. It reads no value back."""
    direction = (divergence < threshold / 2).float() - (divergence > 2 * threshold).float()
    return (rate * ADAPTATION_FACTOR**direction).clamp(lowest, highest)
