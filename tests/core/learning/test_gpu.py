"""The code for GPUs, on the pretend one and, where there is one, on a real one."""

import dataclasses
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pretend_cuda import pretending
from running import RECALL, RUN, checkpoints, run_command, spec_like, train_quickly
from small_learner import OPTIMIZER, make_learner, packed, random_batch
from torch import distributed, nn
from torch.testing import assert_close
from toy_envs import Steady

import sf_core
from sf_core.compiling.compiler import EAGER, CudaGraphs
from sf_core.distributed.ranks import DistributedRanks
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RankLost, UsageError
from sf_core.learning.algorithm import AlgorithmContext
from sf_core.learning.batcher import Batcher
from sf_core.learning.optimizers import Adam
from sf_core.models import devices
from sf_core.models.actor_critic import ActorCritic
from sf_core.ppo.ppo import PPO
from sf_core.processes.machine import Cpus
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.settings.loading import load_settings

GPU = torch.device("cuda:1")
DOOM = EnvSpec(spaces.Box(0, 255, (3, 72, 128), np.uint8), spaces.Discrete(5))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ torch.ones(2, 2),
        lambda x: nn.functional.linear(x, torch.ones(2, 2, device="cuda:0")),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: np.asarray(x),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(pretend_gpu, mistake):
    with pytest.raises((RuntimeError, TypeError, AssertionError), match=r"same device|to numpy|cuda generator"):
        mistake(torch.ones(2, 2, device=GPU))


def test_the_pretend_gpu_sees_every_kind_of_wait_and_a_missing_one(pretend_gpu):
    x = torch.ones(2, device=GPU)
    _ = x.sum().item(), bool(x[0]), x.tolist(), x.cpu(), x.nonzero(), x[x > 0], torch.ones(2).to(GPU), x[[0]]
    assert len(pretend_gpu.waits) == 8
    early = devices.staging_buffer((2,), np.zeros(0, np.float32), GPU).copy_(x, non_blocking=True)
    assert early.isnan().all()
    devices.wait_for(GPU)
    assert early.tolist() == [1, 1]


def doom(**flags):
    config = load_settings({"env": "doom_health_gathering_supreme", **flags}).for_env(spec_like(True)).config
    model = ActorCritic(DOOM, config.model)
    return config, model, RolloutBuffers(DOOM, model.state_size, config.batch.rollout, 32, 1, 1)


def test_the_reference_doom_update_takes_few_launches_and_one_wait(pretend_gpu):
    config, model, buffers = doom()
    learner = PPO(model, config, AlgorithmContext(GPU))
    batcher, buffers[0].valid[:] = Batcher(buffers, 32, GPU), True
    for _ in range(2):  # the first also makes Adam's moments
        batcher.add(0)
        pretend_gpu.reset_counts()
        learner.learn(batcher.take()[0])
    assert pretend_gpu.calls.total() <= 800 and len(pretend_gpu.waits) == 1
    assert pretend_gpu.calls["_thnn_fused_gru_cell_backward"] == 16


def test_the_reference_doom_pass_takes_few_launches_and_one_wait(pretend_gpu):
    _, model, buffers = doom()
    actor = Actor(model, buffers, GPU)
    pretend_gpu.reset_counts()
    actor.act([Position(0, 0), Position(0, 1)])
    assert (pretend_gpu.calls["transfer"], pretend_gpu.waits) == (5, ["synchronize"])

    inputs = {"obs": torch.zeros(8, 72, 128, 3, dtype=torch.uint8, device=GPU)}, torch.zeros(8, 512, device=GPU)
    starts, noise = torch.zeros(8, dtype=torch.bool, device=GPU), model.draw_noise(8)
    pretend_gpu.reset_counts()
    with torch.no_grad():  # in inference mode, some operators would hide those that they call
        model.act(*inputs, starts, noise)
    assert pretend_gpu.calls.total() <= 28


SETTINGS = {
    "decaying rate": {"lr_schedule": "linear_decay"},
    "adaptive rate": {"lr_schedule": "kl_adaptive_minibatch"},
    "LSTM, V-trace and LAMB": {"rnn_type": "lstm", "with_vtrace": True, "optimizer": "lamb"},
    "attention and exploration": {
        "rnn_type": "attention",
        "attention_window": 3,
        "entropy_floor": 1.0,
        "entropy_floor_env_steps": 10**6,
        "intrinsic_reward": "on",
    },
    "scheduled losses": {"final_gamma": 0.99, "balance_loss_coeff": 1.0, "balance_env_steps": 1000},
}


def learner_for(name, device, graph=False):
    compiler = CudaGraphs("cuda_graph_updates") if graph else EAGER
    sizes = {"batch_size": 12, "num_batches_per_epoch": 2, "num_epochs": 2, "train_for_env_steps": 1600}
    return make_learner(device, compiler=compiler, learning_rate=1e-3, **sizes, **SETTINGS[name])


def batch_for(learner, seed, truncations):
    batch = random_batch(seed, learner.model.state_size)
    rows, (steps, columns) = batch.trajectories, np.divmod(np.arange(truncations) * 3, 6)
    rows.truncated[:] = False
    rows.states.mul_(learner.model.config.rnn_type != "attention")  # whose state says which of its slots are filled
    rows.truncated[steps, columns], rows.terminated[steps, columns] = True, False
    rows.episode_starts[1:] = rows.terminated | rows.truncated
    final_obs = {"obs": torch.randint(0, 256, (truncations, 36, 44, 3), dtype=torch.uint8)}
    return dataclasses.replace(
        batch, final_obs=final_obs, final_steps=torch.tensor(steps), final_columns=torch.tensor(columns)
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_updates_replayed_from_a_graph_are_the_cpus(gpu, name):
    """The eighth batch needs more room for truncations, and before the thirteenth a setting changes."""
    learners = learner_for(name, devices.CPU), learner_for(name, gpu, graph=True)
    for seed, truncations in enumerate([1, 0, 2, 6, 3, 0, 1, 8, 2, 0, 7, 1, 1, 2]):
        if seed == 12:
            for learner in learners:
                learner.set_hyperparameters({"ppo_clip_ratio": 0.01})
        plain, graphed = (learner.learn(batch_for(learner, seed, truncations)).scalars() for learner in learners)
        assert graphed == pytest.approx(plain, rel=0.01, abs=1e-4), seed
    assert_close(*(packed(learner)["model"] for learner in learners), rtol=1e-3, atol=1e-4)
    assert learners[0].train_step == learners[1].train_step == 56


@pytest.mark.parametrize("name", SETTINGS)
def test_an_update_has_static_shapes_and_one_wait_and_its_graph_one_launch(pretend_gpu, name):
    def watch(learner, truncations):
        batch = batch_for(learner, 0, truncations)
        pretend_gpu.reset_counts()
        learner.learn(batch)
        assert len(pretend_gpu.waits) == 1 + pretend_gpu.calls["capture"]  # A capture waits for the device too.
        return [
            call for call in pretend_gpu.shapes if call[0] not in ("cat", "new_full", "zeros_like")
        ]  # but for the padding

    assert watch(learner_for(name, GPU), 1)
    learner = learner_for(name, GPU, graph=True)
    assert [watch(learner, count) for count in (1, 5)][1] == watch(learner, 0)  # the calls before the capture
    calls = [watch(learner, 1) for _ in range(5)][-1]
    assert {name for name, _ in calls} <= {"copy_", "fill_", "stack"} or "intrinsic_reward" in SETTINGS[name]
    assert pretend_gpu.calls["graph"] == 1
    assert len(pretend_gpu.waits) == 1


def test_a_step_that_is_not_finite_moves_neither_weights_nor_moments(device):
    weights = torch.ones(3, device=device, requires_grad=True)
    adam = Adam([weights], OPTIMIZER)
    adam.step(weights.sum())
    state = adam.state_dict()["state"][0]
    before = [each.detach().clone() for each in (weights, *state.values())]
    adam.step(weights.sum() * torch.nan)
    assert_close([weights.detach(), *state.values()], before, rtol=0, atol=0)


@pytest.mark.parametrize(("capability", "refused"), [((7, 5), True), ((8, 0), False)])
def test_bfloat16_is_refused_on_a_gpu_that_only_emulates_it(capability, refused, capsys):
    with pretending(capability=capability):
        flags = RECALL | {"train_for_env_steps": 1, "serial_mode": True, "device": "cuda", "precision": "bfloat16"}
        assert run_command("train", **flags) == (2 if refused else 0)
    assert ("only emulates bfloat16" in capsys.readouterr().err) == refused


@pytest.mark.parametrize(("stops", "message"), [(True, "is stopping"), (False, "has not answered for 0.3 s")])
def test_an_exchange_between_gpus_that_never_ends_is_given_up(pretend_gpu, monkeypatch, stops, message):
    asked = []
    monkeypatch.setattr(distributed, "init_process_group", lambda *arguments, **named: None)
    # Waiting on it would hold up the GPU's stream for good, so it has no `wait`.
    monkeypatch.setattr(distributed, "all_reduce", lambda *_, **__: types.SimpleNamespace(is_completed=lambda: False))
    peers = DistributedRanks(None, 0, 2, GPU, 0.3, give_up=lambda: asked.append(1) or (stops and len(asked) > 3))
    with pytest.raises(RankLost, match=message):
        peers.add_up([torch.ones(2, device=GPU)])
    assert len(asked) > 3


@pytest.mark.parametrize(
    ("flags", "learner", "env"),
    [
        ({}, "CPU", "cuda:0"),
        ({"encoder_mlp_layers": (512, 512)}, "CUDA 0", "cuda:0"),
        ({"device": "gpu"}, "CUDA 0", "cuda:0"),
        ({"device": "cuda"}, "CUDA 0", "cuda:0"),
        ({"device": torch.device("cuda:1")}, "CUDA 1", "cuda:1"),
        ({"device": "cpu"}, "CPU", "cpu"),
    ],
)
def test_where_the_model_and_the_env_go(pretend_gpu, capsys, flags, learner, env):
    told = []

    def make():
        told.append(sf_core.env_context().device)
        return Steady()

    train_quickly(make, 1, eval_every_env_steps=1, eval_episodes=1, **flags)
    said = capsys.readouterr().out
    assert f"Learner: {learner}" in said and ("too small to gain from the GPU" in said) == (not flags)
    assert set(told) == {env} and pretend_gpu.current == 0
    told.clear()
    assert sf_core.main(["enjoy", "--max_num_episodes=1", "--device=cuda:1"], env=make) == 0
    next(sf_core.collect(RUN, env=make, device="cuda:1", num_envs=1, rollout=2))
    assert set(told) == {"cuda:1"} and checkpoints()


@pytest.mark.parametrize(
    ("layers", "device", "learner"),
    [((256, 256), "auto", "CPU, float32, 1 thread"), ((512, 512), "auto", "CUDA 0"), ((512, 512), "cpu", "3 threads")],
)
def test_sacs_critics_count_towards_its_device_and_threads(pretend_gpu, monkeypatch, capsys, layers, device, learner):
    monkeypatch.setattr(Cpus, "detect", lambda: Cpus(tuple(range(8)), 8))
    flags = {"critic_mlp_layers": layers, "device": device, "serial_mode": True, "score_episodes": 0}
    sf_core.train("Pendulum-v1", algo="SAC", train_for_env_steps=1, updates_per_step=0.25, **flags)
    assert learner in re.search("^Learner: .*", capsys.readouterr().out, re.MULTILINE)[0]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:2", "the last GPU that PyTorch finds is cuda:1"),
        *((name, "must be one of") for name in ("cuda:N", "cuda:-1", "mps")),
    ],
)
def test_a_gpu_that_is_not_there_is_refused(pretend_gpu, device, message):
    with pytest.raises(UsageError, match=message):
        train_quickly(Steady, 1, device=device)
    assert not list(Path().iterdir())


def test_a_model_that_reads_from_the_gpu_is_told_to_do_without_the_graph(pretend_gpu):
    class Curious(nn.Module):
        def __init__(self, shapes):
            super().__init__()

        def forward(self, obs):
            return obs["obs"] * (obs["obs"].sum().item() > 0)

    with pytest.raises(UsageError, match=r"not permitted when a stream is capturing.*Leave out --cuda_graph_updates"):
        train_quickly(Steady, 10_000, encoder=Curious, device="cuda", cuda_graph_updates=True, num_epochs=1)
