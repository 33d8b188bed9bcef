"""With one seed, episode N is the same on any number of envs."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from running import train_quickly

import sf_core


class Dice(gym.Env):
    """Its episodes have random lengths, and its rewards depend on the actions and on every kind of generator."""

    def __init__(self):
        self.observation_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.random()
        return np.float32([self.goal]), {}

    def step(self, action):
        reward = (
            100 * action + random.random() + np.random.normal() + torch.rand(()).item() + self.action_space.sample()
        )
        info = {"episode_extra_stats": {"goal": self.goal}}
        return np.float32([self.goal]), float(reward), self.np_random.random() < 0.2, False, info


def episodes(run, count, workers, envs, seed=5, **arguments):
    return sf_core.evaluate(run, count, seed=seed, num_workers=workers, num_envs_per_worker=envs, **arguments).episodes


@pytest.mark.parametrize("flags", [{}, {"env_agents": 3}])
def test_an_episode_does_not_depend_on_the_envs_or_on_how_many_are_played(flags):
    run = train_quickly(Dice, 256, **flags).run_dir
    alone = episodes(run, 14, 1, 1, env=Dice)
    assert len({each["reward"] for each in alone}) == 14
    assert episodes(run, 14, 2, 6, env=Dice) == alone
    assert episodes(run, 5, 1, 4, env=Dice) == alone[:5]
    assert episodes(run, 5, 1, 4, seed=6, env=Dice) != alone[:5]


def test_two_agents_and_the_enjoy_command_meet_the_same_episodes(capsys):
    first, second = (train_quickly(Dice, 256, seed=seed, experiment=str(seed)).run_dir for seed in (1, 2))
    scored = episodes(first, 6, 2, 2, env=Dice)
    others = episodes(second, 6, 1, 3, env=Dice, deterministic=True)
    assert [each["goal"] for each in scored] == [each["goal"] for each in others] and scored != others
    capsys.readouterr()
    assert sf_core.main(["enjoy", str(first), "--no_render", "--seed=5", "--max_num_episodes=6"], env=Dice) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Episode")]
    assert [line.split()[3] for line in lines] == [f"{each['reward']:.2f}," for each in scored]


def test_a_pool_takes_each_rounds_seed():
    pytest.importorskip("envpool")
    run = train_quickly("CartPole-v1", 256, envpool=True, env_agents=4).run_dir
    assert episodes(run, 12, 1, 4) == episodes(run, 12, 2, 4)


def test_a_copy_that_diverges_is_not_scored_by_its_next_episode_instead():
    class Diverging(Dice):
        def step(self, action):
            observation, reward, *others = super().step(action)
            return observation, np.nan if self.goal > 0.9 and not sf_core.env_context().probing else reward, *others

    run = train_quickly(Dice, 256).run_dir
    with pytest.raises(sf_core.RunError, match="NaN or infinity in one of its copies"):
        episodes(run, 60, 1, 1, env=lambda: gym.vector.SyncVectorEnv([Diverging] * 20))


def test_a_few_episodes_of_a_plain_env_are_played_in_this_process_and_are_the_same(monkeypatch):
    run = train_quickly("CartPole-v1", 256).run_dir
    in_workers = episodes(run, 5, 2, 2)
    monkeypatch.setattr("sf_core.processes.hosts.start_process", lambda *arguments: 1 / 0)
    assert sf_core.evaluate(run, 5, seed=5).episodes == in_workers
    for may_crash in ({"env": lambda: gym.make("CartPole-v1")}, {"env_wrappers": ["RecordEpisodeStatistics"]}):
        with pytest.raises(ZeroDivisionError):
            sf_core.evaluate(run, 5, **may_crash)
