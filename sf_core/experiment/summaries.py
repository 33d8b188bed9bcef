"""Writing and reading TensorBoard summaries. Their step is the frame count."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

log = logging.getLogger(__name__)


class Point(NamedTuple):
    """A point of a curve."""

    env_steps: int
    value: float
    wall_time: float


class SummaryWriter(Protocol):
    """Somewhere that a policy's metrics go."""

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        """Write points, each a tag, a value and frames."""


class Summaries:
    """Writes TensorBoard event files, in the caller's thread, so that a full disk costs points and blocks nothing."""

    def __init__(self, directory: Path, env_steps: int) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self._warned = False
        self.discard_after(env_steps)

    def discard_after(self, env_steps: int) -> None:
        """Tell readers to drop the points past the checkpoint that training resumes from, whose work was lost."""
        self._add([Event(wall_time=time.time(), step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))])

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        values = ((step, Summary(value=[Summary.Value(tag=tag, simple_value=value)])) for tag, value, step in points)
        self._add([Event(wall_time=time.time(), step=step, summary=summary) for step, summary in values])

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def _add(self, events: list[Event]) -> None:
        try:
            if self._file is None:
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file = (self._directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("xb")
                events = [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
            for event in events:
                RecordWriter(self._file).write(event.SerializeToString())
            self._file.flush()
        except OSError as error:
            self.close()  # nothing after half a record could be read, so the next points go to a new file
            if not self._warned:
                self._warned = True
                log.warning("Cannot write to %s: %s. Curves will have a gap.", self._directory, error.strerror)


def read_curve(directory: Path, tag: str) -> list[Point]:
    """Read one tag's points from a folder of event files, less those of work that was lost."""
    if not directory.is_dir():
        return []

    def is_news(record: logging.LogRecord) -> bool:
        return "Purging" not in record.getMessage()  # it warns of the points that `discard_after` asked it to drop

    logging.getLogger("tensorboard").addFilter(is_news)
    try:
        events = EventAccumulator(str(directory), size_guidance={SCALARS: 0}).Reload()
    finally:
        logging.getLogger("tensorboard").removeFilter(is_news)
    if tag not in events.Tags()[SCALARS]:
        return []
    return [Point(event.step, event.value, event.wall_time) for event in events.Scalars(tag)]
