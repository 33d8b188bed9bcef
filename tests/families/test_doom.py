import ctypes.util
import functools
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
import vizdoom
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from running import average_reward, checkpoints, run_command

from sf_core import UsageError
from sf_core.settings.loading import load_settings
from sf_envs.doom import make_doom_env
from sf_envs.doom.scenarios import SCENARIOS
from sf_envs.doom.settings import DoomOptions

MULTIPLAYER_WADS = {"cig.wad", "cig_with_unknown.wad", "multi_deathmatch.wad", "multi_duel.wad"}
POSITION = ("POSITION_X", "POSITION_Y", "ANGLE")
NEEDS_OPENAL = pytest.mark.skipif(not ctypes.util.find_library("openal"), reason="OpenAL is not installed")

make = functools.partial(make_doom_env, options=DoomOptions())


def play(env, choose, seed=0):
    env.reset(seed=seed)
    steps, done = [], False
    while not done:
        steps.append(env.step(choose()))
        done = any(steps[-1][2:4])
    return steps


def test_every_single_player_wad_has_a_scenario():
    shipped = {path.name for path in Path(vizdoom.scenarios_path).glob("*.wad")}
    assert shipped - MULTIPLAYER_WADS <= {scenario.wad for scenario in SCENARIOS.values()}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[NEEDS_OPENAL] * ("sound" in s.senses)) for n, s in SCENARIOS.items() if s.agents == 1],
)
def test_a_scenario_runs_and_writes_nothing(name, stand_in_wads):
    with make(name) as env:
        first, _ = env.reset(seed=0)
        env.action_space.seed(0)
        observations = [first, *(env.step(env.action_space.sample())[0] for _ in range(3))]
    assert all(obs in env.observation_space for obs in observations)
    assert (first["obs"] if isinstance(first, dict) else first).std() > 5
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("name", "key"),
    [pytest.param("doom_basic_audio", "sound", marks=NEEDS_OPENAL), ("doom_basic_notifications", "words")],
)
def test_the_cue_that_the_screen_lacks_is_observed(name, key):
    with make(name) as env:
        cues = [sum(step[0][key] for step in play(env, lambda: 0, seed)) for seed in range(4)]
    assert all(cue.any() for cue in cues) and len({cue.tobytes() for cue in cues}) > 1


def test_playing_by_ear_is_refused_where_it_would_be_silent(monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(UsageError, match="libopenal1"):
        make("doom_basic_audio")


def test_basic_rewards_by_hand():
    with make("doom_basic") as env:
        steps = play(env, lambda: 0)
    # Standing still costs 1 a frame, scaled by 0.01, until the time-out at 300 frames.
    assert [step[1] for step in steps] == pytest.approx([-0.04] * 75)
    _, _, terminated, truncated, info = steps[-1]
    assert info["true_objective"] == pytest.approx(-3) and truncated and not terminated


def test_a_time_out_gives_the_frame_that_a_longer_episode_has_there():
    def turning(**options):
        with make_doom_env("doom_health_gathering", DoomOptions(**options)) as env:
            return play(env, lambda: 1)

    # The limit is 42 frames, so the last step is cut to 2 of its 4.
    cut = turning(timelimit=0.02)
    whole = turning(env_frameskip=2)
    assert [step[1] for step in cut] == pytest.approx([0.04] * 10 + [0.02])
    assert cut[-1][2:4] == (False, True) and whole[-1][2:4] == (True, False)
    assert (cut[-1][0] == whole[20][0]).all() and (cut[-1][0] != cut[-2][0]).any()


def test_medkits_are_rewarded_but_left_out_of_the_true_objective():
    random = np.random.default_rng(0)
    with make("doom_health_gathering") as env:
        assert env.action_space == spaces.Discrete(5)
        steps = play(env, lambda: random.choice([1, 3, 3, 3]))
    rewards = np.array([step[1] for step in steps])
    medkits = (rewards > 1).sum()
    assert medkits > 0
    assert steps[-1][4]["true_objective"] == pytest.approx(rewards.sum() - medkits)
    assert steps[-1][4]["true_objective"] == pytest.approx(0.04 * len(steps), abs=0.04)


def test_each_choice_presses_its_button():
    with make("doom_deadly_corridor") as env:
        env.reset(seed=0)
        env.step((2, 0, 1, 1))
        pressed = zip(env.game.get_available_buttons(), env.game.get_last_action(), strict=True)
        assert [button.name for button, down in pressed if down] == ["TURN_RIGHT", "MOVE_LEFT", "ATTACK"]


def test_a_seed_repeats_an_episode():
    with make("doom_health_gathering_supreme") as env:
        first, again, other = (np.stack([step[0] for step in play(env, lambda: 1, seed)[:20]]) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("name", ["doom_health_gathering_supreme", "doom_defend_the_center"])
def test_the_video_shows_the_agents_own_episode_frame_by_frame(name):
    with make(name, render_mode="rgb_array_list") as env:
        env.action_space.seed(0)
        for seed in (0, None):
            env.reset(seed=seed)
            assert len(env.render()) == 1
            while not any((step := env.step(env.action_space.sample()))[2:4]):
                frames, seen = env.render(), step[0].transpose(1, 2, 0)
                assert [frame.shape for frame in frames] == [(384, 512, 3)] * 4
                assert [*map(env.game.read, POSITION)] == [*map(env.spectator.engine.read, POSITION)]
            assert env.spectator.engine.is_episode_finished()
            assert (
                np.abs(
                    cv2.resize(frames[-1], (16, 9), interpolation=cv2.INTER_AREA)
                    - cv2.resize(seen, (16, 9), interpolation=cv2.INTER_AREA).astype(int)
                ).mean()
                < 8
            )


def test_the_video_shows_the_agents_own_view_once_a_wrapper_has_changed_the_game(capsys):
    def is_own_view(frame, env):
        own = env.game.get_state().screen_buffer
        return (frame == cv2.resize(own, (512, 384), interpolation=cv2.INTER_NEAREST)).all()

    with make("doom_defend_the_center", render_mode="rgb_array_list") as env:
        env.game.set_doom_skill(1)
        env.reset(seed=0)
        env.step((1, 0))
        assert not is_own_view(env.render()[-1], env)
        env.game.send_game_command("summon cacodemon")
        for _ in range(3):
            env.step((1, 0))
        frames = env.render()
        assert len(frames) == 12 and is_own_view(frames[-1], env)
        env.reset()
        env.step((1, 0))
        assert not is_own_view(env.render()[-1], env)


def test_gymnasium_makes_a_scenario_with_a_presets_view():
    with gym.make("sf_envs.doom:doom_basic", preset="fast", senses=["depth"], render_mode="rgb_array") as env:
        check_env(env.unwrapped, skip_render_check=True)
        obs, _ = env.reset(seed=0)
        assert obs["obs"].shape == (3, 48, 64) and env.render().shape == (384, 512, 3)
    with gym.make("sf_envs.doom:doom", scenario=Path(vizdoom.scenarios_path, "take_cover.cfg")) as env:
        assert env.unwrapped.get_action_meanings() == ["NOOP", "MOVE_LEFT", "MOVE_RIGHT"]
    with pytest.raises(UsageError, match="Did you mean --res_w"):
        gym.make("sf_envs.doom:doom_basic", resw=64)


@pytest.mark.timeout(720)  # three times as long as any other test, and the limit is there to catch hangs alone
def test_the_fast_preset_learns_plays_and_resumes_without_being_named_again(capsys):
    flags = {"train_for_env_steps": 180_000, "serial_mode": True, "learner_threads": 1, "seed": 1}
    assert run_command("train", env="doom_basic", preset="fast", **flags) == 0
    assert "--preset" not in capsys.readouterr().out
    assert run_command("train", serial_mode=True, train_for_env_steps=184_000) == 0
    assert run_command("enjoy", max_num_episodes=20, seed=0) == 0
    assert average_reward(capsys.readouterr().out) > 0.5  # random play scores about -1.5, and the best 0.8
    assert run_command("train", preset="", serial_mode=True) == 2
    assert "--preset cannot change" in capsys.readouterr().err


@pytest.mark.parametrize(("env", "explores"), [("doom_my_way_home", True), ("doom_health_gathering_supreme", False)])
def test_the_fast_preset_rewards_novelty_where_the_reward_is_rare(env, explores, capsys):
    flags = {"num_envs_per_worker": 2, "batch_size": 32, "train_for_env_steps": 1, "serial_mode": True}
    assert run_command("train", env=env, preset="fast", **flags) == 0
    assert ("rewarded for novelty" in capsys.readouterr().out) == explores


@pytest.mark.parametrize(
    ("env", "preset", "gamma", "balance"),
    [
        ("doom_health_gathering_supreme", "", 0.95, 0.3),
        ("doom_defend_the_center", "", 0.95, 0.3),
        ("doom_deadly_corridor", "", 0.99, 0),
        ("doom_deadly_corridor", "basic", 0.99, 0),
        ("doom_deadly_corridor", "fast", 0.95, 0.3),
        ("doom_battle", "", 0.99, 0),
    ],
)
def test_a_scenario_has_the_horizon_that_suits_it(env, preset, gamma, balance):
    flags = load_settings({"env": env, "preset": preset}).config.flat()
    assert flags["gamma"] == gamma
    assert flags["balance_loss_coeff"] == balance
    assert flags["final_gamma"] == (0.99 if balance else None)


def test_the_default_model_is_the_reference_model_under_sample_factorys_names(capsys):
    flags = {"num_envs_per_worker": 2, "batch_size": 32, "train_for_env_steps": 1, "serial_mode": True}
    assert run_command("train", env="doom_health_gathering_supreme", **flags) == 0
    assert "--preset=fast" in capsys.readouterr().out
    (saved,) = checkpoints()
    shapes = {name: list(tensor.shape) for name, tensor in saved["model"].items() if "bias" not in name}
    statistics = "obs_normalizer.running_mean_std.running_mean_std.obs"
    assert shapes == {
        f"{statistics}.running_mean": [3, 72, 128],
        f"{statistics}.running_var": [3, 72, 128],
        f"{statistics}.count": [1],
        "returns_normalizer.running_mean": [1],
        "returns_normalizer.running_var": [1],
        "returns_normalizer.count": [1],
        "encoder.basic_encoder.enc.conv_head.0.weight": [32, 3, 8, 8],
        "encoder.basic_encoder.enc.conv_head.2.weight": [64, 32, 4, 4],
        "encoder.basic_encoder.enc.conv_head.4.weight": [128, 64, 3, 3],
        "encoder.basic_encoder.enc.mlp_layers.0.weight": [512, 2304],
        "core.core.weight_ih_l0": [1536, 512],
        "core.core.weight_hh_l0": [1536, 512],
        "critic_linear.weight": [1, 512],
        "action_parameterization.distribution_linear.weight": [5, 512],
    }
    assert all(tensor.is_contiguous() and tensor.dtype != torch.bfloat16 for tensor in saved["model"].values())
