"""TensorBoard curves, against frames."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from torch.utils.tensorboard import SummaryWriter


class Point(NamedTuple):
    env_steps: int
    value: float
    wall_time: float


class Summaries:
    def __init__(self, directory: Path, env_steps: int) -> None:
        # Points past the checkpoint that training resumes from belong to work that was lost.
        self._writer = SummaryWriter(str(directory), purge_step=env_steps + 1)

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        for tag, value, env_steps in points:
            self._writer.add_scalar(tag, value, env_steps)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def read_curve(directory: Path, tag: str) -> list[Point]:
    if not directory.is_dir():
        return []
    events = EventAccumulator(str(directory), size_guidance={SCALARS: 0}).Reload()
    if tag not in events.Tags()[SCALARS]:
        return []
    return [Point(event.step, event.value, event.wall_time) for event in events.Scalars(tag)]
