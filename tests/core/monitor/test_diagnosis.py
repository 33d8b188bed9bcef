"""Each message of the diagnosis, from an env that causes it, and none from runs that learn."""

import itertools
import re

import gymnasium as gym
import numpy as np
import pytest
from running import RUN
from toy_envs import Steady, Strict

import sf_core

MESSAGES = (
    "No episode has ended",
    "No reward has been found",
    "too large",
    "deterministic too early",
    "explains nothing",
)


class Endless(Steady):
    def step(self, action):
        return super().step(action)[0], float(action), False, False, {}


def declining(score, actions=gym.spaces.Discrete(2)):  # noqa: B008
    """Each step pays a little less than the last, so that the score cannot rise, even by chance."""

    def make_env():
        random, steps = np.random.default_rng(sf_core.env_context().seed), itertools.count()
        return Strict(gym.spaces.Box(0, 1, (2,)), actions, lambda action: score(action, random) - next(steps) / 200)

    return make_env


AIMING = declining(lambda action, _: -abs(action).sum(), gym.spaces.Box(-1, 1, (2,)))


def warnings_of(env, capsys, **flags):
    flags = {"train_for_env_steps": 40_000, "seed": 1, "serial_mode": True, "quiet": True} | flags
    sf_core.train(env, **flags)
    lines = capsys.readouterr().err.splitlines()
    return [(text, "At the end of the run" in line) for line in lines for text in MESSAGES if text in line]


@pytest.mark.parametrize(
    ("env", "flags", "message", "remedy"),
    [
        (Endless, {"num_envs_per_worker": 4}, "No episode has ended", "TimeLimit"),
        (lambda: Steady(pay=0.0), {}, "No reward has been found", "--exploration_loss_coeff"),
        ("MountainCar-v0", {"learning_rate": 0}, "No reward has been found", "every step has paid -1"),
        (AIMING, {"learning_rate": 0.5, "preset": "basic"}, "too large", "Lower --learning_rate"),
        (
            declining(lambda action, _: action),
            {"exploration_loss_coeff": 0, "preset": "basic"},
            "deterministic too early",
            "entropy fell from 0.6",
        ),
        (
            declining(lambda _, random: 2 * random.normal()),
            {"exploration_loss_coeff": 0.3},
            "explains nothing",
            "--use_rnn",
        ),
    ],
    ids=["endless", "zero", "constant", "large", "deterministic", "noise"],
)
def test_a_fault_is_named_once_during_the_run_and_again_at_its_end(env, flags, message, remedy, capsys):
    assert warnings_of(env, capsys, compile="off", score_episodes=0, **flags) == [(message, False), (message, True)]
    assert re.search(f"{message}.*{remedy}", (RUN / "sf_log.txt").read_text())


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: Strict(gym.spaces.Discrete(2), gym.spaces.Discrete(2), float)])
def test_a_run_that_learns_gets_no_message_even_when_it_is_resumed_at_its_best(env, capsys):
    assert warnings_of(env, capsys) == warnings_of(env, capsys, train_for_env_steps=70_000) == []
