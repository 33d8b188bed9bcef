"""Compiled acting, against PyTorch's outputs and the distributions' known moments."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from random_models import CPU, SIZES, observed_buffers, random_model

from sf_core.compiling.compiler import EAGER
from sf_core.compiling.xla import Xla
from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import Position


def acted(compiler, model, width, seed=0, prepare=lambda buffers: None):
    """The rows of a buffer of three steps, after acting at the first two."""
    buffers = observed_buffers(model.spec, 3, width, seed, model.state_size)
    prepare(buffers)
    actor = Actor(model, buffers, CPU, compiler=compiler)
    actor.version = 7
    for step in (0, 1):
        actor.act([Position(0, step)])
    return {name: array.copy() for name, array in buffers[0].flat().items()}


def model_with_outputs(actions, outputs, **observations):
    """A policy whose head gives these outputs, whatever it sees."""
    spec = EnvSpec(spaces.Dict({"obs": spaces.Box(-1, 1, (2,)), **observations}), actions)
    model = ActorCritic(spec, ModelConfig(encoder_mlp_layers=(4,), adaptive_stddev=True))
    model.network.policy_head.linear.load_state_dict({"weight": torch.zeros(len(outputs), 4), "bias": outputs})
    return model


@pytest.mark.parametrize(("seed", "core"), enumerate([None, None, None, "gru", "lstm", "attention"]))
def test_the_outputs_are_pytorchs(seed, core):
    rng = random.Random(seed)
    model, width = random_model(rng, core), rng.choice(SIZES)
    for group in model.spec.groups:
        model.normalizers[group.key].update(0.3 * torch.randn(50, *group.shape))  # narrow, so that some are clipped
    actual, expected = (acted(each, model, width) for each in (Xla(), EAGER))
    assert actual["values"][1].any() and not actual["values"][2].any()
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)


def test_choices_follow_their_probabilities_and_never_a_masked_one():
    logits = torch.tensor([0.1, 0.2, 0.7, 0.25, 0.75]).log()
    model = model_with_outputs(spaces.MultiDiscrete([3, 2]), logits, action_mask=spaces.MultiBinary(5))

    def mask(buffers):
        buffers[0].obs["action_mask"][:] = True
        buffers[0].obs["action_mask"][:, 20_000:, 2] = False

    free, masked = np.split(acted(Xla(), model, 40_000, prepare=mask)["actions"][1].astype(int), 2)
    shares = np.bincount(2 * free[:, 0] + free[:, 1]) / len(free)
    np.testing.assert_allclose(shares, np.outer([0.1, 0.2, 0.7], [0.25, 0.75]).ravel(), atol=0.012)
    np.testing.assert_allclose(np.bincount(masked[:, 0]) / len(masked), [1 / 3, 2 / 3], atol=0.012)


def test_gaussian_actions_are_normal_and_independent():
    model = model_with_outputs(spaces.Box(-1, 1, (2,)), torch.tensor([1.0, -2.0, np.log(0.5), np.log(3.0)]))
    scores = (acted(Xla(), model, 40_001)["actions"][1] - [1, -2]) / [0.5, 3]
    for quantile, share in [(-2, 0.0228), (-1, 0.1587), (0, 0.5), (0.5, 0.6915), (3, 0.9987)]:
        np.testing.assert_allclose((scores < quantile).mean(0), share, atol=4 * np.sqrt(share * (1 - share) / 40_000))
    neighbours = np.hstack([scores[1:], scores[:-1]])
    np.testing.assert_allclose(np.corrcoef(neighbours.T), np.eye(4), atol=0.02)


def test_the_seed_decides_the_actions():
    model = model_with_outputs(spaces.Discrete(4), torch.zeros(4))
    first, again, other = (acted(Xla(), model, 4000, seed)["actions"][1] for seed in (5, 5, 6))
    assert (first == again).all()
    assert (first == other).mean() == pytest.approx(0.25, abs=0.03)


def test_it_acts_only_for_its_own_agents_that_are_not_idle():
    def share(buffers):
        buffers.mixed = True
        buffers[0].policy_ids[1, ::3], buffers[0].idle[1, ::4] = 1, True

    model = random_model(random.Random(0))
    actual, expected = (acted(each, model, 150, prepare=share) for each in (Xla(), EAGER))
    assert (actual["policy_versions"][1] == 7).sum() == 75
    for name in ("policy_versions", "values", "action_parameters"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=2e-5)
