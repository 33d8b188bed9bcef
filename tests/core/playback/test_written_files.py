"""Videos, tables and exports hold what they should, or leave the earlier file and say why."""

import csv
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from running import RUN, checkpoints, run_command, train_quickly
from toy_envs import Recall

import sf_core
from sf_core.evaluation.scores import write_csv
from sf_core.playback import enjoy as playing
from sf_core.playback.video import as_rgb, recording
from sf_core.storage.checkpointer import Checkpointer

PICTURE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
ENV = "toy_envs:Recall-v0"


@pytest.mark.parametrize(
    "drawn",
    [
        *(PICTURE.astype(np.int64), PICTURE.astype(float), (PICTURE / 255).astype(np.float32), PICTURE.tolist()),
        *(np.dstack([PICTURE, np.full((6, 8), 255, np.uint8)]), PICTURE.transpose(2, 0, 1), PICTURE[None]),
        *(torch.from_numpy(PICTURE), Image.fromarray(PICTURE)),
    ],
)
def test_a_frame_of_any_usual_form_is_the_same_picture(drawn):
    assert as_rgb(drawn).dtype == np.uint8 and np.array_equal(as_rgb(drawn), PICTURE)


def test_grey_frames_are_shown_and_what_is_no_picture_is_refused():
    assert (
        np.array_equal(as_rgb(PICTURE[..., 0]), PICTURE[..., [0, 0, 0]]) and as_rgb(np.eye(2, dtype=bool)).max() == 255
    )
    assert np.array_equal(as_rgb(torch.tensor(np.stack([PICTURE, 0 * PICTURE]))), PICTURE)
    for drawn in (None, "text", np.zeros((2, 6, 8, 3)), np.zeros((6, 8, 2)), PICTURE - 9.0, PICTURE * np.nan):
        with pytest.raises(sf_core.UsageError, match="The env's render gives"):
            as_rgb(drawn)


def test_a_video_has_each_frame_even_if_their_size_changes():
    with recording(Path("a:b.mp4"), 10, 99) as video:
        for side, red in ((30, 50), (45, 150), (20, 250)):
            video.show(np.full((side, 40, 3), (red, 0, 0), np.uint8))
    _, *frames = imageio_ffmpeg.read_frames(Path("a:b.mp4").absolute())
    assert [np.frombuffer(frame, np.uint8)[::3].mean() for frame in frames] == pytest.approx([50, 150, 250], abs=5)


@pytest.mark.parametrize("script", ["cat > /dev/null; for last; do :; done; echo half > ${last#file:}", ":"])
def test_an_encoder_that_fails_early_or_late_keeps_the_old_video(recall_run, script, monkeypatch, capsys):
    Path("ffmpeg").write_text(f"#!/bin/sh\n{script}\necho No space left >&2\nexit 1\n")
    Path("ffmpeg").chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(Path("ffmpeg").absolute()))
    (RUN / "replay.mp4").write_text("old")
    assert run_command("enjoy", env=ENV, save_video=True) == 1
    said = capsys.readouterr()
    assert "(No space left)" in said.err and said.err.count("\n") == 1 and "Saved" not in said.out
    assert (RUN / "replay.mp4").read_text() == "old" and not list(RUN.glob(".*.partial"))


@pytest.mark.parametrize(
    "arguments", [["enjoy", f"--env={ENV}", "--save_video", "--video_name=taken"], ["report", "--output=taken.png"]]
)
def test_a_file_that_cannot_be_written_gets_one_line(recall_run, arguments, capsys):
    (RUN / "taken.mp4").mkdir(), Path("taken.png").mkdir()
    assert sf_core.main(arguments) == 1 and capsys.readouterr().err.startswith("Error: Cannot write")


def test_names_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    write_csv(Path("table.csv"), [{"reward": -1.0, "=1+1": 2.0, " @x": 3.0, "a-b": 4.0}])
    with Path("table.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["reward", "'=1+1", "' @x", "a-b"], ["-1.0", "2.0", "3.0", "4.0"]]


@pytest.mark.parametrize(("flags", "opset"), [({}, 18), ({"opset": 19}, 19)])
def test_an_export_is_within_what_onnx_runtime_1_15_reads(recall_run, flags, opset):
    assert run_command("export", **flags) == 0
    model = onnx.load(RUN / "policy.onnx")
    assert model.ir_version <= 9 and [each.version for each in model.opset_import if not each.domain] == [opset]


def test_a_crash_in_the_last_save_of_a_serial_run_is_a_failure(monkeypatch):
    monkeypatch.setattr(Checkpointer, "pack", lambda *_: 1 / 0)
    with pytest.raises(sf_core.RunError, match=r"(?s)The last save failed.*ZeroDivisionError"):
        train_quickly(Recall, 1)


def test_an_old_checkpoint_that_cannot_be_deleted_costs_only_a_warning(monkeypatch, capsys):
    def unlink(path, missing_ok=False):
        if path.suffix == ".pth":
            raise PermissionError(13, "Permission denied")

    train_quickly(Recall, 256)
    monkeypatch.setattr(Path, "unlink", unlink)
    train_quickly(Recall, 512, keep_checkpoints=1)
    assert len(checkpoints()) == 2 and "Cannot delete the older" in capsys.readouterr().err


def test_an_episode_that_goes_on_is_reported_with_the_way_to_end_it(monkeypatch, capsys):
    train_quickly("CliffWalking-v1" if "CliffWalking-v1" in gym.registry else "CliffWalking-v0", 1)
    monkeypatch.setattr(playing, "LONG_EPISODE_SECONDS", 0)
    assert run_command("enjoy", eval_deterministic=True, max_num_frames=5) == 0
    assert "max_episode_steps=N" in capsys.readouterr().out
    assert run_command("enjoy", eval_deterministic=True, env_kwargs="max_episode_steps=3", max_num_episodes=1) == 0
    assert ", 3 frames" in capsys.readouterr().out
