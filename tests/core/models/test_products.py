"""The quick linear layers and convolutions against PyTorch's own, in float64."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn import functional
from torch.testing import assert_close

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.learning.weights import SharedWeights
from sf_core.models import devices, products
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import RolloutBuffers

PRECISIONS = [torch.float32, *[torch.bfloat16] * devices.cpu_has_native_bfloat16()]


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch):
    monkeypatch.setattr(products, "LEAST_WORK", 0)


def assert_like_plain(ours, plain, tensors, **options):
    """Compare the results and the gradients, and then the results with a packed weight, before and after it changes."""
    doubles = [each.double().requires_grad_() for each in tensors]
    expected = plain(*doubles, **options)
    direction = torch.randn_like(expected)
    result = ours(*(each.requires_grad_() for each in tensors), **options)
    assert_close(result, expected.float(), atol=1e-4, rtol=1e-5)
    gradients = [each.float() for each in torch.autograd.grad(expected, doubles, direction)]
    assert_close(list(torch.autograd.grad(result, tensors, direction.float())), gradients, atol=2e-4, rtol=1e-5)

    x, weight, bias = (each.detach() for each in tensors)
    products.keep_packed([weight])
    for rows in (x, x[:1], x):
        assert_close(ours(rows, weight, bias, **options), plain(rows, weight, bias, **options), atol=1e-4, rtol=1e-5)
        weight.normal_()


@pytest.mark.parametrize("seed", range(12))
def test_a_linear_layer(seed):
    torch.manual_seed(seed)
    steps, rows, inputs, outputs = random.Random(seed).choices([1, 2, 7, 40], k=4)
    x = torch.randn(inputs, steps, rows).permute(1, 2, 0) if seed % 2 else torch.randn(rows, inputs)
    assert_like_plain(products.linear, functional.linear, [x, torch.randn(outputs, inputs), torch.randn(outputs)])


@pytest.mark.parametrize("seed", range(16))
def test_a_convolution(seed):
    torch.manual_seed(seed)
    choice = random.Random(seed).choice
    channels, width, padding = choice([1, 3, 16]), choice([8, 12, 15]), choice([0, 0, 1])
    kernel, stride = choice([(8, 4), (4, 2), (3, 2), (2, 2), (3, 1)])
    images = torch.randn(3, 11, width, channels).permute(0, 3, 1, 2)
    tensors = [images, torch.randn(5, kernel, kernel, channels).permute(0, 3, 1, 2), torch.randn(5)]
    assert_like_plain(products.conv2d, functional.conv2d, tensors, stride=(stride, stride), padding=(padding, padding))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rnn_type", ["gru", "lstm", "attention"])
def test_an_actor_plays_each_new_version_of_the_weights(rnn_type, precision):
    spec = EnvSpec(spaces.Box(0, 255, (3, 44, 52), np.uint8), spaces.Discrete(5))
    config = ModelConfig(use_rnn=True, rnn_type=rnn_type, rnn_size=16, obs_scale=255.0, policy_head_gain=1.0)
    learner = ActorCritic(spec, config)
    buffers = RolloutBuffers(spec, learner.state_size, rollout=2, width=4, groups=1, per_group=1)
    rows = buffers[0]
    rows.obs["obs"][:] = np.random.default_rng(0).integers(256, size=rows.obs["obs"].shape)
    actor = Actor(ActorCritic(spec, config, precision), buffers, devices.CPU)
    weights = SharedWeights(learner)
    for version in range(2):
        learner = ActorCritic(spec, config)
        learner.normalizers["obs"].update(torch.from_numpy(rows.obs["obs"]).flatten(0, 1))
        weights.publish(learner, version)
        actor.version = weights.refresh(actor.model, actor.version)
        for step in range(2):
            actor.act([Position(0, step)])
        starts = torch.zeros(2, 4, dtype=torch.bool)
        expected = learner({"obs": torch.from_numpy(rows.obs["obs"][:2])}, torch.zeros(4, learner.state_size), starts)
        error = (torch.from_numpy(rows.states[2]) - expected.state).norm() / expected.state.norm()
        assert error < (1e-5 if precision is torch.float32 else 0.02)
