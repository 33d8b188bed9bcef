"""With --deterministic, the weights depend on the seed and the flags, and not on timing."""

import os
import signal

import pytest
import torch
from running import RECALL, SMALL_DOOM, checkpoints, curve, pid_of

import sf_core

JITTERY = RECALL | {"env": "toy_envs:Jittery-v0", "deterministic": True, "num_workers": 2, "train_for_env_steps": 4000}


def weights_after(**flags):
    sf_core.train(restart_behavior="overwrite", **flags)
    return torch.cat([tensor.double().flatten() for tensor in checkpoints()[-1]["model"].values()])


@pytest.mark.parametrize(
    "layout",
    [
        {"inference": "inline"},
        {"inference": "worker", "policy_workers_per_policy": 2, "num_batches_per_epoch": 2, "num_epochs": 2},
        {"inference": "worker", "async_rl": False},
        {"num_workers": 3, "num_envs_per_worker": 5, "num_batches_to_accumulate": 1},  # slots straddle batches
        {"num_envs_per_worker": 100},  # a slot fills several
    ],
)
def test_timing_changes_nothing(layout, device_flag, monkeypatch):
    flags = JITTERY | layout | {"device": device_flag}
    calm = weights_after(**flags)
    monkeypatch.setenv("JITTER", "1")
    assert torch.equal(calm, weights_after(**flags))


def test_the_seed_matters_and_evaluation_or_a_dead_inference_worker_do_not():
    def strike(run):
        if run.env_steps == 1024:
            os.kill(pid_of("inference worker 0"), signal.SIGKILL)

    flags = JITTERY | {"inference": "worker"}
    plain = weights_after(**flags)
    assert not torch.equal(plain, weights_after(**flags | {"seed": 2}))
    assert torch.equal(plain, weights_after(**flags, eval_every_env_steps=1000, callback=strike))
    assert curve("perf/restarts")[-1] == 1


def test_it_learns_while_it_samples_one_update_behind():
    lags = []

    def note(run):
        lags.append((run.stats["version_diff_min"], run.stats["version_diff_max"]))

    assert sf_core.train(**RECALL, deterministic=True, callback=note).mean_reward > 0.9
    assert lags == [(0, 0)] + [(1, 1)] * 97


def test_doom_repeats():
    flags = SMALL_DOOM | {"num_workers": 2, "batch_size": 128, "train_for_env_steps": 4000, "seed": 1}
    assert torch.equal(*(weights_after(**flags, deterministic=True) for _ in range(2)))
