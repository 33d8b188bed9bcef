"""Whole runs: which path they take, and that the two paths can carry on from each other."""

import pytest
import torch
from running import RUN, checkpoints, train_quickly

from sf_core.models import kernels

pytestmark = pytest.mark.usefixtures("compiled")


class OwnEncoder(torch.nn.Linear):
    def __init__(self, shapes):
        super().__init__(4, 8)

    def forward(self, obs):
        return super().forward(obs["obs"])


def announced():
    lines = [line for line in (RUN / "sf_log.txt").read_text().splitlines() if "Native path: " in line]
    return lines[-1].partition("Native path: ")[2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "acting and learning run in C"),
        ({"native": False}, "off, because --native is off"),
        ({"use_rnn": True, "rnn_size": 8}, "off, because the model has an RNN"),
        ({"encoder": OwnEncoder}, "off, because the model has parts of your own"),
        ({"optimizer": "lamb"}, "Learning stays in PyTorch, because --optimizer is lamb"),
        ({"with_vtrace": True}, "Learning stays in PyTorch, because --with_vtrace is on"),
    ],
)
def test_a_run_says_which_path_it_takes_and_why(flags, words):
    assert train_quickly("CartPole-v1", 500, **flags).env_steps >= 500
    assert words in announced()


def test_a_run_without_the_extension_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(kernels, "LIBRARY", None)
    assert train_quickly("CartPole-v1", 500).env_steps >= 500
    assert "install again with a C compiler" in announced()


def test_the_native_path_leaves_the_model_and_the_optimiser_uncalled(monkeypatch):
    monkeypatch.setattr("sf_core.models.actor_critic.ActorCritic.step", None)
    monkeypatch.setattr("sf_core.learning.adam.Adam.step", None)
    train_quickly("CartPole-v1", 1000)
    assert checkpoints()[-1]["train_step"] > 0


@pytest.mark.parametrize("first", [True, False])
def test_each_path_resumes_what_the_other_has_learned(first):
    assert train_quickly("CartPole-v1", 25_000, native=first, preset="basic").mean_reward > 80  # random play scores 22
    steps = checkpoints()[-1]["train_step"]
    assert train_quickly("CartPole-v1", 45_000, native=not first).mean_reward > 80  # an episode takes 500 steps
    assert ("off" in announced()) == first
    last = checkpoints()[-1]
    assert {float(state["step"]) for state in last["optimizer"]["state"].values()} == {last["train_step"]} != {steps}


def test_a_deterministic_run_repeats_exactly():
    flags = {"deterministic": True, "serial_mode": False, "num_workers": 2, "restart_behavior": "overwrite"}
    weights = []
    for seed in (1, 1, 2):
        train_quickly("Pendulum-v1", 4000, **flags, seed=seed)
        weights.append(torch.cat([tensor.flatten() for tensor in checkpoints()[-1]["model"].values()]))
    assert "acting and learning run in C" in announced()
    assert weights[0].equal(weights[1])
    assert not weights[0].equal(weights[2])
