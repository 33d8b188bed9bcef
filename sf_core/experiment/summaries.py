"""TensorBoard curves, against frames."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class Point(NamedTuple):
    env_steps: int
    value: float
    wall_time: float


class Summaries:
    def __init__(self, directory: Path, env_steps: int) -> None:
        self._writer = EventFileWriter(str(directory))
        # Points past the checkpoint that training resumes from belong to work that was lost.
        self._add(env_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        for tag, value, env_steps in points:
            self._add(env_steps, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)]))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, env_steps: int, **contents: object) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=env_steps, **contents))


def read_curve(directory: Path, tag: str) -> list[Point]:
    if not directory.is_dir():
        return []
    events = EventAccumulator(str(directory), size_guidance={SCALARS: 0}).Reload()
    if tag not in events.Tags()[SCALARS]:
        return []
    return [Point(event.step, event.value, event.wall_time) for event in events.Scalars(tag)]
