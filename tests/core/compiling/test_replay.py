"""Replayed functions and policies, against the same code run eagerly."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from random_models import observed_buffers, random_model
from running import RUN, train_quickly
from toy_envs import Strict

import sf_core
from sf_core.compiling.replay import Replay
from sf_core.evaluation.inference import Inference


def test_a_replay_follows_views_and_writes_in_place_and_skips_what_is_not_returned():
    x, calls, unused = torch.zeros(2, 3), torch.zeros(()), []

    def function():
        calls.add_(1), unused.append(x + 1)
        doubled = x * 2
        doubled[:, 1].add_(10)
        return doubled.T.clamp(1, 13), x.sort(1, descending=True)

    replay = Replay().bind(function)
    for count in (2, 3):
        x.copy_(torch.tensor([[1.0, 2, 3], [0, -5, 6]]))
        clamped, (values, places) = replay()
        assert clamped.tolist() == [[2, 1], [13, 1], [6, 12]] and calls == count and unused[0].max() == 1
        assert values.tolist() == [[3, 2, 1], [6, 0, -5]] and places.tolist() == [[2, 1, 0], [2, 0, 1]]


@pytest.mark.parametrize(("seed", "core"), list(enumerate([None, "gru", "lstm", "attention"] * 8)))
def test_a_replayed_model_decides_as_the_eager_one_at_any_batch_size_and_after_new_weights(seed, core):
    model = random_model(random.Random(seed), core).for_acting()
    inference = Inference(model, model.act)
    for rows in (1, 5, 7, 2100):
        for group in model.spec.groups:
            model.normalizers[group.key].update(0.1 * torch.randn(50, *group.shape))
        model.network.policy_head.linear.weight.mul_(-1.1)
        buffers = observed_buffers(model.spec, 1, rows, seed)
        obs = {key: array[0] for key, array in buffers[0].obs.items()}
        state = np.random.default_rng(seed).random((rows, model.state_size), np.float32)
        others = state, np.arange(rows) % 3 == 1, buffers.noise(0)[0]
        expected = model.act({key: torch.tensor(array) for key, array in obs.items()}, *map(torch.tensor, others))
        for actual, tensor in zip(inference(obs, *others), expected, strict=True):
            np.testing.assert_allclose(actual, tensor, rtol=1e-3, atol=1e-3)


def test_a_large_batch_gives_what_its_parts_give():
    train_quickly("Pendulum-v1", 256, encoder_mlp_layers=(64, 64))
    policy = sf_core.load_policy(RUN)
    obs = np.random.default_rng(0).normal(size=(6200, 3))
    expected = np.concatenate([policy.features(part) for part in np.split(obs, 100)])
    for rows in (1024, 1025, 2048, 3500, 4096, 6200):
        np.testing.assert_allclose(policy.features(obs[:rows]), expected[:rows], atol=1e-5)


def test_a_policy_that_has_acted_can_be_copied_and_shared_between_threads():
    train_quickly("Pendulum-v1", 256)
    policy = sf_core.load_policy(RUN)
    observations = np.random.default_rng(0).normal(size=(300, 3))
    expected = [policy.act(obs, deterministic=True)[0] for obs in observations]
    assert np.std(expected) > 0
    for other in (copy.deepcopy(policy), cloudpickle.loads(cloudpickle.dumps(policy)), policy):
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda obs, other=other: other.act(obs, deterministic=True)[0], observations))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (3, 8, 8), np.uint8)])
def test_a_policy_may_be_loaded_in_inference_mode(space):
    train_quickly(lambda: Strict(space, spaces.Discrete(2)), 1)
    with torch.inference_mode():
        value = sf_core.load_policy(RUN).value(obs := space.sample())
    assert value == pytest.approx(sf_core.load_policy(RUN).value(obs), abs=1e-5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_each_call_and_each_piece_of_a_batch_draws_new_noise(env):
    train_quickly(env, 256)
    policy = sf_core.load_policy(RUN, seed=0)
    obs = np.zeros((8192, *policy.observation_space.shape))
    first, second = (policy.act(obs)[0].ravel() for _ in range(2))
    for one, other in ((first, second), (first[:4096], first[4096:])):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.15
    if env == "CartPole-v1":
        assert first.mean() == pytest.approx(policy.action_probabilities(obs[0])[1], abs=0.04)
