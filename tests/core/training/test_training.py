"""Whole runs on envs with known answers."""

import json
import os
import pty
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from running import RECALL, RUN, as_arguments, average_reward, checkpoints, curve, run_command

from sf_core.models import devices
from sf_core.storage.summaries import read_curve

SHORT = RECALL | {"train_for_env_steps": 1024, "serial_mode": True}


def recall_score(capsys):
    capsys.readouterr()
    assert run_command("enjoy", env=RECALL["env"], max_num_episodes=200, seed=0) == 0
    return average_reward(capsys.readouterr().out)


@pytest.mark.parametrize("inference", ["worker", "inline"])
@pytest.mark.parametrize("rnn_type", ["gru", "lstm", "attention"])
def test_learns_to_remember(rnn_type, inference, device_flag, capsys):
    assert (
        run_command("train", **RECALL, rnn_type=rnn_type, inference=inference, num_workers=2, device=device_flag) == 0
    )
    output = capsys.readouterr().out
    assert output.splitlines()[-1].startswith("Collected {0: 25088}, FPS: ")
    assert f"Learner: {'CUDA' if device_flag == 'gpu' else 'CPU'}" in output
    assert ("inference worker 0: " in output) == (inference == "worker")
    assert all(f"\n  {name}: " in output for name in ("learner", "rollout worker 1", "runner"))
    assert curve("reward/reward")[-1] > 0.9  # the workers got the weights
    assert recall_score(capsys) > 0.9


def test_the_gpu_optimisations_learn_or_say_that_there_is_no_gpu(device_flag, capsys):
    flags = {"overlap_copies": True, "cuda_graphs": True, "cuda_graph_updates": True, "inference_gpus": 0}
    assert run_command("train", **RECALL, **flags, inference="worker", device=device_flag) == 0
    assert capsys.readouterr().err.count("this run uses no GPU") == (4 if device_flag == "cpu" else 0)
    assert curve("reward/reward")[-1] > 0.9


def test_learns_in_bfloat16(monkeypatch, capsys):
    monkeypatch.setattr(devices, "cpu_has_native_bfloat16", lambda: True)  # where it is not, it is only slower
    assert run_command("train", **RECALL, precision="bfloat16", device="cpu") == 0
    assert capsys.readouterr().out.count("CPU, bfloat16") == 2
    assert recall_score(capsys) > 0.9


def test_cannot_remember_without_an_rnn(capsys):
    assert run_command("train", **RECALL | {"use_rnn": False}, serial_mode=True) == 0
    assert 0.35 < recall_score(capsys) < 0.65


@pytest.mark.parametrize("serial", [False, True])
def test_synchronous_training_has_no_lag(serial, capsys):
    flags = {"inference": "worker", "policy_workers_per_policy": 2, "num_workers": 2, "num_envs_per_worker": 8}
    # With no lag allowed, one stale sample would be left out and show in the count.
    assert run_command("train", **RECALL, **flags, async_rl=False, serial_mode=serial, max_policy_lag=0) == 0
    assert [(saved["train_step"], saved["env_steps"]) for saved in checkpoints()] == [(98, 98 * 256)]
    assert "skipped" not in capsys.readouterr().err
    assert recall_score(capsys) > 0.9


@pytest.mark.parametrize("backlog", [1, 3])
def test_the_backlog_bounds_the_lag_behind_a_slow_learner(backlog):
    flags = RECALL | {"num_epochs": 20, "train_for_env_steps": 3000, "experiment_summaries_interval": 0.01}
    assert run_command("train", **flags, num_workers=1, num_batches_to_accumulate=backlog, deterministic=False) == 0
    assert 20 * (backlog - 1) < max(curve("train/version_diff_max")) <= 20 * backlog


def test_stale_batches_are_skipped_with_a_warning(capsys):
    assert run_command("train", **RECALL | {"train_for_env_steps": 2000, "num_epochs": 8}, max_policy_lag=0) == 0
    assert "Raise --max_policy_lag" in capsys.readouterr().err


@pytest.mark.parametrize(("decorrelate", "head_starts"), [(True, [0, 4, 8, 12]), (False, [0, 0, 0, 0])])
def test_envs_get_their_own_seeds_and_head_starts_and_one_thread(decorrelate, head_starts):
    flags = {"num_workers": 1, "num_envs_per_worker": 4, "rollout": 4, "batch_size": 4, "train_for_env_steps": 16}
    assert run_command("train", env="toy_envs:Witness-v0", **flags, decorrelate_envs_on_one_worker=decorrelate) == 0
    steps, threads = zip(
        *sorted(tuple(map(int, file.read_text().split())) for file in Path().glob("witness-*")), strict=True
    )
    assert [count - steps[0] for count in steps] == head_starts
    assert set(threads) == {1}


def test_a_seed_repeats_a_serial_run():
    for experiment, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert run_command("train", **SHORT | {"seed": seed}, experiment=experiment) == 0
    a, b, c = (checkpoints(run=RUN.with_name(name))[0]["model"]["critic_linear.weight"] for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_time_limit_and_every_kind_of_checkpoint():
    saving = {"save_every_sec": 0.2, "keep_checkpoints": 3, "save_milestones_sec": 0.5, "save_best_every_sec": 0.1}
    flags = RECALL | {"train_for_env_steps": 10**9, "train_for_seconds": 3, "save_best_after": 0}
    assert run_command("train", **flags, **saving) == 0
    (best,), periodic = checkpoints("best_*.pth"), checkpoints()
    assert len(periodic) == 3 and len(checkpoints("milestones/*.pth")) >= 2
    assert periodic[-1]["best_performance"] == best["best_performance"] > 0.4
    assert periodic[-1]["env_steps"] == read_curve(RUN / ".summary" / "0", "perf/_fps")[-1].env_steps
    assert (RUN / "sf_log.txt").read_text().splitlines()[-1].count("Collected {0: ") == 1


def test_resuming_carries_on_and_typed_flags_win(recall_run, capsys):
    (before,) = checkpoints()
    assert (
        run_command(
            "train",
            env=RECALL["env"],
            experiment=RUN.name,
            train_for_env_steps=26_000,
            learning_rate=1e-5,
            num_workers=2,
        )
        == 0
    )
    assert "--learning_rate changes from 0.003 to 1e-05" in capsys.readouterr().out
    after = checkpoints()[-1]
    assert (after["train_step"], after["env_steps"], after["curr_lr"]) == (102, 102 * 256, 1e-5)
    assert after["optimizer"]["state"][0]["step"] == 102
    assert after["model"]["returns_normalizer.count"] == 102 * 256
    assert after["best_performance"] >= before["best_performance"] > 0.9
    saved = json.loads((RUN / "config.json").read_text())
    assert (saved["rnn_size"], saved["num_workers"], saved["versions"]["torch"]) == (32, 2, metadata.version("torch"))


def test_resumes_from_a_checkpoint_copied_in_under_a_wrong_name(recall_run, capsys):
    copy = Path("train_dir/copy/checkpoint_p0/checkpoint_000000000_0.pth")
    copy.parent.mkdir(parents=True)
    next(recall_run.glob("checkpoint_p0/checkpoint_*")).rename(copy)
    assert run_command("train", **SHORT | {"train_for_env_steps": 25_089}, experiment="copy") == 0
    assert "Collected {0: 25344}" in capsys.readouterr().out
    assert copy.exists()


def test_training_from_the_best_sets_later_checkpoints_aside(recall_run):
    (best,) = checkpoints("best_*.pth")
    torch.save(
        checkpoints()[0] | {"env_steps": 10**6}, recall_run / "checkpoint_p0" / "checkpoint_000000098_1000000.pth"
    )
    assert run_command("train", **SHORT | {"train_for_env_steps": 26_000}, load_checkpoint_kind="best") == 0
    assert checkpoints()[-1]["env_steps"] == 26_112
    # The run's own last checkpoint is later too, if the best was saved before the end.
    assert {saved["env_steps"] for saved in checkpoints("superseded/*.pth")} == {25_088, 10**6} - {best["env_steps"]}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ({"env": RECALL["env"]}, 0, "has reached its budget"),
        ({"env": RECALL["env"], "rnn_size": 64}, 2, "--rnn_size cannot change from 32 to 64"),
        ({"env": "CartPole-v1"}, 2, "--experiment=NAME"),
    ],
)
def test_a_run_that_cannot_go_on_is_left_as_it_was(recall_run, flags, status, message, capsys):
    def contents():
        return {path: path.read_bytes() for path in recall_run.rglob("*") if path.suffix in (".json", ".pth")}

    before = contents()
    assert run_command("train", experiment=RUN.name, **flags) == status
    assert message in "".join(capsys.readouterr())
    assert contents() == before


@pytest.mark.parametrize(("behavior", "kept"), [("restart", ["default_experiment_old0001"]), ("overwrite", [])])
def test_starting_again(recall_run, behavior, kept):
    assert run_command("train", **SHORT | {"rnn_size": 8}, restart_behavior=behavior) == 0
    assert [saved["env_steps"] for saved in checkpoints("*.pth")] == [1024]
    assert sorted(path.name for path in RUN.parent.iterdir()) == ["default_experiment", *kept]


def test_overwrite_spares_a_folder_that_is_not_a_run():
    RUN.mkdir(parents=True)
    (RUN / "thesis.tex").touch()
    assert run_command("train", **SHORT, restart_behavior="overwrite") == 2
    assert list(RUN.iterdir()) == [RUN / "thesis.tex"]


def test_a_terminal_gets_a_live_panel():
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "sf_core",
        "train",
        *as_arguments(SHORT | {"env": "CartPole-v1", "train_for_env_steps": 8192}),
    ]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123
            while True:
                screen += terminal.read(4096)
    assert process.returncode == 0
    assert all(word in screen for word in (b"\x1b[", b"frames/s", b"reward", b"policy lag", b"time left"))
    assert b" | " not in screen and " | policy lag" in (RUN / "sf_log.txt").read_text()
