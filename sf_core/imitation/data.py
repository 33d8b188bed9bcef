"""Reading demonstrations from Minari data sets, or from the batches that `collect` gives.

Minari can build the env that a data set names. It is never allowed to."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sf_core.config.sections import ModelConfig
from sf_core.envs.demonstrations import Demonstration, RecordedEpisode, Recording, demonstrations_for
from sf_core.envs.spaces import ObservationKeys, leaves, map_leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError, describe_os_error, require_extra
from sf_core.files import check_size
from sf_core.playback.collection import Transitions

log = logging.getLogger(__name__)


FEATURE = "A Minari data set"
MOST_METADATA_BYTES = 1 << 30  # The metadata spells out both bounds of every pixel.


class Stretch(NamedTuple):
    """Consecutive steps of one episode in the batches of `collect`."""

    env: int
    steps: RecordedEpisode
    goes_on: bool  # If so, the env's next stretch is of the same episode.


def load_demonstrations(source: Recording | str, spec: EnvSpec, model: ModelConfig) -> Sequence[Demonstration]:
    """Convert a recording, or the Minari data set of this name, for an env. An empty name gives none."""
    if not source:
        return ()
    recording = read_minari(source) if isinstance(source, str) else source
    episodes = demonstrations_for(spec.kinds[0], ObservationKeys.of(model), recording)
    log.info(f"Demonstrations: {sum(map(len, episodes)):,} steps in {len(episodes):,} episodes")
    return episodes


def recording_of_batches(batches: object) -> Recording:
    """Return the episodes in consecutive batches. Those that are unfinished at the end count as cut short."""
    batches = [batches] if isinstance(batches, Transitions) else batches
    if not (isinstance(batches, Sequence) and batches and all(isinstance(each, Transitions) for each in batches)):
        raise UsageError(
            "demonstrations= takes the folder or id of a Minari data set, or a list of batches, "
            "such as list(sf_core.collect(run_dir, steps=10_000))."
        )
    return Recording([stretch.steps for stretch in stretches_in(batches)])


def stretches_in(batches: Sequence[Transitions], are_last: bool = True) -> Iterator[Stretch]:
    """Cut consecutive batches at their episodes' ends, env by env. Unless they `are_last`, episodes may go on."""
    for env in range(max(batch.rewards.shape[1] for batch in batches)):
        selected = [vars(batch) for batch in batches if env < batch.rewards.shape[1]]
        steps = map_leaves(lambda *arrays, env=env: np.concatenate([array[:, env] for array in arrays]), *selected)
        ends = steps["terminated"] | steps["truncated"]
        goes_on = not (ends[-1] or are_last)
        ends[-1] = True
        # Batches of two collections may be joined. The env then jumps, with no episode's end.
        ends[:-1] |= functools.reduce(np.logical_or, _jumps(steps["next_obs"], steps["obs"]))
        first = 0
        for last in ends.nonzero()[0]:
            episode = map_leaves(lambda array, selected=slice(first, last + 1): array[selected], steps)
            obs = map_leaves(lambda seen, next: np.concatenate([seen, next[-1:]]), episode["obs"], episode["next_obs"])
            recorded = RecordedEpisode(obs, episode["actions"], episode["rewards"], bool(episode["terminated"][-1]))
            yield Stretch(env, recorded, goes_on and last == len(ends) - 1)
            first = last + 1


def _jumps(next_obs: Any, obs: Any) -> list[np.ndarray]:
    """For each leaf, mark the steps whose next observation is not the one that the following step begins with."""
    jumps: list[np.ndarray] = []
    map_leaves(lambda one, other: jumps.append((one[:-1] != other[1:]).any(tuple(range(1, one.ndim)))), next_obs, obs)
    return jumps


def read_minari(name: str) -> Recording:
    """Open a data set by its folder, or by its id among those on this machine. Nothing is downloaded."""
    require_extra("minari", "minari", FEATURE)
    from minari.dataset.minari_storage import MinariStorage

    folder = _find(name)
    with reading_minari(folder):
        check_size("its metadata.json takes", (folder / "metadata.json").stat().st_size, MOST_METADATA_BYTES)
        metadata = MinariStorage.read_raw_metadata(folder)
    if not (isinstance(metadata, dict) and {"observation_space", "action_space"} <= metadata.keys()):
        raise UsageError(
            f"{folder} does not state its spaces, and Minari would run the code that it names to find them. "
            "Add observation_space and action_space to its metadata.json."
        )
    with reading_minari(folder):
        storage = MinariStorage.read(folder)
        spaces = storage.observation_space, storage.action_space
        # Where the metadata does not say how images are stored, Minari takes raw ones for JPEG.
        if "jpeg_encoding" not in metadata and not _can_decode(storage):
            storage = type(storage)(folder, *spaces, jpeg_encoding=False)
    if _has_jpeg_frames(storage):
        log.warning("The frames in %s are JPEG, so they differ a little from the env's, which the agent acts on.", name)
    return Recording(_episodes(storage), spaces)


def minari_root() -> Path:
    """The folder in which Minari looks for data sets by their ids."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def _find(name: str) -> Path:
    for place in (Path(name).expanduser(), minari_root() / name):
        for folder in (place / "data", place):
            with reading_minari(folder):
                if (folder / "metadata.json").is_file():
                    return folder
    raise UsageError(
        f"There is no Minari data set at {name}, nor with that id in {minari_root()}. "
        "Record one with `sample-forge collect`, or fetch one with `minari download`."
    )


def _can_decode(storage: Any) -> bool:
    """Return whether the first episode's images, if there are any, are in an image format."""
    from PIL import UnidentifiedImageError

    try:
        list(storage.get_episodes(range(min(1, storage.total_episodes))))
    except (UnidentifiedImageError, TypeError):  # Arrow gives raw pixels as a list, which is not bytes
        return False
    return True


def _has_jpeg_frames(storage: Any) -> bool:
    from minari.dataset.minari_storage import is_image_space

    return storage.jpeg_encoding and any(is_image_space(leaf) for _, leaf in leaves(storage.observation_space))


def _episodes(storage: Any) -> Iterator[RecordedEpisode]:
    with reading_minari(storage.data_path):
        for each in storage.get_episodes(range(storage.total_episodes)):
            terminated = bool(np.any(each["terminations"][-1:]))
            yield RecordedEpisode(each["observations"], each["actions"], each["rewards"], terminated)


@contextlib.contextmanager
def reading_minari(folder: Path) -> Iterator[None]:
    """Turn any failure into a UsageError whose advice suits its cause."""
    try:
        yield
    except ImportError as error:
        raise UsageError(f"{folder} is in a format that needs another package: {error}.") from None
    except PermissionError as error:
        raise UsageError(f"{folder} cannot be read: {describe_os_error(error, 'Get the right to read it.')}") from None
    except MemoryError:
        raise UsageError(f"{folder} does not fit in memory. Free some, or use a smaller data set.") from None
    except Exception as error:  # Damage can surface as nearly any error.
        raise UsageError(f"{folder} cannot be read: {error!r:.300}. Fetch or record the data set again.") from None
