"""Vector envs and batched torch envs, through the one sampler."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from running import average_reward, checkpoints, curve, run_command, train_quickly
from toy_envs import Counter, Detour, Masked, Recall, Steady

import sf_core
from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env

MODES = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)


def vector(make_env, mode, count=4, kind=SyncVectorEnv):
    return lambda: kind([make_env] * count, autoreset_mode=mode)


def transitions(make_env, count, steps):
    """For each slot, what would be learned from: (observation, reward, terminated, final observation if truncated)."""
    spec = probe_env(make_env)
    envs = EnvBatch(spec, count)
    for index in range(count):
        envs.add(make_env, EnvContext(seed=10 + index * spec.num_agents))
    obs, seen = envs.first.obs["obs"], [[] for _ in range(envs.width)]
    for _ in range(steps):
        out = StepOutputs.allocate(spec, envs.width)
        envs.step(np.full((envs.width, 1), 2, np.float32), out)
        for slot in out.valid.nonzero()[0]:
            final = out.final_obs["obs"][slot].tolist() if out.truncated[slot] else None
            seen[slot].append((obs[slot].tolist(), out.rewards[slot], out.terminated[slot], final))
        obs = out.obs["obs"]
    return seen


@MODES
def test_a_vector_env_gives_the_transitions_of_single_envs(mode):
    steps = 12 if mode is AutoresetMode.NEXT_STEP else 9  # three episodes
    singles = transitions(Counter, 4, 9)
    assert singles[1][2] == ([11, 2], 1, False, [11, 3])
    assert transitions(vector(Counter, mode, 2), 2, steps) == singles


@MODES
def test_lengths_and_returns_are_exact_and_the_reset_step_is_not_learned_from(mode):
    result = train_quickly(vector(lambda: Steady(3, truncates=False), mode), 3000, gamma=1, gae_lambda=1)
    for tag in ("reward/reward", "len/len", "policy_stats/avg_steps"):
        assert set(curve(f"{tag}_min")) == set(curve(f"{tag}_max")) == {3}
    assert set(curve("train/valids_fraction")) == {0.75 if mode is AutoresetMode.NEXT_STEP else 1}
    assert checkpoints()[-1]["model"]["returns_normalizer.count"] == result.env_steps


@MODES
def test_truncation_bootstraps_from_the_final_observation(mode):
    result = train_quickly(vector(Detour, mode), 4000, gamma=0.8, learning_rate=3e-3, lr_schedule="linear_decay")
    policy = sf_core.load_policy(result.run_dir)
    assert [policy.value(0), policy.value(1)] == pytest.approx([0.8, 1], abs=0.05)


@MODES
@pytest.mark.parametrize("where", ["obs", "info"])
def test_masks_hold(mode, where):
    assert train_quickly(vector(lambda: Masked(where), mode), 1000).env_steps >= 1000  # an illegal action raises


def test_memory_restarts_after_the_reset_step():
    flags = {"use_rnn": True, "rnn_size": 16, "learning_rate": 3e-3}
    result = train_quickly(vector(Recall, AutoresetMode.NEXT_STEP, 16), 12_000, **flags)
    assert result.mean_reward > 0.9
    policy = sf_core.load_policy(result.run_dir)
    for cue in (0, 1):
        state = None
        for obs in ([2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]):
            action, state = policy.act(obs, state, deterministic=True)
        assert action == cue


def test_a_vector_env_may_have_processes_of_its_own():
    make_env = vector(lambda: gym.make("CartPole-v1"), AutoresetMode.NEXT_STEP, 2, AsyncVectorEnv)
    assert train_quickly(make_env, 512, serial_mode=False, num_envs_per_worker=1, num_workers=1).mean_reward > 8


def test_a_flag_trains_on_the_native_vector_env_and_plays_a_single_one(capsys):
    assert run_command("train", env="CartPole-v1", env_agents=64, train_for_env_steps=40_000, seed=0) == 0
    assert "1 worker x 1 env of 64 copies" in capsys.readouterr().out
    assert run_command("eval", max_num_episodes=70, eval_deterministic=True) == 0
    output = capsys.readouterr().out
    assert average_reward(output) > 100 and "(70 episodes" in output
    assert run_command("enjoy", save_video=True, max_num_episodes=1, video_frames=3, max_num_frames=3) == 0


class TorchTargets:
    """Batched, in tensors, and no Gymnasium class. The best action is the observation; episodes are cut at 2 steps."""

    num_envs = 16
    single_observation_space = spaces.Dict(target=spaces.Box(-1, 1, (1,)))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, device, gives_final):
        self.device, self.gives_final, self.steps = device, gives_final, 0

    def reset(self, seed=None):
        self.target = torch.rand(16, 1, device=self.device) * 2 - 1
        return {"target": self.target}, {}

    def step(self, actions):
        assert actions.device == self.target.device and actions.shape == (16, 1)
        rewards, self.steps = -(actions - self.target).abs()[:, 0], self.steps + 1
        cut = torch.full((16,), self.steps % 2 == 0, device=self.device)
        info = {"final_obs": {"target": self.target}} if self.gives_final else {}
        return self.reset()[0], rewards, torch.zeros_like(cut), cut, info | {"true_objective": torch.arange(16)}


@pytest.mark.parametrize("gives_final", [True, False])
def test_a_batched_env_gets_and_gives_tensors(device, gives_final, capsys):
    result = train_quickly(
        lambda: TorchTargets(device, gives_final),
        8000,
        gamma=0.5,
        num_envs_per_worker=1,
        learning_rate=1e-2,
        lr_schedule="linear_decay",
    )
    assert capsys.readouterr().err.count("without giving info['final_obs']") == (not gives_final)
    assert [curve(f"policy_stats/avg_true_objective{end}")[-1] for end in ("_min", "_max")] == [0, 15]
    policy = sf_core.load_policy(result.run_dir)
    actions = [policy.act({"target": torch.tensor([target])}, deterministic=True)[0][0] for target in (-0.5, 0.5)]
    assert actions == pytest.approx([-0.5, 0.5], abs=0.15)
