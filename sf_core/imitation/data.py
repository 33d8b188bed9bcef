"""Reading and writing demonstrations, as Minari data sets or as the batches that `collect` gives.

Minari can build the env that a data set names. It is never allowed to."""

import contextlib
import functools
import io
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from sf_core.config.commands import CollectConfig
from sf_core.config.sections import ModelConfig
from sf_core.envs.demonstrations import Demonstration, RecordedEpisode, Recording, demonstrations_for
from sf_core.envs.registry import Env
from sf_core.envs.spaces import ObservationKeys, leaves, map_leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError, describe_os_error, require_extra
from sf_core.files import check_size, writing_errors
from sf_core.models.custom import CustomParts
from sf_core.playback.collection import Transitions, open_collection
from sf_core.settings.env_files import public_name
from sf_core.settings.loading import Settings

log = logging.getLogger(__name__)


FEATURE = "A Minari data set"
MOST_METADATA_BYTES = 1 << 30  # The metadata spells out both bounds of every pixel.


def load_demonstrations(source: Recording | str, spec: EnvSpec, model: ModelConfig) -> Sequence[Demonstration]:
    """Convert a recording, or the Minari data set of this name, for an env. An empty name gives none."""
    if not source:
        return ()
    recording = read_minari(source) if isinstance(source, str) else source
    episodes = demonstrations_for(spec.kinds[0], ObservationKeys.of(model), recording)
    log.info(f"Demonstrations: {sum(map(len, episodes)):,} steps in {len(episodes):,} episodes")
    return episodes


def record_data_set(settings: Settings, options: CollectConfig, env: Env, custom: CustomParts) -> list[Transitions]:
    """Play, write the data set, and return the batches that it was made of."""
    if not (options.save_to and options.steps):
        raise UsageError("A data set needs a place and a size. Give both --save_to=FOLDER and --steps=N.")
    check_destination(path := Path(options.save_to).expanduser().absolute())
    spec, playing = open_collection(settings, options, env, custom)
    check_spaces(spec.observation_space, spec.action_space)
    batches = list(playing)
    episodes = list(recording_of_batches(batches).episodes)
    write_minari(
        path, Recording(episodes, (spec.observation_space, spec.action_space)), public_name(settings.config.run.env)
    )
    log.info(f"Saved {sum(len(each.rewards) for each in episodes):,} steps in {len(episodes):,} episodes as {path}")
    return batches


def recording_of_batches(batches: object) -> Recording:
    """Return the episodes in consecutive batches. Those that are unfinished at the end count as cut short."""
    batches = [batches] if isinstance(batches, Transitions) else batches
    if not (isinstance(batches, Sequence) and batches and all(isinstance(each, Transitions) for each in batches)):
        raise UsageError(
            "demonstrations= takes the folder or id of a Minari data set, or a list of batches, "
            "such as list(sf_core.collect(run_dir, steps=10_000))."
        )
    return Recording(list(_episodes_in_batches(batches)))


def _episodes_in_batches(batches: Sequence[Transitions]) -> Iterator[RecordedEpisode]:
    for env in range(max(batch.rewards.shape[1] for batch in batches)):
        selected = [vars(batch) for batch in batches if env < batch.rewards.shape[1]]
        steps = map_leaves(lambda *arrays, env=env: np.concatenate([array[:, env] for array in arrays]), *selected)
        ends = steps["terminated"] | steps["truncated"]
        ends[-1] = True
        # Batches of two collections may be joined. The env then jumps, with no episode's end.
        ends[:-1] |= functools.reduce(np.logical_or, _jumps(steps["next_obs"], steps["obs"]))
        first = 0
        for last in ends.nonzero()[0]:
            episode = map_leaves(lambda array, selected=slice(first, last + 1): array[selected], steps)
            obs = map_leaves(lambda seen, next: np.concatenate([seen, next[-1:]]), episode["obs"], episode["next_obs"])
            yield RecordedEpisode(obs, episode["actions"], episode["rewards"], bool(episode["terminated"][-1]))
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
    with _reading(folder):
        check_size("its metadata.json takes", (folder / "metadata.json").stat().st_size, MOST_METADATA_BYTES)
        metadata = MinariStorage.read_raw_metadata(folder)
    if not (isinstance(metadata, dict) and {"observation_space", "action_space"} <= metadata.keys()):
        raise UsageError(
            f"{folder} does not state its spaces, and Minari would run the code that it names to find them. "
            "Add observation_space and action_space to its metadata.json."
        )
    with _reading(folder):
        storage = MinariStorage.read(folder)
        spaces = storage.observation_space, storage.action_space
        # Where the metadata does not say how images are stored, Minari takes raw ones for JPEG.
        if "jpeg_encoding" not in metadata and not _can_decode(storage):
            storage = type(storage)(folder, *spaces, jpeg_encoding=False)
    if _has_jpeg_frames(storage):
        log.warning("The frames in %s are JPEG, so they differ a little from the env's, which the agent acts on.", name)
    return Recording(_episodes(storage), spaces)


def _root() -> Path:
    """The folder in which Minari looks for data sets by their ids."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def _find(name: str) -> Path:
    for place in (Path(name).expanduser(), _root() / name):
        for folder in (place / "data", place):
            with _reading(folder):
                if (folder / "metadata.json").is_file():
                    return folder
    raise UsageError(
        f"There is no Minari data set at {name}, nor with that id in {_root()}. "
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
    with _reading(storage.data_path):
        for each in storage.get_episodes(range(storage.total_episodes)):
            terminated = bool(np.any(each["terminations"][-1:]))
            yield RecordedEpisode(each["observations"], each["actions"], each["rewards"], terminated)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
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


def write_minari(path: Path, recording: Recording, env: str) -> None:
    """Write a data set, which appears at `path` whole or not at all. Images are stored without loss."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    assert recording.spaces is not None
    about = {"dataset_id": _id_of(path), "description": f"Played in {env}.", "minari_version": minari.__version__}
    with writing_errors(path, "Make room on that disk."), _temporary_folder(path) as temporary:
        folder = Path(temporary, "data_set")
        folder.mkdir()
        storage = MinariStorage.new(folder / "data", *recording.spaces, jpeg_encoding=False)
        # HDF5 crashes the process when a write fails, so it writes to memory and Python writes the file.
        file = storage._file_path
        contents = io.BytesIO()
        storage._file_path = contents
        storage.update_episodes(map(_episode_buffer, recording.episodes))
        with file.open("wb") as opened:
            opened.write(contents.getbuffer())
            opened.flush()
            os.fsync(opened.fileno())
        storage.update_metadata(about | {"dataset_size": storage.get_size()})
        path.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(path)


def _episode_buffer(episode: RecordedEpisode) -> Any:
    from minari.data_collector import EpisodeBuffer

    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    ends: Any = {"terminations": is_last & episode.terminated, "truncations": is_last & (not episode.terminated)}
    return EpisodeBuffer(observations=episode.obs, actions=episode.actions, rewards=list(episode.rewards), **ends)


def _temporary_folder(path: Path) -> "tempfile.TemporaryDirectory[str]":
    """Make a folder on the disk of `path`. It is hidden, since Minari's listing would take it for a data set."""
    return tempfile.TemporaryDirectory(prefix=".", dir=next(parent for parent in path.parents if parent.exists()))


def _id_of(path: Path) -> str:
    """Return the id of a data set at `path`. Below Minari's root that is its place, which must be a valid id."""
    from minari.dataset.minari_dataset import DATASET_ID_RE

    place = Path(os.path.realpath(path))
    root = Path(os.path.realpath(_root()))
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
