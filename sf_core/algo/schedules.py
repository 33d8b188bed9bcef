"""Learning-rate schedules."""


def scheduled_rate(schedule: str, base_rate: float, progress: float) -> float:
    """`progress` is the share of the frame budget that is spent, so a resumed run carries on where it was."""
    return base_rate * max(0.0, 1 - progress) if schedule == "linear_decay" else base_rate
