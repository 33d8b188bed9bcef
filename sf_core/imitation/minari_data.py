"""Reading and writing Minari data sets. Minari can build the env that one names, and is never let do so."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sf_core.envs.demonstrations import RecordedEpisode, Recording
from sf_core.errors import UsageError
from sf_core.experiment.atomic import writing_errors
from sf_core.experiment.limits import read_settings_file
from sf_core.extras import require_extra

FEATURE = "A Minari data set"


def read_minari(name: str) -> Recording:
    """Open a data set by its folder, or by its id among those on this machine. Nothing is downloaded."""
    require_extra("minari", "minari", FEATURE)
    from minari.dataset.minari_storage import MinariStorage

    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    places = (place / inner for place in (Path(name).expanduser(), root / name) for inner in ("data", ""))
    folder = next((place for place in places if (place / "metadata.json").is_file()), None)
    if folder is None:
        raise UsageError(
            f"There is no Minari data set at {name}, nor with that id in {root}. "
            "Record one with `sample-forge collect`, or fetch one with `minari download`."
        )
    metadata = read_settings_file(folder / "metadata.json", json.loads)
    if not (isinstance(metadata, dict) and {"observation_space", "action_space"} <= metadata.keys()):
        raise UsageError(
            f"{folder} does not state its spaces, and Minari would run the code that it names to find them. "
            "Add observation_space and action_space to its metadata.json."
        )
    try:
        storage = MinariStorage.read(folder)
    except Exception as error:  # damage can surface as nearly any error
        raise _unreadable(folder, error) from None
    return Recording(_episodes(storage), (storage.observation_space, storage.action_space))


def _episodes(storage: Any) -> Iterator[RecordedEpisode]:
    try:
        for each in storage.get_episodes(range(storage.total_episodes)):
            terminated = bool(np.any(each["terminations"][-1:]))
            yield RecordedEpisode(each["observations"], each["actions"], each["rewards"], terminated)
    except Exception as error:
        raise _unreadable(storage.data_path, error) from None


def _unreadable(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"{folder} cannot be read: {error!r:.300}. Fetch or record the data set again.")


def check_destination(path: Path) -> None:
    """Raise UsageError unless a data set can be written as `path`. Call it before the episodes are played."""
    require_extra("minari", "minari", FEATURE)
    if path.exists():
        raise UsageError(f"{path} exists, and is left alone. Name a new folder for the data set.")
    with writing_errors(path, "Choose another folder."):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_minari(path: Path, recording: Recording, env: str) -> None:
    """Write a data set, which appears at `path` whole or not at all. Images are stored without loss."""
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    assert recording.spaces is not None
    name = re.sub(r"[^-\w]", "_", path.name, flags=re.ASCII)
    with writing_errors(path, "Make room on that disk."), tempfile.TemporaryDirectory(dir=path.parent) as temporary:
        (folder := Path(temporary, "data_set")).mkdir()
        try:
            storage = MinariStorage.new(folder / "data", *recording.spaces, jpeg_encoding=False)
        except NotImplementedError as error:
            raise UsageError(f"Minari cannot store this env's spaces: {error}. Use the batches of collect.") from None
        about = {"dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0", "description": f"Played in {env}."}
        storage.update_metadata(about | {"minari_version": minari.__version__})
        episodes = []
        for obs, actions, rewards, terminated in recording.episodes:
            is_last = np.arange(len(rewards)) == len(rewards) - 1
            ends: Any = {"terminations": is_last & terminated, "truncations": is_last & (not terminated)}
            episodes.append(EpisodeBuffer(observations=obs, actions=actions, rewards=list(rewards), **ends))
        storage.update_episodes(episodes)
        shutil.move(folder, path)
