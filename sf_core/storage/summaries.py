"""Writing and reading TensorBoard summaries. Their step is the frame count."""

import contextlib
import io
import itertools
import logging
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from sf_core.errors import UsageError, did_you_mean
from sf_core.files import writing
from sf_core.storage.folder import find_runs

log = logging.getLogger(__name__)


SECONDS_TAG = "perf/seconds"
EPISODES_TAG = "reward/episodes"
AGE_TAG = "reward/age"
SCORE_PREFIX = "score/"  # This marks the statistics of the saved agent, which is played at the end of a run.
SUCCESS_TAGS = {  # Each tag of a success rate has the tag of its reward.
    "policy_stats/avg_is_success": "reward/reward",
    "eval/is_success": "eval/reward",
    "score/is_success": "score/reward",
}


class Point(NamedTuple):
    """A point of a curve."""

    env_steps: int
    value: float
    wall_time: float


Curves = Mapping[str, list[Point]]  # The keys are tags.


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
        """Remove the points past the checkpoint that training resumes from, whose work was lost.

        A reader that has them already is told to drop them, but TensorBoard's default one ignores that.
        """
        self.close()
        for path in event_files(self._directory):
            events = read_events(path)
            if any(event.step > env_steps and event.HasField("summary") for event in events):
                with writing(path, "Check that disk.") as temporary:
                    temporary.write_bytes(serialized(event for event in events if event.step <= env_steps))
        self._add([Event(wall_time=time.time(), step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))])

    def write(self, points: Iterable[tuple[str, float, int]]) -> None:
        by_step = itertools.groupby(points, lambda point: point[2])
        self._add([scalar_event((point[:2] for point in group), step, time.time()) for step, group in by_step])

    def close(self) -> None:
        file = self._file
        self._file = None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def _add(self, events: list[Event]) -> None:
        try:
            if self._file is None:
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file = (self._directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("xb")
                events = [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
            self._file.write(serialized(events))
            self._file.flush()
        except OSError as error:
            self.close()  # Nothing after half a record could be read, so the next points go to a new file.
            if not self._warned:
                self._warned = True
                log.warning("Cannot write to %s: %s. Curves will have a gap.", self._directory, error.strerror)


def scalar_event(scalars: Iterable[tuple[str, float]], env_steps: int, wall_time: float) -> Event:
    """Build the event of some (tag, value) pairs."""
    event = Event(wall_time=wall_time, step=env_steps)
    for tag, value in scalars:
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def event_files(directory: Path) -> list[Path]:
    """List a folder's event files, oldest first. A link is left out, since it could point at anything."""
    return [
        path for path in sorted(directory.glob("events.out.tfevents.*")) if path.is_file() and not path.is_symlink()
    ]


def read_events(path: Path) -> list[Event]:
    """Read an event file, as far as it is whole."""
    return list(LegacyEventFileLoader(str(path)).Load())


def serialized(events: Iterable[Event]) -> bytes:
    """Return events as an event file holds them."""
    writer = RecordWriter(data := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return data.getvalue()


class CurveReader:
    """Reads a folder of event files, less the points of work that was lost. Each call reads only what is new."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._events = EventAccumulator(str(directory), size_guidance={SCALARS: 0})

    def read(self) -> dict[str, list[Point]]:
        """Return every curve so far, by its tag."""
        if not self._directory.is_dir():
            return {}

        def is_news(record: logging.LogRecord) -> bool:
            return "Purging" not in record.getMessage()  # It warns of the points that `discard_after` asked it to drop.

        logging.getLogger("tensorboard").addFilter(is_news)
        try:
            self._events.Reload()
        finally:
            logging.getLogger("tensorboard").removeFilter(is_news)
        curves = {tag: self._events.Scalars(tag) for tag in self._events.Tags()[SCALARS]}
        return {
            tag: [Point(event.step, _as_written(event.value), event.wall_time) for event in events]
            for tag, events in curves.items()
            if events
        }


def read_curve(directory: Path, tag: str) -> list[Point]:
    """Read one tag's points from a folder of event files."""
    return CurveReader(directory).read().get(tag, [])


def tag_of(statistic: str) -> str:
    """Return the tag of an episode statistic's training curve. A name with a slash is a tag already."""
    if "/" in statistic:
        return statistic
    return f"{statistic}/{statistic}" if statistic in ("reward", "len") else f"policy_stats/avg_{statistic}"


def curve_or_failures(curves: Curves, tag: str) -> list[Point]:
    """Return a curve. A success rate is 0 wherever it has no point, since an env may report only its successes."""
    points = curves.get(tag, [])
    if not (rewards := SUCCESS_TAGS.get(tag)):
        return points
    by_frames = {point.env_steps: point._replace(value=0.0) for point in curves.get(rewards, ())}
    return sorted((by_frames | {point.env_steps: point for point in points}).values())


def saved_score(curves: Curves, statistic: str) -> Point | None:
    """Return a statistic of the saved agent, unless it has none, or has been trained since it was scored."""
    points = curve_or_failures(curves, SCORE_PREFIX + statistic)
    trained = max((curve[-1].env_steps for curve in curves.values()), default=0)
    return points[-1] if points and points[-1].env_steps >= trained else None


def _as_written(value: float) -> float:
    """Return the shortest number that a stored float32 stands for: 0.9, not 0.89999998."""
    return float(str(np.float32(value)))


def curve_rows(places: Sequence[Path], tags: Collection[str]) -> list[dict[str, Any]]:
    """Return a row for each point of the curves with these tags or statistics' names, or of all if there are none."""
    rows: list[dict[str, Any]] = []
    selected = {tag for name in tags for tag in (name, tag_of(name))}
    found: set[str] = set()
    for run in find_runs(places):
        about = {"run": str(run.path), "seed": run.read_config().get("seed")}
        policies = sorted(int(path.name) for path in run.summaries.parent.glob("*") if path.name.isdecimal())
        for policy in policies:
            curves = CurveReader(run.of_policy(policy).summaries).read()
            found |= curves.keys()
            rows += (
                {**about, "policy": policy, "tag": tag, **point._asdict()}
                for tag, points in curves.items()
                if tag in selected or not selected
                for point in points
            )
    if name := next((each for each in tags if not found & {each, tag_of(each)}), None):
        raise UsageError(f"No run has a curve {name}. {did_you_mean(name, found, 'Leave out tags= to read them all.')}")
    return rows
