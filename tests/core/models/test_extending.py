"""The user's own modules and callbacks, and the examples of them."""

import functools
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from running import RUN, average_reward, checkpoints, curve, train_quickly
from torch import nn
from toy_envs import Counter, Recall, Steady

import sf_core
from sf_examples.extra_head import NextObservationHead

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


def run_example(name):
    """With a seed, so that what it learns is the same every time."""
    with mock.patch.object(sf_core, "train", functools.partial(sf_core.train, seed=1)):
        return runpy.run_module(f"sf_examples.{name}", run_name="__main__")["result"]


@pytest.mark.parametrize(("name", "least"), [("custom_encoder", 70), ("custom_core", 60), ("extra_head", 70)])
def test_the_examples_learn(name, least):
    assert run_example(name).mean_reward > least  # random play gets 22, and no memory at most 45 without velocities


def test_the_statistics_example_draws_its_own_curves():
    run_dir = run_example("episode_statistics").run_dir
    assert (
        curve("policy_stats/avg_arrived", run_dir)[-1] > 0.9
        and curve("policy_stats/avg_distance_max", run_dir)[-1] == 3
    )


def test_the_curriculum_example_logs_changes_the_envs_and_stops():
    result = run_example("curriculum")
    assert sorted(set(curve("curriculum/length", result.run_dir))) == [3, 6, 12, 24]
    assert curve("policy_stats/avg_distance_max", result.run_dir)[-1] == 24
    assert result.env_steps < 200_000 and checkpoints(run=result.run_dir)[-1]["env_steps"] == result.env_steps


def test_the_model_example_has_the_whole_command_line(monkeypatch, capsys):
    train = "train --env=CartPole-v1 --learning_rate=0.01 --train_for_env_steps=50000 --deterministic --seed=1"
    for arguments in (train, "enjoy", "eval --seed=1"):
        monkeypatch.setattr(sys, "argv", ["custom_model", *arguments.split()])
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            run_example("custom_model")
    assert average_reward(capsys.readouterr().out) > 100
    with pytest.raises(sf_core.UsageError, match="trained with a custom model"):
        sf_core.load_policy(RUN)


def test_an_extra_head_is_trained_logged_saved_and_resumed():
    flags = {"extra_head": NextObservationHead, "experiment_summaries_interval": 0.001}
    train_quickly("CartPole-v1", 4096, **flags)
    losses, before = curve("train/extra/prediction"), checkpoints()[-1]
    assert min(losses[-3:]) < losses[0] / 2

    with pytest.raises(sf_core.UsageError, match="trained with a custom extra_head"):
        train_quickly("CartPole-v1", 4352, experiment=RUN.name)
    train_quickly("CartPole-v1", 4352, **flags, learning_rate=0, experiment=RUN.name)
    after = checkpoints()[-1]
    assert after["env_steps"] == 4352
    assert torch.equal(after["model"]["extra_head.predict.weight"], before["model"]["extra_head.predict.weight"])
    assert sf_core.load_policy(RUN).act([0, 0, 0, 0])[0] in (0, 1)  # acting needs no head


def test_an_extra_head_sees_matching_samples_and_shapes_the_encoder():
    class Checker(nn.Module):
        def __init__(self, in_size):
            super().__init__()

        def forward(self, features, samples):
            (seeds, steps), (next_seeds, next_steps) = samples.obs["obs"].T, samples.next_obs["obs"].T
            assert torch.equal(seeds, next_seeds) and torch.equal(next_steps, (steps + 1) % 3)
            assert torch.equal(samples.done, steps == 2) and torch.equal(samples.rewards, samples.actions[:, 0] - 1)
            return {"size": 100 * features.square().mean(-1)}

    flags = {"normalize_input": False, "use_rnn": True, "rnn_type": "gru", "rnn_size": 8}
    train_quickly(Counter, 2048, extra_head=Checker, experiment_summaries_interval=0.001, **flags)
    assert curve("train/extra/size")[-1] < curve("train/extra/size")[0] / 4


class Cell(nn.Module):
    state_size = 16

    def __init__(self, in_size):
        super().__init__()
        self.cell = nn.GRUCell(in_size, 16)

    def forward(self, inputs, state):
        state = self.cell(inputs, state)
        return state, state


class WholeModel(Cell):
    def __init__(self, shapes, action_parameters):
        super().__init__(shapes["obs"][0])
        self.heads = nn.Linear(16, action_parameters + 1)

    def forward(self, obs, state):
        features, state = super().forward(obs["obs"], state)
        return self.heads(features)[:, 1:], self.heads(features)[:, :1], state


@pytest.mark.parametrize("part", [{"core": Cell}, {"model": WholeModel}], ids=str)
def test_custom_memory_learns_through_time(part, device_flag):
    result = train_quickly(Recall, 10_000, learning_rate=3e-3, exploration_loss_coeff=0.05, device=device_flag, **part)
    assert result.mean_reward > 0.9
    assert sf_core.main(["eval", "--max_num_episodes=8"], env=Recall, **part) == 0


def test_a_custom_encoder_gets_channels_first_floats_and_keeps_its_own_weights():
    class OpponentAdded(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            assert shapes == {"obs": (3, 72, 128)}
            self.convolution = nn.Conv2d(3, 2, 8, 8).requires_grad_(False)
            self.norm = nn.BatchNorm1d(288)
            nn.init.constant_(self.convolution.weight, 0.25)

        def forward(self, obs):
            return self.norm(self.convolution(obs["obs"]).flatten(1))

    for steps in (256, 512):
        train_quickly("doom_basic", steps, encoder=OpponentAdded, batch_size=16, rnn_size=8, num_envs_per_worker=1)
    weights = checkpoints()[-1]["model"]
    assert (weights["encoder.convolution.weight"] == 0.25).all() and weights["encoder.norm.num_batches_tracked"] == 8


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"encoder": nn.Identity()}, "takes a class or a function"),
        ({"encoder": nn.Identity}, r"returned \['dict'\]. It must return features"),
        ({"encoder": lambda shapes: 3}, "must make a torch.nn.Module"),
        ({"core": lambda size: nn.Bilinear(size, 1, 1), "model": WholeModel}, "cannot be combined"),
        ({"model": lambda shapes, size: WholeModel(shapes, 5)}, "action parameters, batch x 2"),
    ],
)
def test_a_module_that_breaks_its_contract_is_refused_at_once(parts, message):
    with pytest.raises(sf_core.UsageError, match=message):
        train_quickly(Recall, 256, **parts)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("layout", [{"serial_mode": False, "num_workers": 2}, {"env_agents": 4}], ids=str)
def test_a_callback_reaches_every_env_through_its_wrappers(layout):
    def callback(run):
        run.call_envs("set_pay", 2)
        if run.mean() == 10 and run.stats["lr"]:
            run.stop()

    result = train_quickly("toy_envs:Steady-v0", 10**6, callback=callback, **layout)
    assert result.env_steps < 10**6 and curve("reward/reward_min")[-1] == 10


def test_a_callback_that_raises_ends_the_run_with_a_checkpoint():
    with pytest.raises(sf_core.RunError, match=r"(?s)test_extending.py.*ZeroDivisionError"):
        sf_core.train(Steady, callback=lambda run: 1 / 0)
    assert checkpoints()
