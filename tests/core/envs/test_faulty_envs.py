"""A faulty env is named at start-up, with the fix, and nothing is created."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from made_up_envs import GOOD, env_with
from running import train_quickly

import sf_core


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (env_with(reset=GOOD), r"reset must return \(observation, info\)"),
        (env_with(reset=lambda self: GOOD), "reset takes no seed"),
        (env_with(reset=(np.zeros(3, np.float32), {})), r"shape \(3,\), but its space says \(2,\)"),
        (env_with(step=(np.float32(0), 0.0, False, False, {})), r"shape \(\), but its space says \(2,\)"),
        (env_with(observation_space=spaces.Box(0, 255, (2,), np.uint8)), r"dtype float32, .*astype\(np.uint8\)"),
        (env_with(reset=(None, {})), "from reset is None"),
        (env_with(reset=(GOOD + np.nan, {})), "holds NaN"),
        (env_with(observation_space=spaces.Dict(a=spaces.Box(0, 1)), reset=({"b": 0}, {})), "lacks 'a'"),
        (env_with(step=(GOOD, 0.0, False, {})), "returns 4 values.* Split the old `done`"),
        (env_with(step=(GOOD, None, False, False, {})), "None as reward. Return a float"),
        (env_with(step=(GOOD, "1", False, False, {})), "'1' as reward"),
        (env_with(step=(GOOD, GOOD, False, False, {})), "as reward"),
        (env_with(step=(GOOD, 0.0, None, False, {})), "None as terminated"),
        (env_with(step=(GOOD, 0.0, False, False, None)), "Return a dict"),
        (env_with(action_space=None), "action_space is missing"),
        (env_with(action_space=2), "action_space is a builtins.int"),
    ],
)
@pytest.mark.parametrize("registered", [False, True])
def test_each_fault_gets_one_line(env, message, registered, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", env, max_episode_steps=9))
    with pytest.raises(sf_core.UsageError, match=message) as refusal:
        train_quickly("Mine-v0" if registered else env, 100)
    assert "\n" not in str(refusal.value) and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("env", "message"), [(lambda: None, "returned None"), (gym.make("CartPole-v1"), r"pass `lambda: MyEnv\(\)`")]
)
def test_what_is_not_an_env_factory_is_refused(env, message):
    with pytest.raises(sf_core.UsageError, match=message):
        sf_core.train(env)


def test_one_env_for_every_slot_is_refused():
    env = gym.make("CartPole-v1")
    with pytest.raises(sf_core.UsageError, match="same env twice"):
        sf_core.train(lambda: gym.wrappers.TimeLimit(env, 9), num_workers=1)


def test_a_harmless_dtype_is_converted_with_one_warning(capsys):
    train_quickly(env_with(reset=(np.zeros(2), {}), step=(np.zeros(2), 0, False, False, {})), 100, serial_mode=False)
    assert capsys.readouterr().err.count("has dtype float64, but its space says float32. It is converted.") == 1


def test_a_statistic_that_is_not_a_number_is_named_once(capsys):
    train_quickly(env_with(step=(GOOD, 0, True, False, {"episode_extra_stats": {"level": "hard"}})), 100)
    assert capsys.readouterr().err.count("statistic 'level' is left out") == 1
