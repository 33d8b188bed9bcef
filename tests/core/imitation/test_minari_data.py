"""Minari data sets that are large, oddly placed, in other formats, or cannot be written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from sf_core.envs.demonstrations import RecordedEpisode, Recording, demonstrations_for
from sf_core.envs.spaces import ObservationKeys
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.imitation.data import Stretch, read_minari
from sf_core.imitation.writing import check_destination, check_spaces, writing_minari

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec is None")
ACTIONS = spaces.Discrete(2)

WRITE_TO_A_FULL_DISK = """
import pathlib, resource, sys
import numpy as np
from gymnasium import spaces
from sf_core.envs.demonstrations import RecordedEpisode
from sf_core.errors import RunError
from sf_core.imitation.writing import Stretch, writing_minari
stretch = Stretch(0, RecordedEpisode(np.zeros((21, 4)), np.zeros(20, int), np.ones(20), True), False)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
try:
    both = spaces.Box(0, 1, (4,)), spaces.Discrete(2)
    with writing_minari(pathlib.Path("new/data-v0").absolute(), both, "") as writer:
        for part in range(5):
            writer.add([stretch] * 20)
except RunError as error:
    sys.exit(str(error))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def write_minari(path, recording, env):
    with writing_minari(path, recording.spaces, env) as writer:
        writer.add(Stretch(0, episode, False) for episode in recording.episodes)


def noise(side):
    """One episode of two steps, whose images no lossy format could keep."""
    frames = np.random.default_rng(0).integers(256, size=(3, side, side, 3), dtype=np.uint8)
    episode = RecordedEpisode(frames, np.array([0, 1]), np.array([0.5, 2.0]), True)
    return Recording([episode], (spaces.Box(0, 255, frames.shape[1:], np.uint8), ACTIONS))


def edit_metadata(folder, edit):
    file = folder / "data" / "metadata.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))


def test_large_images_are_written_and_read_exactly(root):
    recording = noise(300)
    write_minari(root / "camera-v0", recording, "Camera")
    (read,) = read_minari("camera-v0").episodes
    assert np.array_equal(read.obs, recording.episodes[0].obs)
    data = minari.load_dataset("camera-v0")
    assert np.array_equal(data[0].observations, read.obs) and data.storage.metadata["dataset_size"] > 2.5


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize("is_jpeg", [True, False])
def test_raw_and_jpeg_frames_are_told_apart(root, is_jpeg, is_stated, monkeypatch):
    (episode,), (observed, acted) = noise(32)
    buffer = minari.data_collector.EpisodeBuffer(None, None, None, *episode[:3], [False, True], [False, False])
    both = {"observation_space": observed, "action_space": acted}
    minari.create_dataset_from_buffers("theirs-v0", [buffer], **both, jpeg_encoding=is_jpeg)
    if not is_stated:
        edit_metadata(root / "theirs-v0", lambda old: {key: old[key] for key in old if key != "jpeg_encoding"})
    said = []
    monkeypatch.setattr("sf_core.imitation.data.log.warning", lambda text, *_: said.append(text))
    (read,) = read_minari("theirs-v0").episodes
    assert read.obs.shape == episode.obs.shape and np.array_equal(read.obs, episode.obs) != is_jpeg
    assert ["JPEG" in line for line in said] == [True] * is_jpeg


def test_a_format_that_needs_another_package_names_it(root, monkeypatch):
    write_minari(root / "arrow-v0", noise(4), "")
    edit_metadata(root / "arrow-v0", lambda old: old | {"data_format": "arrow"})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.arrow_storage", raising=False)
    with pytest.raises(UsageError, match="needs another package: pyarrow") as refusal:
        read_minari("arrow-v0")
    assert "again" not in str(refusal.value)


def test_minari_lists_what_is_written_below_its_root(root):
    for name in ("me/grid-v0", "plain-v3"):
        check_destination(root / name)
        write_minari(root / name, noise(4), "")
    for name in ("grid", "me/grid", "a b-v0", "m/grid-v0", "data/grid-v0"):
        with pytest.raises(UsageError, match="could not list"):
            check_destination(root / name)
    assert minari.list_local_datasets().keys() == {"me/grid-v0", "plain-v3"}


@pytest.mark.parametrize("most_bytes", [100, 50_000, 700_000])
def test_a_full_disk_gets_one_line_and_nothing_is_left(most_bytes):
    command = [sys.executable, "-B", "-c", WRITE_TO_A_FULL_DISK, str(most_bytes)]
    done = subprocess.run(command, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "File too large" in line and not list(Path().iterdir())


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
@pytest.mark.parametrize("mode", [0o500, 0])
def test_a_folder_that_may_not_be_written_is_refused_before_playing(tmp_path, mode):
    (closed := tmp_path / "closed").mkdir(mode)
    with pytest.raises(RunError, match="Permission denied"):
        check_destination(closed / "data-v0")
    closed.chmod(0o700)
    assert not list(closed.iterdir())


@pytest.mark.parametrize("space", [spaces.OneOf([ACTIONS, ACTIONS]), spaces.Dict({"arm/angle": ACTIONS})])
def test_spaces_that_minari_could_not_give_back_are_refused(space):
    with pytest.raises(UsageError, match="Minari cannot store"):
        check_spaces(space, ACTIONS)


def test_only_the_keys_that_the_model_reads_are_compared():
    read = {"direction": spaces.Discrete(4), "place": spaces.Box(0, 9, (2,))}
    obs = {"direction": np.array([3, 1]), "place": np.float32([[1, 2], [3, 4]]), "mission": ["go", "go on"]}
    episodes = [RecordedEpisode(obs, np.array([1]), np.ones(1), True)]
    spec = EnvSpec(spaces.Dict(read), ACTIONS)
    recorded = spaces.Dict(read | {"mission": spaces.Text(14)})
    (episode,) = demonstrations_for(spec, ObservationKeys(), Recording(episodes, (recorded, ACTIONS)))
    assert episode.obs.keys() == read.keys() and episode.obs["place"].tolist() == [[1, 2], [3, 4]]
    del recorded.spaces["place"]
    with pytest.raises(UsageError, match="but this env has"):
        demonstrations_for(spec, ObservationKeys(), Recording(episodes, (recorded, ACTIONS)))


def test_batches_of_an_env_with_wider_actions_are_refused():
    spec = EnvSpec(spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,)))
    episode = RecordedEpisode(np.zeros((2, 1)), np.float32([[1.5]]), np.ones(1), True)
    with pytest.raises(UsageError, match="its actions are beyond the bounds"):
        demonstrations_for(spec, ObservationKeys(), Recording([episode]))
