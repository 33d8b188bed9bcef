"""The update in C, against the same update in PyTorch."""

import copy
import dataclasses
import random

import pytest
import torch
from random_mlps import CPU, disturb, played_buffers, random_model

from sf_core.config.sections import BatchConfig, ExplorationConfig, LossConfig, OptimizerConfig
from sf_core.learning.algorithm import NonFiniteUpdate
from sf_core.learning.batcher import Batcher
from sf_core.learning.ppo import PPO, PPOConfig
from sf_core.native import ppo
from sf_core.native.ppo import NativePPO

pytestmark = pytest.mark.usefixtures("every_native_version")


def random_config(rng, **batching):
    rollout, each, minibatches = rng.choice([1, 2, 5, 8]), rng.choice([7, 8, 13, 16, 33]), rng.randint(1, 3)
    batching = {
        "rollout": rollout,
        "recurrence": rng.choice([1, rollout]),
        "batch_size": rollout * each,
        "num_batches_per_epoch": minibatches,
        "num_epochs": rng.randint(1, 3),
        "shuffle_minibatches": rng.random() < 0.7,
        "recompute_values": rng.random() < 0.5,
    } | batching
    loss = LossConfig(
        gamma=0.9,
        final_gamma=rng.choice([None, 0.99]),
        gae_lambda=rng.choice([0.0, 0.8, 1.0]),
        advantage_floor=rng.choice([1e-7, 5.0]),
        reward_sign=rng.random() < 0.2,
        reward_scale=rng.choice([1.0, 0.3]),
        reward_clip=rng.choice([1000.0, 0.8]),
        value_bootstrap=rng.random() < 0.7,
        ppo_clip_ratio=rng.choice([0.02, 0.2]),
        ppo_clip_value=rng.choice([0.03, 1.0]),
        exploration_loss_coeff=rng.choice([0.0, 0.1]),
        kl_loss_coeff=rng.choice([0.0, 0.3]),
    )
    optimizer = OptimizerConfig(
        lr_schedule=rng.choice(["constant", "linear_decay", "kl_adaptive_minibatch", "kl_adaptive_epoch"]),
        lr_adaptive_max=2e-3,
        adam_eps=1e-3,  # with less, a gradient that is only rounding error would move its weight by a whole step
        max_grad_norm=rng.choice([0.0, 0.1, 100.0]),
    )
    return PPOConfig(BatchConfig(**batching), loss, optimizer, env_step_budget=3000)


def both_learners(seed, exploration=None, **batching):
    """A PyTorch learner, a native one with the same weights, and a function that plays a batch for them."""
    rng = random.Random(seed)
    model, config = random_model(rng), random_config(rng, **batching)
    config = dataclasses.replace(config, exploration=exploration or config.exploration)
    reference, native = (kind(copy.deepcopy(model), config, CPU, seed) for kind in (PPO, NativePPO))

    def play():
        older, size = copy.deepcopy(reference.model), config.batching.trajectories
        disturb(older, 0.003)
        batcher = Batcher(played_buffers(older, config.batching.rollout, size, rng.getrandbits(32)), size, CPU)
        batcher.add(0)
        return batcher.take()[0]

    return reference, native, play


def assert_same_state(native, reference):
    torch.testing.assert_close(native.model.state_dict(), reference.model.state_dict(), rtol=1e-4, atol=2e-5)
    moments = [learner.optimizer.state_dict()["state"] for learner in (native, reference)]
    torch.testing.assert_close(*moments, rtol=2e-3, atol=5e-5)
    assert (native.train_step, native.env_steps) == (reference.train_step, reference.env_steps)


@pytest.mark.parametrize("seed", range(30))
def test_the_gradient_is_autograds(seed):
    reference, native, play = both_learners(seed, num_epochs=1, num_batches_per_epoch=1)
    batch = play()
    for learner in (reference, native):
        learner.set_hyperparameters({"adam_beta1": 0.0, "max_grad_norm": 0.0})  # the first moment is the gradient
        learner.learn(copy.deepcopy(batch))
    for index, _ in enumerate(reference.model.parameters()):
        actual, expected = (learner.optimizer.state_of(index)["exp_avg"] for learner in (native, reference))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(expected.abs().max()) + 2e-6)


@pytest.mark.parametrize("seed", range(100, 130))
def test_whole_updates_are_pytorchs(seed):
    reference, native, play = both_learners(seed)
    for _ in range(2):
        batch = play()
        expected, actual = (learner.learn(copy.deepcopy(batch)) for learner in (reference, native))
        assert actual == pytest.approx(expected, rel=2e-3, abs=2e-5)
        assert_same_state(native, reference)


@pytest.mark.parametrize("seed", range(100, 106))
def test_the_entropy_floor_and_the_intrinsic_reward_are_pytorchs(seed):
    exploration = ExplorationConfig(1.0, 10**6, intrinsic_reward="on", intrinsic_reward_coeff=2.0)
    reference, native, play = both_learners(seed, exploration, num_epochs=1)
    for _ in range(2):
        batch = play()
        expected, actual = (learner.learn(copy.deepcopy(batch)) for learner in (reference, native))
        assert actual == pytest.approx(expected, rel=2e-3, abs=2e-5) and expected["intrinsic_reward"] > 0


def test_a_minibatch_with_no_valid_sample_is_learned_from_as_in_pytorch():
    reference, native, play = both_learners(1, num_batches_per_epoch=3, shuffle_minibatches=False)
    batch = play()
    batch.trajectories.valid[:, : batch.trajectories.valid.shape[1] // 2] = False
    expected, actual = (learner.learn(copy.deepcopy(batch)) for learner in (reference, native))
    assert actual == pytest.approx(expected, rel=2e-3, abs=2e-5)
    assert_same_state(native, reference)


def test_new_hyperparameters_and_loaded_weights_take_effect():
    reference, native, play = both_learners(2)
    reference.learn(play())
    native.model.load_state_dict(reference.model.state_dict())
    native.optimizer.load_moments(reference.optimizer.state_dict()["state"])
    native.learn(batch := play())
    native.model.load_state_dict(reference.model.state_dict())
    native.optimizer.load_moments(reference.optimizer.state_dict()["state"])
    native.train_step, native.env_steps = reference.train_step, reference.env_steps
    for learner in (reference, native):
        learner.set_hyperparameters({"gamma": 0.5, "learning_rate": 3e-4, "value_loss_coeff": 2.0})
        learner.set_lr(3e-4)
        learner.learn(copy.deepcopy(batch))
    assert_same_state(native, reference)


@pytest.mark.parametrize("seed", range(4))
def test_an_update_in_several_calls_is_the_same_update(seed, monkeypatch):
    _, whole, play = both_learners(seed, num_epochs=3, num_batches_per_epoch=3)
    monkeypatch.setattr(ppo, "MOST_STEPS_PER_CALL", 2)
    _, divided, _ = both_learners(seed, num_epochs=3, num_batches_per_epoch=3)
    batch = play()
    assert whole.learn(copy.deepcopy(batch)) == divided.learn(batch)
    torch.testing.assert_close(divided.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_long_update_can_be_cut_short():
    _, native, play = both_learners(0, num_epochs=10**9)
    assert native.learn(play(), out_of_time=lambda: True)["grad_norm"] > 0
    assert 0 < native.train_step <= ppo.MOST_STEPS_PER_CALL


def test_a_step_that_is_not_finite_changes_no_weight():
    _, native, play = both_learners(3, num_batches_per_epoch=1)
    batch, before = play(), copy.deepcopy(list(native.model.parameters()))
    batch.trajectories.action_parameters[:] = torch.nan
    with pytest.raises(NonFiniteUpdate, match="policy_loss"):
        native.learn(batch)
    torch.testing.assert_close(list(native.model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: {"rewards": rows.rewards.double()},
        lambda rows: {"values": rows.values.T.contiguous().T},
        lambda rows: {"actions": rows.actions[:-1]},
        lambda rows: {"action_parameters": rows.action_parameters.transpose(0, 1).contiguous().transpose(0, 1)},
        lambda rows: {"obs": {key: tensor[:-1] for key, tensor in rows.obs.items()}},
        lambda rows: {"obs": {key: tensor.half() for key, tensor in rows.obs.items()}},
        lambda rows: {"valid": rows.valid[:, :-1]},
    ],
)
def test_c_gets_no_pointer_to_an_array_of_another_shape_type_or_layout(spoil):
    _, native, play = both_learners(0, rollout=4, recurrence=1, batch_size=16)
    batch = play()
    native.update(batch)
    rows = dataclasses.replace(batch.trajectories, **spoil(batch.trajectories))
    with pytest.raises(ValueError, match="shape"):
        native.update(dataclasses.replace(batch, trajectories=rows))


def test_a_final_observation_outside_the_batch_is_refused():
    _, native, play = both_learners(0, rollout=8, recurrence=1, batch_size=64)
    batch = play()
    batch.final_steps[0] = 8
    with pytest.raises(ValueError, match="invalid entry"):
        native.update(batch)
