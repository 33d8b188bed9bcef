"""Whole programs on the pretend GPU, in processes of their own, and the benchmark that proves a real one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from running import RECALL, ROOT, average_reward, checkpoints, curve, digests, run_command, run_program

OPTIONS = {"overlap_copies": True, "cuda_graphs": True, "cuda_graph_updates": True}
TINY_DOOM = ["--num_workers=1", "--num_envs_per_worker=2", "--batch_size=16", "--rollout=8", "--rnn_size=16"]
TINY_DOOM += ["--res_w=48", "--res_h=36", "--encoder_conv_mlp_layers=16"]


def test_a_run_learns_with_every_option_resumes_and_plays_on_either_device(monkeypatch, capsys):
    monkeypatch.setenv("PRETEND_GPUS", "2")
    flags = RECALL | {"device": "cuda", "inference_gpus": 1, "num_workers": 1}
    status, output = run_program("sf_core", "train", **flags, **OPTIONS)
    assert status == 0 and "Warning" not in output, output
    assert "Learner: CUDA 0" in output and "Inference: CUDA 1" in output and curve("reward/reward")[-1] > 0.9

    status, output = run_program("sf_core", "train", **flags | {"train_for_env_steps": 26_000, "fused_rnn": False})
    assert status == 0 and checkpoints()[-1]["optimizer"]["state"][0]["step"] == checkpoints()[-1]["train_step"] == 102
    status, output = run_program("sf_core", "eval", env=RECALL["env"], device="cuda:1", num_workers=1)
    assert status == 0 and average_reward(output) > 0.9, output
    assert run_command("enjoy", env=RECALL["env"], eval_deterministic=True) == 0
    assert average_reward(capsys.readouterr().out) > 0.9


@pytest.mark.parametrize("gpus", [1, 2])
def test_ranks_with_only_a_local_rank_take_a_gpu_each_or_are_refused(start_rank, monkeypatch, gpus):
    monkeypatch.setenv("PRETEND_GPUS", str(gpus))
    ranks = []
    for index in (0, 1):
        monkeypatch.setenv("LOCAL_RANK", str(index))
        ranks.append(start_rank(index, **RECALL | {"train_for_env_steps": 1000, "device": "cuda", "serial_mode": True}))
    assert [rank.wait() for rank in ranks] == [0 if gpus == 2 else 2] * 2, ranks[0].output
    for index, rank in enumerate(ranks):
        assert (f"Rank {index} of 2: CUDA {index}" if gpus == 2 else "Ranks 0 and 1 would share a GPU") in rank.output
    assert gpus == 1 or len(set(digests(*ranks))) == 1


def run_benchmark(*flags):
    """With the extras' packages out of reach."""
    hidden = "import sys; sys.modules.update(cv2=None); from benchmarks.gpu.__main__ import main"
    command = [sys.executable, "-c", f"{hidden}; sys.exit(main(sys.argv[1:]))", f"--output={Path.cwd()}/rows.json"]
    tests = {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run([*command, *flags], cwd=ROOT, capture_output=True, text=True, env=os.environ | tests)
    return result, {row["name"]: row for row in json.loads(Path("rows.json").read_text())["rows"]}


@pytest.mark.timeout(600)
def test_the_benchmark_runs_every_row(device_flag):
    result, rows = run_benchmark(f"--device={device_flag}", "--seconds=1", "--copies=8", *TINY_DOOM)
    assert result.returncode == 0, [row.get("error") for row in rows.values()]
    assert len(re.findall(r"^\| .* \| (?:passed|skipped) \|", result.stdout, re.MULTILINE)) == len(rows) == 27
    assert all(
        re.search("bfloat16|TF32|_gpus|rsl_rl", name) for name, row in rows.items() if row["result"] == "skipped"
    )
    speed, bare = rows["Doom: --cuda_graphs"], rows["Doom: bare simulation"]
    assert speed["share_of_baseline"] == speed["fps"] / bare["fps"] > 0
    assert ("uses no GPU" in speed["notes"]) == (device_flag == "cpu")


def test_a_row_that_fails_stops_no_other(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu import __main__ as benchmark

    def plan(runs, device):
        return [("Bad", lambda: runs.speed("--rollout=0")), ("Good", runs.simulate)]

    monkeypatch.setattr(benchmark, "plan", plan)
    assert benchmark.main(["--device=cpu", "--seconds=0.2"]) == 1
    said = capsys.readouterr().out
    assert "| Bad | FAILED |  |  | Error: --rollout must be at least 1" in said and "| Good | passed |" in said
