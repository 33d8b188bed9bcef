"""Whole runs: what they compile and why, and that compiled and eager runs can carry on from each other."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from running import RUN, checkpoints, run_python, train_quickly
from torch import nn

import sf_core

SMALL = {"preset": "basic", "num_epochs": 1}


class OwnEncoder(nn.Sequential):
    def __init__(self, shapes):
        super().__init__(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(inplace=True))

    def forward(self, obs):
        return super().forward(obs["obs"])


class WithDropout(OwnEncoder):
    def forward(self, obs):
        return nn.functional.dropout(super().forward(obs), 0.1, self.training)


class WithNumpyNoise(OwnEncoder):
    random = np.random.default_rng(0)

    def forward(self, obs):
        return super().forward(obs) + torch.from_numpy(self.random.random(8, np.float32))


class OwnCore(nn.GRUCell):
    state_size = 8

    def __init__(self, in_size):
        super().__init__(in_size, 8)

    def forward(self, inputs, state):
        return (state := super().forward(inputs, state)), state


def announced():
    text = (RUN / "sf_log.txt").read_text()
    assert "eagerly after all" not in text
    return text.rpartition("Compiled: ")[2].partition("\n")[0]


def train_briefly(**flags):
    """Start a run that is long enough to compile, and stop it after its first update."""
    return train_quickly("CartPole-v1", 10**7, callback=lambda run: run.stop(), score_episodes=0, **SMALL | flags)


def weights():
    return torch.cat([tensor.flatten() for tensor in checkpoints()[-1]["model"].values()])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "acting and learning, by XLA"),
        ({"compile": "off"}, "nothing, because --compile is off"),
        ({"encoder_mlp_layers": (1024, 1024)}, "nothing, because the model has over 1,000,000 parameters"),
        ({"encoder": WithNumpyNoise}, "nothing, because the model computes something else in Python at each call"),
        ({"encoder": OwnEncoder, "core": OwnCore}, "acting and learning, by XLA"),
        (
            {"encoder": WithDropout},
            "acting, by XLA. Learning runs eagerly, because the compiler does not know the operator aten.bernoulli",
        ),
    ],
)
def test_a_run_says_what_it_compiles_and_why_not_the_rest(flags, words):
    assert train_briefly(**{"compile": "auto"} | flags).env_steps > 0
    assert announced() == words


def test_on_refuses_what_cannot_be_compiled_and_leaves_no_run():
    with pytest.raises(
        sf_core.UsageError, match=r"learning cannot be compiled, because .* aten.bernoulli. Use --compile=auto"
    ):
        train_briefly(encoder=WithDropout, compile="on")
    with pytest.raises(sf_core.UsageError, match="because the model reads images"):
        train_quickly("doom_basic", 1, compile="on")
    assert not RUN.exists()


def test_without_jax_auto_runs_eagerly_and_says_so(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "jax" else find(name, *rest))
    assert train_briefly(compile="auto").env_steps > 0
    assert announced() == "nothing, because JAX is not installed"


@pytest.mark.parametrize(("first", "then"), [("on", "off"), ("off", "on")])
def test_each_resumes_what_the_other_has_learned(first, then):
    assert train_quickly("CartPole-v1", 25_000, compile=first, preset="basic").mean_reward > 80  # random play scores 22
    steps = checkpoints()[-1]["train_step"]
    assert train_quickly("CartPole-v1", 35_000, compile=then).mean_reward > 80
    assert ("XLA" in announced()) == (then == "on")
    last = checkpoints()[-1]
    assert {float(state["step"]) for state in last["optimizer"]["state"].values()} == {last["train_step"]} != {steps}


def test_a_cold_and_a_warm_cache_give_the_same_weights_and_only_the_runner_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    flags = SMALL | {"serial_mode": False, "num_workers": 2, "restart_behavior": "overwrite", "compile": "on"}
    results = []
    for changes in ({"seed": 1}, {"seed": 1}, {"seed": 2, "learning_rate": 0.01, "gamma": 0.9, "ppo_clip_ratio": 0.1}):
        train_quickly("Pendulum-v1", 4000, **flags, **changes)
        results.append(weights())
        assert len(list(Path("cache/sample-forge/compiled").iterdir())) == 2 and "XLA" in announced()
    assert results[0].equal(results[1]) and not results[0].equal(results[2])
    assert "Compiling," not in (RUN / "sf_log.txt").read_text()


SCRIPT = """
import os, sys, gymnasium, sf_core

def make_env():
    if sys.argv[1] == "on":
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        assert jax.numpy.ones(1).dtype == "float64"
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), check)

def check(reward):
    assert ("jax" in sys.modules) == (sys.argv[1] == "on")
    return reward

sf_core.train(make_env, train_for_env_steps=2000, compile=sys.argv[1], preset="basic", num_epochs=1, max_restarts=0)
assert "jax" not in sys.modules
"""


@pytest.mark.parametrize(("wanted", "words"), [("auto", "too short"), ("on", "acting and learning")])
def test_jax_is_imported_only_to_compile_and_an_env_keeps_its_own_settings_of_it(wanted, words):
    result = run_python("-c", SCRIPT, wanted)
    assert result.returncode == 0 and words in announced(), result.stderr
