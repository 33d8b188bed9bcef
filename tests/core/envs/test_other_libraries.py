"""Conventions that envs bring from other libraries: masks, normalisers, privileged keys, text and resets."""

import contextlib
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from running import RUN, curve, train_quickly
from toy_envs import Strict, Wage
from toy_games import Salaries

import sf_core
from sf_core import RunError, UsageError
from sf_core.envs.batch import EnvBatch
from sf_core.envs.gymnasium_envs import GymnasiumOptions
from sf_core.envs.registry import env_factory


class Stairs(Wage):
    """Action `steps % 2` is forbidden from step `first` on, and taking it is an error."""

    def __init__(self, first=0, how="method", length=7):
        super().__init__(length=length)
        self.first, self.how = first, how
        if how == "method":
            self.action_masks = lambda: np.arange(2) != self.steps % 2

    def step(self, action):
        assert self.steps < self.first or action != self.steps % 2
        *results, _ = super().step(action)
        gives_one = self.how == "info" and self.steps >= self.first
        return *results, {"action_mask": np.arange(2) != self.steps % 2} if gives_one else {}


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        (Stairs, {"env_wrappers": ["TimeLimit(7)"]}),
        (Stairs, {"env_agents": 4}),
        (lambda: gym.vector.SyncVectorEnv([Stairs] * 4, autoreset_mode="SameStep"), {}),
        (lambda: Stairs(1, "info"), {}),
        (lambda: Stairs(5, "info"), {"env_agents": 4}),
    ],
)
def test_a_mask_is_obeyed_however_it_is_given(env, flags):
    assert train_quickly(env, 512, max_restarts=0, **flags).mean_reward == 21
    with pytest.raises(UsageError, match="trained with masks"):
        sf_core.load_policy(RUN).act([0.0])


def test_a_mask_that_comes_too_late_for_the_check_ends_the_run():
    with pytest.raises(RunError, match="gave none at first"):
        train_quickly(lambda: Stairs(100, "info", 200), 8192)


def test_a_turn_based_game_in_parallel_form_is_played_in_turns():
    train_quickly(lambda: turn_based_aec_to_parallel(tictactoe_v3.raw_env()), 512, max_restarts=0)
    assert 2.5 <= curve("score/len_min")[0] <= curve("score/len_max")[0] <= 4.5  # a player's mean moves, in 5 to 9


class Gauge(Wage):
    observation_space = spaces.Box(0, 1000, (1,))

    def reset(self, **arguments):
        return super().reset(**arguments)[0] + 500, {}


def as_in_cleanrl():
    env = wrappers.NormalizeObservation(Gauge(pay=30.0))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def test_normalisers_and_their_clipping_give_way_to_ours_but_not_in_a_released_run():
    ours, kept = (
        env_factory(as_in_cleanrl, GymnasiumOptions(), None, (), each)()
        for each in (["normalize_input", "normalize_returns"], None)
    )
    assert (ours.reset()[0], ours.step(0)[1]) == (pytest.approx(500), pytest.approx(30))
    assert abs(kept.reset()[0]) < 1 and kept.step(0)[1] == 10


class OwnNormalizer(gym.Wrapper):
    mean, var, count = 0.0, 1.0, 0

    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var, self.count = 0.0, 1.0, 0


@pytest.mark.parametrize(
    ("env", "flags", "cause"),
    [
        (lambda: OwnNormalizer(Gauge()), {}, "OwnNormalizer keeps running statistics"),
        (as_in_cleanrl, {"normalize_input": False}, "--normalize_input=True"),
        (lambda: wrappers.TransformReward(wrappers.NormalizeReward(Wage()), np.exp), {}, "Leave both out"),
        (lambda: Wage, {}, r"Call it: Wage\(\)"),
    ],
)
def test_what_cannot_be_replaced_is_refused(env, flags, cause):
    with pytest.raises(UsageError, match=cause):
        train_quickly(env, 256, **flags)


@pytest.mark.parametrize(("key", "algo"), [("critic", "PPO"), ("privileged_state", "PPO"), ("critic", "SAC")])
def test_privileged_keys_are_kept_from_the_actor(key, algo):
    space = spaces.Dict({"policy": spaces.Box(-1, 1, (2,)), key: spaces.Box(-1, 1, (3,))})
    policy = sf_core.load_policy(
        sf_core.train(
            lambda: Strict(space, spaces.Box(-1, 1, (1,)), score=sum),
            algo=algo,
            train_for_env_steps=64,
            serial_mode=True,
            learning_rate=0,
        ).run_dir
    )
    one, other = ({"policy": np.float32([0.5, 0]), key: np.full(3, value, np.float32)} for value in (-1, 1))
    actions = [policy.act(obs, deterministic=True)[0] for obs in (one, other, {"policy": one["policy"]})]
    assert actions[0] == actions[1] == actions[2] and policy.value(one) != policy.value(other)


def test_a_mission_that_varies_is_refused_unless_it_is_left_out_by_name():
    env = "minigrid:MiniGrid-Fetch-5x5-N2-v0"
    with pytest.raises(UsageError, match="'mission' is text that varies"):
        train_quickly(env, 256)
    assert train_quickly(env, 256, obs_keys=["image"], score_episodes=0).env_steps == 256


def test_a_mission_that_varies_is_refused_in_a_warm_start_and_a_clone_too():
    origin = train_quickly("minigrid:MiniGrid-Empty-5x5-v0", 256, score_episodes=0).run_dir
    env = "minigrid:MiniGrid-Fetch-5x5-N2-v0"
    with pytest.raises(UsageError, match="'mission' is text that varies"):
        train_quickly(env, 256, warm_start=origin)
    with pytest.raises(UsageError, match="'mission' is text that varies"):
        sf_core.clone(env, demonstrations="data")
    assert (
        train_quickly(env, 256, warm_start=origin, obs_keys=["direction", "image"], score_episodes=0).env_steps == 256
    )


@pytest.mark.parametrize("varies", [True, False])
def test_a_games_text_is_refused_only_if_it_varies_for_one_agent(varies):
    class Told(Salaries):
        def observation_space(self, agent):
            return spaces.Dict(cue=spaces.Discrete(2), role=spaces.Space(dtype=str))

        def begin(self):
            self.order = str(self.random.integers(2)) * varies

        def observe(self, agent):
            return {"cue": 0, "role": agent + self.order}

    with pytest.raises(UsageError, match="'role' is text that varies") if varies else contextlib.nullcontext():
        assert train_quickly(Told, 256).mean_reward == 8


def test_a_games_mask_that_first_comes_after_reset_is_obeyed():
    class Limited(Salaries):
        def move(self, agent, action):
            self.infos = {each: {"action_mask": np.int8([0, 1])} for each in self.agents}
            self.rewards[agent] = float(self.moves > 1 and action == 1)
            return self.moves == 4

    assert train_quickly(Limited, 256, learning_rate=0).mean_reward == 1.5


def test_a_named_time_limit_replaces_a_shorter_one():
    train_quickly("MountainCar-v0", 2048, env_wrappers=["TimeLimit(260)"], learning_rate=0, score_episodes=2)
    assert curve("score/len") == [260]


class Batched:
    """Four copies that end after `lengths` steps, in turn, and reset only if they are told that they may."""

    num_envs, single_observation_space, single_action_space = 4, spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, lengths, resets):
        self.lengths, self.resets = itertools.cycle(lengths), resets

    def reset(self, seed=None):
        self.left = next(self.lengths)
        return np.zeros((4, 1), np.float32), {}

    def step(self, actions):
        self.left -= 1
        ended = np.full(4, self.left <= 0)
        if ended[0] and self.resets:
            self.reset()
        return np.zeros((4, 1), np.float32), np.ones(4), ended, np.zeros(4, bool), {}


def test_a_batch_that_never_resets_ends_the_run():
    with pytest.raises(RunError, match="does not seem to reset itself"):
        train_quickly(lambda: Batched([9], resets=False), 2048)


@pytest.mark.parametrize("lengths", [[1], [3, 1, 2, *[1] * 40]])
def test_episodes_of_one_step_are_not_taken_for_that(lengths):
    assert train_quickly(lambda: Batched(lengths, resets=True), 4096).env_steps == 4096


def test_a_pooled_humanoid_feels_the_ground_as_gymnasiums_does():
    pool = env_factory("Humanoid-v4", GymnasiumOptions(envpool=True, env_agents=2))()
    pool.reset()
    contact_forces = [pool.step(np.zeros((2, 17)))[0][:, -84:] for _ in range(30)]
    assert np.abs(contact_forces).max() > 100


@pytest.mark.parametrize("felt", [True, False])
def test_a_humanoid_is_played_with_contact_forces_only_if_its_pool_had_them(felt, monkeypatch):
    flags = {"envpool": True, "env_agents": 2, "num_envs_per_worker": 1, "num_epochs": 1, "score_episodes": 0}
    train_quickly("Humanoid-v4", 256, envpool_contact_forces=felt, **flags)
    step, forces = EnvBatch.step, []

    def noting_forces(envs, actions, out):
        finished = step(envs, actions, out)
        forces.append(out.obs["obs"][:, -84:].any())
        return finished

    monkeypatch.setattr(EnvBatch, "step", noting_forces)
    assert sf_core.main(["enjoy", "--max_num_episodes=2", "--seed=1"]) == 0 and len(forces) > 20 and any(forces) == felt
