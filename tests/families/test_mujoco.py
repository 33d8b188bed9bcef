import ctypes.util
import os
import signal
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from running import RUN, Program, checkpoints, run_command, run_program, wait_until

from sf_core import UsageError
from sf_core.envs import opengl
from sf_core.envs.probe import probe_env
from sf_envs.mujoco import IDS, MujocoOptions, make_mujoco_env

pytest.importorskip("mujoco")

SIZES = {"mujoco_ant": (27, 8), "mujoco_hopper": (11, 3), "mujoco_walker": (17, 6), "mujoco_humanoid": (376, 17)}


@pytest.mark.parametrize("name", IDS)
def test_every_task_starts_quietly(name, capfd):
    spec = probe_env(lambda: make_mujoco_env(name, MujocoOptions()))
    sizes = (*spec.observation_space.shape, *spec.action_space.shape)
    assert sizes == SIZES.get(name, sizes) and spec.can_draw
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())


def test_ant_trains_stops_on_ctrl_c_and_resumes():
    with Program("sf_examples.train_mujoco", env="mujoco_ant", experiment_summaries_interval=0.1) as program:
        wait_until(lambda: any(b"perf/_fps" in file.read_bytes() for file in RUN.glob(".summary/0/*")))
        os.killpg(program.process.pid, signal.SIGINT)
        assert program.wait() == 130 and "Warning" not in program.output
    stopped_at = checkpoints()[-1]["env_steps"]
    assert run_command("train", train_for_env_steps=stopped_at + 1) == 0
    assert checkpoints()[-1]["env_steps"] == stopped_at + 2048


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="OSMesa is not installed")
@pytest.mark.parametrize("env", ["mujoco_pendulum", "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv"])
def test_video_needs_no_display(env, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    assert run_command("train", env=env, train_for_env_steps=1) == 0
    status, output = run_program("sf_examples.enjoy_mujoco", "--save_video", max_num_episodes=1)
    assert status == 0 and "Warning" not in output and "Traceback" not in output, output
    _, first, *_ = imageio_ffmpeg.read_frames(str(RUN / "replay.mp4"))
    assert np.frombuffer(first, np.uint8).max() > 100


def test_without_opengl_it_says_what_to_install(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(opengl, "TRIAL", "raise SystemExit(1)")
    with pytest.raises(UsageError, match="apt install libosmesa6"):
        make_mujoco_env("mujoco_ant", MujocoOptions(), "rgb_array_list")
