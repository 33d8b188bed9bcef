"""Compiled updates, against the same updates run eagerly."""

import copy
import dataclasses
import random

import pytest
import torch
from random_models import CPU, disturb, played_buffers, random_model
from running import config_with

from sf_core.compiling.compiler import EAGER
from sf_core.compiling.xla import Xla
from sf_core.learning.algorithm import AlgorithmContext, NonFiniteUpdate
from sf_core.learning.batcher import Batcher
from sf_core.ppo import ppo
from sf_core.ppo.ppo import PPO


def random_config(rng, **flags):
    rollout, each, minibatches = rng.choice([2, 5, 8]), rng.choice([7, 8, 13, 16, 33]), rng.randint(1, 3)
    drawn = {
        "train_for_env_steps": 3000,
        "rollout": rollout,
        "recurrence": rng.choice([1, rollout]),
        "batch_size": rollout * each,
        "num_batches_per_epoch": minibatches,
        "num_epochs": rng.randint(1, 3),
        "shuffle_minibatches": rng.random() < 0.7,
        "recompute_values": rng.random() < 0.5,
        "gamma": 0.9,
        "final_gamma": rng.choice([None, 0.99]),
        "gae_lambda": rng.choice([0.0, 0.8, 1.0]),
        "advantage_floor": rng.choice([1e-7, 5.0]),
        "reward_sign": rng.random() < 0.2,
        "reward_scale": rng.choice([1.0, 0.3]),
        "reward_clip": rng.choice([1000.0, 0.8]),
        "value_bootstrap": rng.random() < 0.7,
        "ppo_clip_ratio": rng.choice([0.02, 0.2]),
        "ppo_clip_value": rng.choice([0.03, 1.0]),
        "exploration_loss_coeff": rng.choice([0.0, 0.1]),
        "kl_loss_coeff": rng.choice([0.0, 0.3]),
        "lr_schedule": rng.choice(["constant", "linear_decay", "kl_adaptive_minibatch", "kl_adaptive_epoch"]),
        "lr_adaptive_max": 2e-3,
        "adam_eps": 1e-3,  # With less, a gradient that is only rounding error would move its weight by a whole step.
        "max_grad_norm": rng.choice([0.0, 0.1, 100.0]),
    }
    return config_with(**drawn | flags)


def both_learners(seed, core=None, **flags):
    """An eager learner, a compiled one with the same weights, and a function that plays a batch for them."""
    rng = random.Random(seed)
    model = random_model(rng, core)
    while "balance_loss_coeff" in flags and model.spec.actions.reals:  # It needs discrete actions.
        model = random_model(rng, core)
    config = random_config(rng, **flags)
    eager, compiled = (
        PPO(copy.deepcopy(model), config, AlgorithmContext(seed=seed, compiler=each)) for each in (EAGER, Xla())
    )

    def play():
        older, size = copy.deepcopy(eager.model), PPO.trajectories_per_batch(config, 1)
        disturb(older, 0.003)
        batcher = Batcher(played_buffers(older, config.batch.rollout, size, rng.getrandbits(32)), size, CPU)
        batcher.add(0)
        return batcher.take()[0]

    return eager, compiled, play


def learn_alike(eager, compiled, batch):
    expected, actual = (learner.learn(copy.deepcopy(batch)).scalars() for learner in (eager, compiled))
    assert actual == pytest.approx(expected, rel=2e-3, abs=2e-5)
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict(), rtol=1e-4, atol=2e-5)
    moments = [learner.optimizer.state_dict()["state"] for learner in (compiled, eager)]
    torch.testing.assert_close(*moments, rtol=2e-3, atol=5e-5)
    assert (compiled.train_step, compiled.env_steps) == (eager.train_step, eager.env_steps)
    return actual


SEQUENCES = {"rollout": 6, "recurrence": 3, "batch_size": 24}
CASES = [
    {},
    {"optimizer": "lamb", "with_vtrace": True},
    {"entropy_floor": 1.0, "entropy_floor_env_steps": 10**6, "intrinsic_reward": "on", "intrinsic_reward_coeff": 2.0},
    {"exploration_loss": "symmetric_kl", "balance_loss_coeff": 0.3, "balance_information": 0.5},
    {"core": "gru", **SEQUENCES},
    {"core": "lstm", "with_vtrace": True, **SEQUENCES, "num_epochs": 1},
    {"core": "attention", **SEQUENCES, "num_epochs": 1},
]


@pytest.mark.parametrize(("seed", "case"), enumerate(CASES))
def test_gradients_and_whole_updates_are_the_eager_ones_and_new_numbers_need_no_compilation(seed, case):
    eager, compiled, play = both_learners(seed, **case)
    # With this the first moment is the last gradient.
    for changes in (
        {"adam_beta1": 0.0, "max_grad_norm": 0.0},
        {"adam_beta1": 0.9},
        {"gamma": 0.5, "value_loss_coeff": 2.0},
    ):
        for learner in (eager, compiled):
            learner.set_hyperparameters(changes)
        learn_alike(eager, compiled, play())
    assert len(compiled.context.compiler.executables) == 1


def test_loaded_weights_empty_minibatches_more_truncations_and_steps_that_are_not_finite():
    eager, compiled, play = both_learners(
        1, **SEQUENCES, num_batches_per_epoch=3, shuffle_minibatches=False, num_epochs=1
    )
    learn_alike(eager, compiled, play())
    disturb(eager.model, 0.01)
    compiled.model.load_state_dict(eager.model.state_dict())
    (batch := play()).trajectories.valid[:2] = False
    batch.trajectories.valid[:3, :8] = False
    learn_alike(eager, compiled, batch)

    before = copy.deepcopy(list(compiled.model.parameters()))
    (batch := play()).trajectories.action_parameters[:] = torch.nan
    for learner in (eager, compiled):
        with pytest.raises(NonFiniteUpdate, match="policy_loss"):
            learner.learn(copy.deepcopy(batch))
    torch.testing.assert_close(list(compiled.model.parameters()), before, rtol=0, atol=0)

    compiled.model.load_state_dict(eager.model.state_dict())
    rows = (batch := play()).trajectories
    rows.truncated[:5], rows.terminated[:5] = True, False
    assert eager.config.rewards.value_bootstrap
    steps, columns = rows.truncated.nonzero().T
    finals = {key: obs[steps, columns] for key, obs in rows.obs.items()}
    learn_alike(eager, compiled, dataclasses.replace(batch, final_obs=finals, final_steps=steps, final_columns=columns))
    assert len(compiled.context.compiler.executables) == 2


def test_a_long_update_takes_several_calls_and_can_be_cut_short(monkeypatch):
    monkeypatch.setattr(ppo, "MOST_EPOCHS_PER_CALL", 1)
    eager, compiled, play = both_learners(
        0, **SEQUENCES, num_batches_per_epoch=3, shuffle_minibatches=False, num_epochs=3
    )
    learn_alike(eager, compiled, play())
    assert compiled.learn(play(), out_of_time=lambda: True).others["grad_norm"] > 0
    assert compiled.train_step == 9 + 3
