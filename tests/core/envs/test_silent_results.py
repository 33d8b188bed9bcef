"""What would change a result without a word is put right, refused, or named in a warning."""

import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from running import RUN, checkpoints, run_command, train_quickly
from torch import nn
from torch.testing import assert_close
from toy_envs import Recall, Steady, Strict

import sf_core

BIT, LEVEL = spaces.Discrete(2), spaces.Box(0, 1, (1,))


def with_actions(*keys):
    return lambda: Strict(BIT, spaces.Tuple([BIT, spaces.Dict([(key, BIT) for key in keys])]))


def test_action_keys_that_changed_places_are_refused_wherever_the_agent_is_used(capsys):
    train_quickly(with_actions("move", "jump"), 1)
    swapped, order = with_actions("jump", "move"), "order 0, 1/move, 1/jump, and this env has 0, 1/jump, 1/move"
    assert sf_core.main(["enjoy"], env=swapped) == 2 and order in capsys.readouterr().err
    for use in (
        lambda: train_quickly(swapped, 1000, experiment=RUN.name, next_stage=True),
        lambda: train_quickly(swapped, 1, warm_start=RUN, experiment="warm"),
        lambda: train_quickly(
            with_actions("move", "jump"), 1, eval_env=swapped, eval_every_env_steps=1, experiment="e"
        ),
        lambda: sf_core.load_policy(RUN, action_space=swapped().action_space),
    ):
        with pytest.raises(sf_core.UsageError, match=order):
            use()


@pytest.mark.parametrize(
    ("observed", "actions", "warns"),
    [(BIT, LEVEL, False), (BIT, spaces.Box(0, 9, (1,)), True), (spaces.Discrete(2, start=5), LEVEL, True)],
)
def test_spaces_of_the_same_size_with_another_meaning_get_a_warning(observed, actions, warns, capsys):
    train_quickly(lambda: Strict(BIT, LEVEL), 1)
    assert sf_core.main(["enjoy", "--max_num_episodes=1"], env=lambda: Strict(observed, actions)) == 0
    assert capsys.readouterr().err.count("may mean other things") == warns


def encoder_of(*layers):
    class Encoder(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.layers = nn.ModuleDict(OrderedDict((name, make()) for name, make in layers))

        def forward(self, obs):
            return torch.cat([self.layers[name](obs["obs"]) for name in sorted(self.layers)], 1)

    return Encoder


def test_the_optimisers_moments_follow_their_layers_names():
    layers = [(name, lambda: nn.Linear(2, 2)) for name in "ab"]
    train_quickly(Recall, 256, encoder=encoder_of(*layers))
    shutil.copytree(RUN, reordered := RUN.with_name("reordered"))
    train_quickly(Recall, 512, encoder=encoder_of(*layers))
    train_quickly(Recall, 512, encoder=encoder_of(*layers[::-1]), experiment="reordered")
    assert_close(checkpoints(run=reordered)[-1]["model"], checkpoints()[-1]["model"])


@pytest.mark.parametrize("in_eval_mode", [True, False])
def test_a_frozen_batch_norm_keeps_its_statistics_or_is_warned_of(in_eval_mode, capsys):
    frozen = "frozen", lambda: nn.BatchNorm1d(2).requires_grad_(False).train(not in_eval_mode)
    train_quickly(Recall, 512, encoder=encoder_of(frozen, ("free", lambda: nn.BatchNorm1d(2))))
    saved = checkpoints()[-1]["model"]
    assert saved["actor_encoder.layers.free.num_batches_tracked"] > 0
    assert (saved["actor_encoder.layers.frozen.running_var"].tolist() == [1, 1]) == in_eval_mode
    assert ("frozen batch normalisation" in capsys.readouterr().err) != in_eval_mode


def test_state_that_could_not_be_saved_is_refused_before_training():
    class Noted(nn.Identity):
        def get_extra_state(self):
            return {"seen": 1}

    with pytest.raises(sf_core.UsageError, match=r"dict as layers\.noted\._extra_state"):
        train_quickly(Recall, 1, encoder=encoder_of(("noted", Noted)))


def test_act_refuses_what_it_would_answer_with_nonsense():
    space = spaces.Dict(image=spaces.Box(0, 255, (2,), np.uint8), speed=LEVEL)
    train_quickly(lambda: Strict(space, BIT), 1, use_rnn=True, rnn_type="gru", rnn_size=8)
    policy, good = sf_core.load_policy(RUN), {"image": np.array([3, 200], np.uint8), "speed": [0.5]}
    action, state = policy.act(good, deterministic=True)
    _, from_floats = policy.act(good | {"image": [3.0, 200.0]}, state.numpy(), deterministic=True)
    assert_close(from_floats, policy.act(good, state, deterministic=True)[1])
    for arguments, message in [
        ([(good, {})], "obs, info = env.reset"),
        ([(good, 0.0, False, False, {})], "all that reset or step returned"),
        ([good | {"image": [0.1, 0.8]}], "its space says uint8"),
        ([good | {"image": [3, 300]}], "its space says uint8"),
        ([good | {"speed": [np.nan]}], "NaN"),
        ([good | {"speed": ["0.5"]}], "must be numbers"),
        ([good | {"speed": [[1], [2, 3]]}], "must be numbers"),
        ([np.zeros(3)], "lacks 'image'"),
        ([good, True], "state is True"),
        ([good, (action, state)], "act returned last"),
        ([good, state.repeat(2, 1)], r"shape \(2, 10\)"),
    ]:
        for method in (policy.act, policy.value):
            with pytest.raises(sf_core.UsageError, match=message):
                method(*arguments)


def test_a_run_whose_folder_is_deleted_says_so_and_stays_playable(capsys):
    train_quickly(Steady, 512, nonlinearity="relu", callback=lambda run: run.env_steps == 256 and shutil.rmtree(RUN))
    assert "was deleted or moved" in capsys.readouterr().err and '"relu"' in (RUN / "config.json").read_text()
    assert checkpoints()[-1]["env_steps"] == 512


@pytest.mark.parametrize(
    "flag", ["stats_avg", "max_policy_lag", "learner_threads", "vtrace_c", "obs_scale", "experiment"]
)
def test_a_value_beyond_what_can_be_held_gets_one_line(flag, capsys):
    assert run_command("train", env="CartPole-v1", **{flag: "9" * 300}) == 2
    assert capsys.readouterr().err.count("\n") == 1
