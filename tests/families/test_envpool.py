import numpy as np
import pytest
from running import average_reward, checkpoints, run_command, train_quickly

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import env_factory
from sf_envs.atari.settings import AtariOptions


def test_cartpole_is_learned_on_a_pool_and_played_on_gymnasiums_env(capsys):
    train_quickly("CartPole-v1", 40_000, envpool=True, env_agents=16, rollout=32)
    assert "of 16 copies" in capsys.readouterr().out
    assert run_command("enjoy", seed=0, max_num_episodes=5) == 0
    assert average_reward(capsys.readouterr().out) > 100  # random play scores 22


def test_a_pooled_atari_game_is_scored_whole_and_learned_from_life_by_life():
    make_env = env_factory("atari_spaceinvaders", AtariOptions(envpool=True, env_agents=2))
    spec = probe_env(make_env)
    envs, out = EnvBatch(spec, 1), StepOutputs.allocate(spec, 2)
    envs.add(make_env, EnvContext(seed=1))
    random, ends, points, steps, episodes = np.random.default_rng(0), 0, 0, 0, {}
    while 0 not in episodes:
        episodes = dict(envs.step(spec.actions.sample(random, None, 2), out))
        ends, points, steps = ends + out.terminated[0], points + out.rewards[0], steps + 1
    envs.close()
    assert ends == 3 and episodes[0] == {"reward": points, "len": 4 * steps} and points % 5 == 0 < points


def test_sample_factorys_recipe_for_pools_trains_in_a_worker():
    flags = {"preset": "sample_factory", "envpool": True, "env_agents": 4, "batch_size": 128, "serial_mode": False}
    assert run_command("train", env="mujoco_ant", train_for_env_steps=1, **flags) == 0
    assert checkpoints()[0]["model"]["encoder.encoders.obs.mlp_head.0.weight"].shape == (128, 27)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env": "toy_envs:Recall-v0", "envpool": True}, "EnvPool has no"),
        ({"env": "atari_pong", "env_agents": 2}, "Add"),
    ],
)
def test_what_a_pool_cannot_do_is_refused(flags, message, capsys):
    assert run_command("train", serial_mode=True, **flags) == 2
    assert message in capsys.readouterr().err
