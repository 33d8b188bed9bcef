import os
import shutil
import signal
import subprocess
import time

import imageio_ffmpeg
import numpy as np
import pygame
import pytest
from running import RECALL, RUN, Program, average_reward, run_command, wait_until
from toy_envs import Recall

from sf_core.playback.window import Window

ENV = RECALL["env"]


def read_video(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    return next(reader), [np.frombuffer(frame, np.uint8).mean() for frame in reader]


def test_without_a_display_it_says_so_and_prints_scores(recall_run, device_flag, capsys):
    assert run_command("enjoy", env=ENV, eval_deterministic=True, device=device_flag) == 0
    output = capsys.readouterr().out
    assert "no display" in output and output.count("\nEpisode ") == 10
    assert output.splitlines()[-1] == "Avg episode reward: 1.000, avg true_objective: 1.000"


def test_the_video_is_large_h264_with_every_frame(recall_run):
    assert run_command("enjoy", env=ENV, save_video=True) == 0
    metadata, brightness = read_video(RUN / "replay.mp4")
    assert (metadata["codec"], metadata["fps"], metadata["size"]) == ("h264", 20, (488, 360))
    assert metadata["pix_fmt"].startswith("yuv420p")
    assert brightness == pytest.approx([50, 100, 150, 200] * 10, abs=4)


@pytest.mark.parametrize(("video_frames", "expected"), [(7, 7), (-1, 4)])
def test_the_video_can_be_cut_short(recall_run, video_frames, expected):
    assert run_command("enjoy", env=ENV, save_video=True, video_frames=video_frames, video_name="-my clip", fps=5) == 0
    metadata, brightness = read_video(RUN.absolute() / "-my clip.mp4")
    assert (len(brightness), metadata["fps"]) == (expected, 5)


def test_an_unfinished_episode_is_not_scored(recall_run, capsys):
    assert run_command("enjoy", env=ENV, max_num_frames=10, load_checkpoint_kind="best", no_render=True) == 0
    output = capsys.readouterr().out
    assert output.count("\nEpisode ") == 2 and "/best_" in output


def test_idle_flags_say_so(recall_run, capsys):
    assert run_command("enjoy", env=ENV, num_workers=2, hf_private=True) == 0
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["--hf_private", "--num_workers"]


def test_an_env_that_the_agent_does_not_fit_is_refused(recall_run, capsys):
    assert run_command("enjoy", env="CartPole-v1") == 2
    assert "is an agent for observations Box(-1.0, 1.0, (2,), float32)" in capsys.readouterr().err


def test_an_env_that_cannot_draw_is_played_but_not_recorded(recall_run, monkeypatch, capsys):
    monkeypatch.setitem(Recall.metadata, "render_modes", [])
    assert (run_command("enjoy", env=ENV), run_command("enjoy", env=ENV, save_video=True)) == (0, 2)
    assert all("no rgb_array render mode" in stream for stream in capsys.readouterr())


def test_ctrl_c_keeps_the_video_and_the_scores(recall_run):
    with Program("sf_core", "enjoy", env=ENV, save_video=True, max_num_episodes=10**6) as program:
        wait_until(lambda: "Episode 3:" in program.output)
        os.killpg(program.process.pid, signal.SIGINT)
        assert program.wait() == 130
        assert average_reward(program.output) > 0.5
    assert len(read_video(RUN / "replay.mp4")[1]) // 4 == program.output.count("\nEpisode ") >= 3


@pytest.fixture
def virtual_display(monkeypatch):
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    with subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"], stdout=subprocess.PIPE
    ) as server:
        monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
        monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
        yield
        server.terminate()


def test_with_a_display_it_plays_in_a_window_until_that_is_closed(recall_run, virtual_display, monkeypatch, capsys):
    shown, show = [], Window.show

    def watch(window, frame):
        show(window, frame)
        shown.append((time.monotonic(), pygame.display.get_driver(), pygame.display.get_surface().get_at((9, 9)).r))
        if len(shown) == 46:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(Window, "show", watch)
    assert run_command("enjoy", env=ENV, fps=35) == 0
    times, drivers, brightness = zip(*shown, strict=True)
    assert set(drivers) == {"x11"} and brightness[:6] == (50, 100, 150, 200, 50, 100)
    assert times[-1] - times[0] > 1  # the frames were held to the rate that was asked for
    assert capsys.readouterr().out.count("\nEpisode ") == 11
