"""What is learned does not depend on the units of rewards and observations, and one outlier does not spoil it."""

import functools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from running import SMALL_SAC, checkpoints
from torch.testing import assert_close

import sf_core
from sf_core.learning.rewards import RewardStatistics
from sf_core.models.normalizers import Normalizer, PixelNormalizer, ReturnsNormalizer, squashed
from sf_core.results import score_text

QUICK = {"serial_mode": True, "compile": "off", "quiet": True, "seed": 1}
PPO = {"rollout": 32, "batch_size": 128, "num_batches_per_epoch": 2, "num_epochs": 4, "gamma": 0.5}
SAC = SMALL_SAC | {"updates_per_step": 0.5, "gamma": 0.5}
POINTS = np.random.default_rng(0).normal(size=(2000, 2))


def best_action(points):
    return np.tanh(points[..., :1] - points[..., 1:])


class Target(gym.Env):
    """Shows two normal numbers, and pays 1 less the distance from their best action, in the given units."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, reward_unit=1.0, obs_unit=1.0, shift=0.0, outlier=0.0):
        self.reward_unit, self.obs_unit, self.shift, self.outlier = reward_unit, obs_unit, shift, outlier
        self.is_first, self.steps = sf_core.env_context().env_index == 0, 0

    def shown(self, points):
        return ((points + self.shift) * self.obs_unit).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.normal(size=2)
        return self.shown(self.point), {}

    def step(self, action):
        reward = self.reward_unit * (1 - abs(action - best_action(self.point)).item())
        self.steps += 1
        obs = self.reset()[0]
        if self.outlier and self.is_first and self.steps == 42:
            obs, reward = obs * self.outlier, reward * self.outlier
        return obs, reward, False, self.steps % 5 == 0, {}


def recorded(units, steps):
    """The best actions, as one batch of `collect`."""
    env = Target(**units)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(steps):
        action = best_action(env.point).astype(np.float32)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated, next_obs))
        obs = env.reset()[0] if truncated else next_obs
    columns = (np.array(column)[:, None] for column in zip(*rows, strict=True))
    fields = dict(zip(["obs", "actions", "rewards", "terminated", "truncated", "next_obs"], columns, strict=True))
    unused = np.zeros((steps, 1), np.float32)
    return [sf_core.Transitions(**fields, log_probs=unused, values=unused)]


def trained(method, share=1.0, **units):
    env, flags = functools.partial(Target, **units), QUICK | {"experiment": "run", "restart_behavior": "overwrite"}
    if method == "cloning":
        del flags["serial_mode"], flags["quiet"]
        return sf_core.clone(env, recorded(units, int(1000 * share)), batch_size=32, clone_epochs=5, **flags).run_dir
    steps, own = {"PPO": (4096, PPO), "SAC": (640, SAC)}[method]
    return sf_core.train(env, train_for_env_steps=int(steps * share), **flags | own).run_dir


def score(method, **units):
    """The mean reward in the original units."""
    policy = sf_core.load_policy(trained(method, **units))
    actions, _ = policy.act(Target(**units).shown(POINTS), deterministic=True)
    return 1 - abs(actions - best_action(POINTS)).mean()


@pytest.mark.parametrize(("method", "seed"), [("PPO", 0), ("SAC", 1), ("cloning", 2)])
def test_the_score_does_not_depend_on_units_or_on_one_outlier(method, seed):
    random = np.random.default_rng(seed)
    of_random_play = 1 - abs(random.uniform(-1, 1, (len(POINTS), 1)) - best_action(POINTS)).mean()
    unscaled = score(method)
    assert unscaled > 0.8 > 0.4 > of_random_play
    reward_unit, obs_unit = 10 ** random.uniform(-6, 6, 2)
    for units in (
        {"reward_unit": 1e-6, "obs_unit": 1e6},
        {"reward_unit": 1e6, "obs_unit": 1e-6},
        {"reward_unit": reward_unit, "obs_unit": obs_unit, "shift": 1000.0},
        {"outlier": 1e12},
    ):
        assert score(method, **units) == pytest.approx(unscaled, abs=0.1 * (unscaled - of_random_play)), units


@pytest.mark.parametrize("method", ["PPO", "SAC", "cloning"])
def test_units_that_are_powers_of_two_give_the_same_weights(method):
    weights = []
    for power in (0, 20, -20):
        run = trained(method, 0.25, reward_unit=2.0**power, obs_unit=2.0**-power)
        weights.append({name: each for name, each in checkpoints(run=run)[-1]["model"].items() if "izer" not in name})
    assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=0)


class Offers(gym.Env):
    """Shows 0, but on one step in 100 an offer of 10 or 12. The larger must be taken, and the smaller refused."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random.random()
        self.size = 0 if draw > 0.01 else 10 if draw > 0.005 else 12
        return np.float32([self.size]), {}

    def step(self, action):
        reward = bool(self.size) * (1.0 if action == (self.size == 12) else -1.0)
        return np.zeros(1, np.float32), reward, True, False, {}


def test_rare_observations_that_differ_are_told_apart():
    policy = sf_core.load_policy(sf_core.train(Offers, train_for_env_steps=200_000, seed=2).run_dir)
    assert policy.act([[10.0], [12.0]], deterministic=True)[0].tolist() == [0, 1]


def test_squashing_keeps_the_order_and_bounds_every_float():
    values = torch.tensor([-3.0, 10, 10 * math.e, -10 * math.e, 3e38])
    expected = [-3, 10, 10 + 10 * math.log(2), -10 - 10 * math.log(2), 54.69]
    assert squashed(values, 10.0).tolist() == pytest.approx(expected, abs=0.01)
    assert (squashed(torch.logspace(-30, 38, 500), 10.0).diff() > 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_statistics_are_numpys_in_any_units_and_leave_out_an_outlier(seed):
    random = np.random.default_rng(seed)
    units = 10 ** random.uniform(-12, 12, 3)
    batches = [(units * random.normal([0, 1000, -5], 1, (size, 3))).astype("f") for size in (3000, 16, 500)]
    usual = np.concatenate(batches).astype(np.float64)
    spoiled = batches[seed % 3]
    spoiled[random.integers(len(spoiled))] = 3e38
    normalizer = Normalizer((3,), running=True, relative=True)
    for batch in batches:
        normalizer.update(torch.from_numpy(batch))
    standardized = normalizer(torch.from_numpy(usual).float())
    np.testing.assert_allclose(standardized, (usual - usual.mean(0)) / usual.std(0), atol=0.02)


def test_a_value_that_has_never_varied_is_read_as_zero():
    normalizer = Normalizer((2,), running=True, relative=True)
    normalizer.update(torch.tensor([[7.0, 1], [7, 2], [7, 3]]))
    assert normalizer(torch.tensor([[1e9, 4]])).tolist() == [[0, 2]]


def test_the_colours_of_a_rare_pixel_stay_apart():
    normalizer, images = PixelNormalizer((1, 1, 1), running=True, relative=True), torch.zeros(10_000, 1, 1, 1).byte()
    images[5] = 100  # So the deviation is 1.
    normalizer.update(images)
    colours = torch.tensor([5, 10, 61, 214]).byte().view(4, 1, 1, 1)
    assert normalizer(colours).flatten().tolist() == pytest.approx([5, 10, 12, 18], abs=0.02)


def test_a_rare_large_return_is_learned_whole():
    normalizer, returns = ReturnsNormalizer(running=True, relative=True), torch.zeros(10_000, 1)
    returns[0] = 5000
    normalizer.update(returns)
    assert normalizer(returns).max() == pytest.approx(100, rel=1e-3)
    assert_close(normalizer.invert(normalizer(returns)), returns, atol=0.01, rtol=0)


def test_one_huge_reward_is_an_outlier_and_one_that_keeps_coming_is_not():
    statistics = RewardStatistics()
    statistics.update(torch.tensor([0.0, -2, 2, 0]))
    assert (statistics.size, statistics.size_per_step, statistics.limit) == (2, math.sqrt(2), 20)
    statistics.update(torch.tensor([1e9]))
    assert statistics.limit == 40
    statistics.update(torch.full((30,), 1e9))
    assert statistics.limit == 1e10


@pytest.mark.parametrize(
    ("value", "text"), [(0.0, "0.00"), (-1234.567, "-1234.57"), (0.1, "0.10"), (-0.0567, "-0.057"), (5e-6, "0.0000050")]
)
def test_a_tiny_score_is_shown_with_its_digits(value, text):
    assert score_text(value) == text
