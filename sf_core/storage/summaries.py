"""Writing and reading TensorBoard summaries. Their step is the frame count."""

import contextlib
import itertools
import logging
import os
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from sf_core.errors import UsageError, did_you_mean
from sf_core.files import writing
from sf_core.storage.folder import find_runs

log = logging.getLogger(__name__)


# A record is its length and that length's checksum, then its data and their checksum.
LENGTH = struct.Struct("<Q")
CHECKSUM = struct.Struct("<I")
HEADER_BYTES = LENGTH.size + CHECKSUM.size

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


class Curves(Mapping[str, list[Point]]):
    """The points of each tag. They are made only for the tags that are asked for.

    `stored` has each curve as one list of numbers, with the frames, value and time of each point in turn.
    """

    def __init__(self, stored: Mapping[str, list[Any]]) -> None:
        self._stored = {tag: points for tag, points in stored.items() if points}
        self._made: dict[str, list[Point]] = {}

    def __getitem__(self, tag: str) -> list[Point]:
        if tag not in self._made:
            self._made[tag] = list(map(Point, *self.columns(tag)))
        return self._made[tag]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    @property
    def env_steps(self) -> int:
        """The frames of the latest point of all."""
        return max((points[-3] for points in self._stored.values()), default=0)

    def columns(self, tag: str) -> tuple[Sequence[int], Sequence[float], Sequence[float]]:
        """Return the frames, the values and the times of a curve's points."""
        numbers = self._stored[tag]
        return numbers[::3], _as_written(numbers[1::3]), numbers[2::3]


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
    return [event for event, _ in _events_in(path.read_bytes())]


def _events_in(data: bytes) -> Iterator[tuple[Event, int]]:
    """Yield each event with the place where its record ends, up to the first that is cut short or damaged."""
    start = 0
    with contextlib.suppress(struct.error, DecodeError):
        while True:
            end = start + HEADER_BYTES + LENGTH.unpack_from(data, start)[0]
            record = data[start + HEADER_BYTES : end]
            start = end + CHECKSUM.size
            if data[end:start] != _checksum(record):
                return
            yield Event.FromString(record), start


def serialized(events: Iterable[Event]) -> bytes:
    """Return events as an event file holds them."""
    records = (event.SerializeToString() for event in events)
    return b"".join(part + _checksum(part) for record in records for part in (LENGTH.pack(len(record)), record))


def _checksum(data: bytes) -> bytes:
    """Compute TFRecord's masked CRC-32C. TensorBoard's own code for that is pure Python, and takes most of a read."""
    crc = google_crc32c.value(data)
    return CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class CurveReader:
    """Reads a folder of event files, less the points of work that was lost. Each call reads only what is new."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._points: dict[str, list[Any]] = defaultdict(list)  # This is as `Curves` stores them.
        self._files: list[tuple[Path, int]] = []  # Each file that has been read is listed with its inode.
        self._position = 0  # The last of them has been read up to here.

    def read(self) -> Curves:
        """Return every curve so far, by its tag."""
        with contextlib.suppress(FileNotFoundError):
            files = [(path, path.stat().st_ino) for path in event_files(self._directory)]
            if files[: len(self._files)] != self._files:  # A resumed run has rewritten one.
                self._points = defaultdict(list)
                self._files = []
            for number in range(max(0, len(self._files) - 1), len(files)):
                if number == len(self._files):
                    self._files.append(files[number])
                    self._position = 0
                self._read_on(files[number][0])
        return Curves(self._points)

    def _read_on(self, path: Path) -> None:
        with path.open("rb") as file:
            start = file.seek(self._position)
            data = file.read()
        points = self._points
        for event, end in _events_in(data):
            self._position = start + end
            env_steps = event.step
            wall_time = event.wall_time
            if event.HasField("summary"):
                for each in event.summary.value:
                    if (value := each.simple_value) or each.HasField("simple_value"):
                        points[each.tag] += env_steps, value, wall_time
            elif event.session_log.status == SessionLog.START:
                for numbers in points.values():
                    kept = (first for first in range(0, len(numbers), 3) if numbers[first] < env_steps)
                    numbers[:] = [number for first in kept for number in numbers[first : first + 3]]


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
    return points[-1] if points and points[-1].env_steps >= curves.env_steps else None


def _as_written(values: Sequence[float]) -> list[float]:
    """Return the shortest numbers that stored float32s stand for: 0.9, not 0.89999998."""
    stored = np.array(values)
    shortest = stored.copy()
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(abs(stored)))
        for digits in (9, 8, 7, 6):  # A number with fewer digits is also what rounding to six gives.
            places = digits - 1 - exponents
            scale = 10 ** abs(places)
            rounded = np.where(places > 0, (stored * scale).round() / scale, (stored / scale).round() * scale)
            shortest = np.where(rounded.astype(np.float32) == stored, rounded, shortest)
    return shortest.tolist()


def curve_rows(places: Sequence[Path], tags: Collection[str]) -> list[dict[str, Any]]:
    """Return a row for each point of the curves with these tags or statistics' names, or of all if there are none."""
    rows: list[dict[str, Any]] = []
    selected = {tag for name in tags for tag in (name, tag_of(name))}
    found: set[str] = set()
    for run in find_runs(places):
        place = str(run.path)
        seed = run.read_config().get("seed")
        policies = sorted(int(path.name) for path in run.summaries.parent.glob("*") if path.name.isdecimal())
        for policy in policies:
            curves = CurveReader(run.of_policy(policy).summaries).read()
            found |= curves.keys()
            for tag in (tag for tag in curves if tag in selected or not selected):
                about = {"run": place, "seed": seed, "policy": policy, "tag": tag}
                rows += [
                    {**about, "env_steps": env_steps, "value": value, "wall_time": wall_time}
                    for env_steps, value, wall_time in zip(*curves.columns(tag), strict=True)
                ]
    if name := next((each for each in tags if not found & {each, tag_of(each)}), None):
        raise UsageError(f"No run has a curve {name}. {did_you_mean(name, found, 'Leave out tags= to read them all.')}")
    return rows
