"""Writing what `collect` plays as a Minari data set, a part at a time, so that memory does not limit its size."""

import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import os
import pickle
import re
import signal
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium import Space
from torch.utils._pytree import tree_leaves

from sf_core.config.commands import CollectConfig
from sf_core.envs.registry import Env
from sf_core.envs.spaces import leaves, map_leaves, stacked
from sf_core.errors import RunError, UsageError, require_extra
from sf_core.files import writing_errors
from sf_core.imitation.data import FEATURE, Stretch, minari_root, reading_minari, stretches_in
from sf_core.models.custom import CustomParts
from sf_core.playback.collection import Transitions, open_collection
from sf_core.settings.env_files import public_name
from sf_core.settings.loading import Settings
from sf_core.stopping import Interrupted, StopSignals

log = logging.getLogger(__name__)

# Batches are written once they hold this many bytes of observations, or are this many.
PART_BYTES = 8 << 20
PART_BATCHES = 256
MAKE_ROOM = "Make room on that disk."


def record_data_set(
    settings: Settings, options: CollectConfig, env: Env, custom: CustomParts
) -> Generator[Transitions, None, None]:
    """Play, and write the data set. Return a generator that reads its batches back."""
    if not (options.save_to and options.steps):
        raise UsageError("A data set needs a place and a size. Give both --save_to=FOLDER and --steps=N.")
    check_destination(path := Path(options.save_to).expanduser().absolute())
    spec, playing = open_collection(settings, options, env, custom)
    check_spaces(*(spaces := (spec.observation_space, spec.action_space)))
    count = -(-options.steps // (options.rollout * options.num_envs))
    with contextlib.ExitStack() as unless_saved:
        # A batch's other arrays are small, and the data set has no place for some of them.
        others = unless_saved.enter_context(tempfile.TemporaryFile(dir=_nearest_folder(path)))
        unless_saved.callback(others.raw.close)  # A last flush would only fail again on a full disk.
        # A signal is put off, since HDF5 would crash if one interrupted a write.
        with (
            StopSignals() as signals,
            contextlib.suppress(Interrupted),
            contextlib.closing(playing),
            writing_minari(path, spaces, public_name(settings.config.run.env)) as writer,
        ):
            for part, is_last in _parts(playing, count, signals):
                writer.add(stretches_in(part, is_last))
                with writing_errors(path, MAKE_ROOM):
                    pickle.dump([dataclasses.replace(batch, obs=None, next_obs=None) for batch in part], others)
                    others.flush()
        if signals.received:
            signal.raise_signal(signals.received)
            raise RunError(f"The collection was stopped by {signals.received.name}.")
        unless_saved.pop_all()
    log.info(f"Saved {sum(writer.lengths):,} steps in {len(writer.lengths):,} episodes as {path}")
    batches = _read_back(path, writer.episodes_of_env.values(), others, options.rollout)
    next(batches)  # From here on, it closes the file when it is dropped.
    return batches


def _parts(
    batches: Iterator[Transitions], count: int, signals: StopSignals
) -> Iterator[tuple[list[Transitions], bool]]:
    """Gather `count` batches into parts, and say of each whether it is the last."""
    part: list[Transitions] = []
    for number, batch in enumerate(batches, 1):
        signals.interrupt_if_received()
        part.append(batch)
        size = len(part) * sum(array.nbytes for array in tree_leaves(batch.obs))
        if size >= PART_BYTES or len(part) == PART_BATCHES or number == count:
            yield part, number == count
            part.clear()


def _read_back(
    path: Path, episodes_of_env: Iterable[list[int]], others: IO[bytes], rollout: int
) -> Generator[Any, None, None]:
    """Yield None, and then each batch that was written, with its observations from the data set."""
    from minari.dataset.minari_storage import MinariStorage

    with others:
        yield None
        with reading_minari(path):
            storage = MinariStorage.read(path / "data")
            others.seek(0)
            batches = itertools.chain.from_iterable(pickle.load(others) for _ in itertools.count())
            for rollouts in zip(*(_observed(storage, each, rollout) for each in episodes_of_env), strict=True):
                obs, next_obs = map_leaves(lambda *arrays: np.stack(arrays, 1), *rollouts)
                yield dataclasses.replace(next(batches), obs=obs, next_obs=next_obs)


def _observed(storage: Any, episodes: list[int], rollout: int) -> Iterator[list[Any]]:
    """Yield one env's observations and next observations, a rollout at a time."""
    pieces = []
    held = 0
    for episode in storage.get_episodes(episodes):
        obs = stacked(storage.observation_space, [episode["observations"]], _as_array)
        first = 0
        while count := min(len(episode["rewards"]) - first, rollout - held):
            spans = slice(first, first + count), slice(first + 1, first + count + 1)
            pieces.append([map_leaves(itemgetter(span), obs) for span in spans])
            first += count
            held = (held + count) % rollout
            if not held:
                yield map_leaves(lambda *arrays: np.concatenate(arrays), *pieces)
                pieces = []


def _as_array(space: Space, values: Sequence[Any]) -> np.ndarray:
    return np.asarray(values[0], object if space.dtype == np.dtype(str) else space.dtype)


def check_destination(path: Path) -> None:
    """Raise an error unless a data set can be written as `path`. Call it before the episodes are played."""
    require_extra("minari", "minari", FEATURE)
    _id_of(path)
    with writing_errors(path, "Choose another folder."):
        if path.exists() or path.is_symlink():
            raise UsageError(f"{path} exists, and is left alone. Name a new folder for the data set.")
        _temporary_folder(path).cleanup()


def check_spaces(*spaces: Space) -> None:
    """Raise UsageError unless Minari can store values of these spaces and read them back."""
    from minari.serialization import serialize_space

    for space in spaces:
        try:
            serialize_space(space)
        except NotImplementedError as error:
            raise UsageError(f"Minari cannot store this env's spaces: {error}. Use the batches of collect.") from None
        for path, _ in leaves(space):
            if key := next((key for key in path if "/" in str(key)), None):
                raise UsageError(f"Minari cannot store the key {key!r}, which has a slash. Use the batches of collect.")


class MinariWriter:
    """Adds steps to a new data set in `folder`. Images are stored without loss."""

    def __init__(self, folder: Path, spaces: tuple[Space, Space], errors: Callable[[], Any]) -> None:
        from minari.dataset.minari_storage import MinariStorage

        self.storage = MinariStorage.new(folder / "data", *spaces, jpeg_encoding=False)
        self.file = self.storage._file_path = _DeferredFile(self.storage._file_path)
        self.lengths: list[int] = []  # Each episode has its steps so far.
        self.episodes_of_env: dict[int, list[int]] = defaultdict(list)
        self._unfinished: set[int] = set()  # The last episodes of these envs go on.
        self._errors = errors

    def add(self, stretches: Iterable[Stretch]) -> None:
        """Write some stretches. One that follows a stretch that goes on is added to the same episode."""
        continued = [self.episodes_of_env[env][-1] for env in self._unfinished]
        with self._errors():
            self.storage.update_episodes(map(self._buffer_of, stretches))
            self.file.commit()
            # Minari gives an episode the length of what was added last.
            self.storage.update_episode_metadata([{"total_steps": self.lengths[each]} for each in continued], continued)
            self.file.commit()

    def _buffer_of(self, stretch: Stretch) -> Any:
        from minari.data_collector import EpisodeBuffer

        env, (obs, actions, rewards, terminated), goes_on = stretch
        if env in self._unfinished:
            obs = map_leaves(itemgetter(slice(1, None)), obs)  # The last stretch ended with the first of them.
        else:
            self.episodes_of_env[env].append(len(self.lengths))
            self.lengths.append(0)
        (self._unfinished.add if goes_on else self._unfinished.discard)(env)
        episode = self.episodes_of_env[env][-1]
        self.lengths[episode] += len(rewards)
        is_last = (np.arange(len(rewards)) == len(rewards) - 1) & (not goes_on)
        ends: Any = {"terminations": is_last & terminated, "truncations": is_last & (not terminated)}
        return EpisodeBuffer(id=episode, observations=obs, actions=actions, rewards=list(rewards), **ends)


class _DeferredFile(io.FileIO):
    """A file that holds what is written in memory until `commit`, because HDF5 crashes if a write of its own fails."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self._size = 0
        self._writes: list[tuple[int, bytes]] = []  # Each has its place in the file.

    def write(self, data: Any) -> int:
        self._writes.append((self.tell(), data := bytes(data)))
        self._size = max(self._size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        end = start + len(buffer)
        contents = bytearray(self.read(len(buffer)).ljust(len(buffer), b"\0"))
        for place, data in self._writes:
            if place < end and start < place + len(data):
                piece = data[max(0, start - place) : end - place]
                contents[max(0, place - start) : max(0, place - start) + len(piece)] = piece
        memoryview(buffer).cast("B")[:] = contents
        return self.seek(end) - start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(self._size + offset) if whence == os.SEEK_END else super().seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        self._size = self.tell() if size is None else size
        return self._size

    def commit(self) -> None:
        with open(self.fileno(), "r+b", closefd=False) as file:
            for place, data in self._writes:
                file.seek(place)
                file.write(data)
            file.truncate(self._size)
        self._writes = []


@contextlib.contextmanager
def writing_minari(path: Path, spaces: tuple[Space, Space], env: str) -> Iterator[MinariWriter]:
    """Give a writer for a data set, which appears at `path` after the block, whole or not at all."""
    import minari

    about = {"dataset_id": _id_of(path), "description": f"Played in {env}.", "minari_version": minari.__version__}
    errors = functools.partial(writing_errors, path, MAKE_ROOM)
    with contextlib.ExitStack() as stack:
        with errors():
            folder = Path(stack.enter_context(_temporary_folder(path)), "data_set")
            folder.mkdir()
            writer = MinariWriter(folder, spaces, errors)
            stack.enter_context(writer.file)
        yield writer
        with errors():
            os.fsync(writer.file.fileno())
            writer.storage.update_metadata(about | {"dataset_size": writer.storage.get_size()})
            path.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(path)


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _temporary_folder(path: Path) -> "tempfile.TemporaryDirectory[str]":
    """Make a folder on the disk of `path`. It is hidden, since Minari's listing would take it for a data set."""
    return tempfile.TemporaryDirectory(prefix=".", dir=_nearest_folder(path))


def _id_of(path: Path) -> str:
    """Return the id of a data set at `path`. Below Minari's root that is its place, which must be a valid id."""
    from minari.dataset.minari_dataset import DATASET_ID_RE

    place = Path(os.path.realpath(path))
    root = Path(os.path.realpath(minari_root()))
    if not place.is_relative_to(root):
        name = re.sub(r"[^-\w]", "_", path.name, flags=re.ASCII)
        return name if re.search(r"-v\d+$", name) else f"{name}-v0"
    below = place.relative_to(root)
    match = DATASET_ID_RE.fullmatch(below.as_posix())
    # Minari takes any folder that holds one named "data" for a data set.
    if not (match and match["version"]) or "data" in below.parts:
        raise UsageError(
            f"Minari could not list its data sets with one named {below} in {root}. Name it NAME-v0 or GROUP/NAME-v0, "
            'with letters, digits, - and _. A group has two characters or more, and is not "data".'
        )
    return below.as_posix()
