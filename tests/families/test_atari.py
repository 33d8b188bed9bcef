from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from running import RUN, average_reward, checkpoints, run_command

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_envs.atari import GAMES, AtariOptions, make_atari_env

ale_py = pytest.importorskip("ale_py")

SMALL = {"num_workers": 2, "num_envs_per_worker": 1, "rollout": 8, "batch_size": 8, "train_for_env_steps": 64}


def test_the_57_games_have_their_roms():
    assert len(GAMES) == 57 and set(GAMES.values()) <= set(ale_py.roms.get_all_rom_ids())
    assert {"atari_montezuma", "atari_mspacman", "atari_upndown", "atari_asteroid"} <= set(GAMES)


def test_frames_and_rewards_match_gymnasiums_own_preprocessing():
    ours = make_atari_env("atari_pong", AtariOptions())
    plain = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=0)
    ours.reset(seed=0)
    plain.reset(seed=0)
    plain.unwrapped.ale.restoreState(ours.ale.cloneState(include_rng=True))
    screens, total = [], 0
    for action in np.random.default_rng(0).integers(6, size=150):
        stack, reward, *_ = ours.step(action)
        screen, plain_reward, *_ = plain.step(action)
        screens.append(screen)
        total += reward
        assert reward == plain_reward
        np.testing.assert_array_equal(stack[-len(screens[-4:]) :], screens[-4:])
    assert total < 0


def test_a_seed_repeats_a_game():
    env = make_atari_env("atari_mspacman", AtariOptions(env_framestack=1))
    endings = []
    for seed in (1, 1, 2):
        env.reset(seed=seed)
        endings.append([env.step(step // 7 % 9)[0] for step in range(150)][-1].tobytes())
    assert endings[0] == endings[1] != endings[2]


def test_the_score_is_the_whole_games_while_learning_stops_at_each_life():
    def make_env():
        return make_atari_env("atari_spaceinvaders", AtariOptions())

    spec, random = probe_env(make_env), np.random.default_rng(0)
    envs, out = EnvBatch(spec, 1), StepOutputs.allocate(spec, 1)
    envs.add(make_env, EnvContext())
    rewards, ends, finished = [], 0, []
    while not finished:
        finished = envs.step(spec.actions.sample(random, None, 1), out)
        rewards.append(out.rewards[0])
        ends += out.terminated[0]
    assert finished == [(0, {"reward": sum(rewards), "len": 4 * len(rewards)})]
    assert ends == 3 and min(filter(None, rewards)) >= 5  # three lives; an invader is worth 5 points or more


@pytest.mark.parametrize(
    ("env", "line"), [("atari_breakout", "4 channels first"), ("ALE/Breakout-v5", "210x160 image")]
)
def test_our_name_and_ales_own_both_train_on_two_workers(env, line, capsys):
    assert run_command("train", env=env, **SMALL) == 0
    assert line in capsys.readouterr().out and checkpoints()


def test_the_fast_preset_is_offered_and_a_resume_keeps_its_model(capsys):
    assert run_command("train", env="atari_pong", **SMALL, experiment="plain") == 0
    assert "start a run with --preset=fast" in capsys.readouterr().out
    for flags in ({"env": "atari_pong", "preset": "fast", **SMALL}, {"train_for_env_steps": 256}):
        assert run_command("train", **flags) == 0
        assert "convnet_impala" in (output := capsys.readouterr().out) and "--preset=fast" not in output


def test_an_agent_is_recorded_at_game_speed_with_its_raw_score(capsys):
    assert run_command("train", env="atari_spaceinvaders", **SMALL, seed=1, deterministic=True) == 0
    assert run_command("enjoy", save_video=True, max_num_episodes=1, video_frames=20, seed=0) == 0
    score = average_reward(capsys.readouterr().out)
    assert score >= 5 and score % 5 == 0
    metadata = next(imageio_ffmpeg.read_frames(str(RUN / "replay.mp4")))
    assert (metadata["fps"], metadata["size"]) == (60, (480, 630))
    assert list(Path().iterdir()) == [Path("train_dir")]
