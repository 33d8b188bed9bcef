"""Envs whose right answer is known, trained with no wrapper: episode ends, spaces and masks."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from running import RUN, average_reward, checkpoints, curve, run_command, train_quickly
from toy_envs import Detour, Masked, Steady, Strict

import sf_core

# A reward that never changes would switch the intrinsic reward on, and the critic would learn that too.
VALUES = {"learning_rate": 3e-3, "lr_schedule": "linear_decay", "intrinsic_reward": "off"}
# A wide Gaussian is best aimed past the optimum, at the nearer bound. The default rate takes 40,000 steps to narrow it.
NARROWING = {"learning_rate": 1e-2, "lr_schedule": "linear_decay"}


def trained_policy(env, steps, **flags):
    return sf_core.load_policy(train_quickly(env, steps, **flags).run_dir)


@pytest.mark.parametrize(
    ("truncates", "flags", "value"),
    [
        (True, {}, 10),
        (True, {"reward_scale": 0.5}, 5),
        # The mean over the five steps of the discounted rewards that are left.
        (False, {"gae_lambda": 1, "rollout": 64}, 2.63),
        (True, {"gae_lambda": 1, "rollout": 64, "value_bootstrap": False}, 2.63),
    ],
)
def test_truncation_bootstraps_and_termination_does_not(truncates, flags, value):
    policy = trained_policy(lambda: Steady(truncates=truncates), 12_000, gamma=0.9, **VALUES | flags)
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(value, rel=0.06)


@pytest.mark.parametrize("use_rnn", [False, True])
def test_truncation_bootstraps_from_the_final_observation(use_rnn):
    policy = trained_policy(Detour, 6000, gamma=0.8, use_rnn=use_rnn, rnn_size=8, **VALUES)
    after_a = policy.act(0)[1]  # the memory that B is reached with
    assert [policy.value(0), policy.value(1)] == pytest.approx([0.8 * policy.value(1, after_a), 1], abs=0.05)
    assert policy.value(0) > 0.6


def test_a_start_is_respected_in_observations_and_actions():
    class Echo(gym.Env):
        observation_space = action_space = spaces.Discrete(3, start=-1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.shown = int(self.np_random.integers(-1, 2))
            return self.shown, {}

        def step(self, action):
            assert action in self.action_space
            return self.shown, float(action == self.shown), True, False, {}

    policy = trained_policy(Echo, 3000)
    assert [policy.act(shown, deterministic=True)[0] for shown in (-1, 0, 1)] == [-1, 0, 1]
    assert sf_core.main(["enjoy"], env=Echo) == 0


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Blackjack-v1", "'1': one-hot vector of 11"),
        ("FrozenLake-v1", "'obs': one-hot vector of 16"),
        ("Taxi", "one of 6, masked by action_mask in the info"),
    ],
)
def test_gymnasiums_discrete_envs_need_no_wrapper(name, line, capsys):
    assert train_quickly(name, 512).env_steps == 512
    assert line in capsys.readouterr().out
    assert run_command("enjoy", max_num_episodes=2) == 0


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("keys", [(0, 1), ("button", "dial")])
def test_mixed_actions_arrive_in_their_structure(keys, adaptive, capsys):
    parts = [spaces.Discrete(4), spaces.Box(0, 50, (1,))]
    actions = spaces.Tuple(parts) if keys == (0, 1) else spaces.Dict(dict(zip(keys, parts, strict=True)))

    def make_env():
        return Strict(spaces.Discrete(1), actions, lambda act: (act[keys[0]] == 2) - abs(act[keys[1]][0] - 40) / 25)

    flags = {"adaptive_stddev": True} if adaptive else NARROWING
    action, _ = trained_policy(make_env, 5000, **flags).act(0, deterministic=True)
    assert action[keys[0]] == 2 and action[keys[1]][0] == pytest.approx(40, abs=3)
    assert sf_core.main(["enjoy", "--eval_deterministic"], env=make_env) == 0
    assert average_reward(capsys.readouterr().out) > 0.85


def test_a_box_is_kept_to_and_its_best_action_found():
    policy = trained_policy(
        lambda: Strict(spaces.Discrete(1), spaces.Box(10, 20, (1,)), lambda action: -((action[0] - 17) ** 2)),
        6000,
        **NARROWING,
    )
    assert policy.act(0, deterministic=True)[0] == pytest.approx([17], abs=0.3)


@pytest.mark.parametrize(
    ("shape", "line"),
    [
        ((7, 7, 3), "7x7 image, 3 channels last -> two 3x3 convolutions"),
        ((16, 16, 3), "16x16 image, 3 channels last -> two 3x3 convolutions"),
        ((96, 96, 3), "96x96 image, 3 channels last -> convnet_simple"),
        ((84, 84), "84x84 image, 1 channel -> convnet_simple"),
        ((4, 84, 84), "84x84 image, 4 channels first -> convnet_simple"),
    ],
)
def test_images_of_any_layout_are_learned_from(shape, line, capsys):
    left = np.zeros(shape, np.uint8)
    left[:, : shape[1] // 2] = 200
    pictures = [left, 200 - left]

    class Side(gym.Env):
        observation_space, action_space = spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.side = self.np_random.integers(2)
            return pictures[self.side], {}

        def step(self, action):
            return pictures[0], float(action == self.side), True, False, {}

    policy = trained_policy(Side, 512, batch_size=32, rollout=4, decorrelate_envs_on_one_worker=False)
    assert line in capsys.readouterr().out
    assert [policy.act(picture, deterministic=True)[0] for picture in pictures] == [0, 1]


@pytest.mark.parametrize(("where", "use_rnn", "inference"), [("obs", False, "worker"), ("info", True, "inline")])
def test_masks_hold_on_every_path(where, use_rnn, inference, device_flag, capsys):
    run = {"env": "toy_envs:Masked-v0", "env_kwargs": {"where": where}, "device": device_flag}
    flags = {"use_rnn": use_rnn, "rnn_size": 16, "inference": inference, "serial_mode": False, "learning_rate": 3e-3}
    flags |= {"preset": "basic"}  # which ends near 4 on every seed
    result = train_quickly(steps=20_000, eval_every_env_steps=10_000, learner_threads=1, **run, **flags)
    for command, deterministic in [("enjoy", False), ("enjoy", True), ("eval", False)]:
        capsys.readouterr()
        assert run_command(command, **run, max_num_episodes=50, eval_deterministic=deterministic, seed=0) == 0
        assert average_reward(capsys.readouterr().out) > 3.3  # of 4; random legal play gets 1.6

    policy, env = sf_core.load_policy(result.run_dir), Masked(where)
    for seed in range(50):
        obs, info = env.reset(seed=seed)
        assert env.mask[policy.act(obs, **info)[0]]
    if where == "info":
        with pytest.raises(sf_core.UsageError, match="trained with masks"):
            policy.act(obs)


def test_the_loss_uses_the_masked_distribution():
    """With one legal action there is nothing to learn: no entropy, no divergence and no change to the actor."""
    only_one = spaces.Dict(
        x=spaces.Box(0, 1), action_mask=spaces.Box(np.int8([0, 1, 0]), np.int8([0, 1, 0]), dtype=np.int8)
    )
    train_quickly(lambda: Strict(only_one, spaces.Discrete(3), lambda action: np.random.random()), 1024)
    assert curve("train/entropy") == curve("train/kl_divergence") == curve("train/ratio_mean") == [0] * 4
    assert not checkpoints()[-1]["model"]["action_parameterization.distribution_linear.bias"].any()


def test_a_mask_that_allows_nothing_mid_episode_is_named():
    with pytest.raises(sf_core.RunError, match="allows no action, yet the episode is not over") as failure:
        train_quickly(lambda: Masked(stuck_at=2), 1000)
    assert "Traceback" not in str(failure.value)


def test_scores_are_raw_whatever_the_scale(capsys):
    flags = {"reward_scale": 0.01, "reward_clip": 0.001, "save_best_after": 0}
    assert train_quickly("toy_envs:Steady-v0", 2048, env_kwargs={"pay": 7}, **flags).mean_reward == 35
    assert "| reward 35.00 |" in capsys.readouterr().out and set(curve("reward/reward")) == {35}
    assert [path.name[-18:] for path in RUN.glob("checkpoint_p0/best_*")] == ["_reward_35.000.pth"]
    assert run_command("enjoy", env="toy_envs:Steady-v0") == 0
    assert average_reward(capsys.readouterr().out) == 35
