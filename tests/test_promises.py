"""What a release offered stays: the names in its manual, and what users stored with it."""

import ast
import contextlib
import json
import re
import shutil
import sqlite3
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from running import RUN, average_reward, checkpoints, curve, run_command

import sf_compat
import sf_core

HERE = Path(__file__).parent
RELEASED = HERE / "released_runs"  # Never change these folders. A new format gets one of its own.


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in HERE.parent.glob("docs/*.md"))
    code = " ".join(re.findall(r"`([^`\n]+)`", manual))
    assert not {*sf_core.__all__, *sf_compat.__all__} - set(re.findall(r"\w+", code))


def check_acts_as_released(name):
    shutil.copytree(RELEASED / name, RUN)
    expected = json.loads((RUN / "expected.json").read_text())
    for index, (actions, values) in enumerate(zip(expected["actions"], expected["values"], strict=True)):
        policy, state = sf_core.load_policy(RUN, policy_index=index), None
        for obs, action, value in zip(expected["observations"], actions, values, strict=True):
            assert policy.value(obs, state) == pytest.approx(value, abs=1e-3)
            chosen, state = policy.act(obs, state, deterministic=True)
            assert chosen == pytest.approx(action, abs=1e-4)


@pytest.mark.parametrize(("name", "policies"), [("format_1", 2), ("ppo_4659542", 1)])
def test_a_released_ppo_run_plays_and_resumes_whole(name, policies, capsys):
    check_acts_as_released(name)
    for kind in ("latest", "best"):
        assert run_command("enjoy", load_checkpoint_kind=kind, eval_deterministic=True, max_num_episodes=3, seed=0) == 0
        assert average_reward(capsys.readouterr().out) > 100  # random play scores 22

    before, points = [checkpoints(policy=index)[-1] for index in range(policies)], curve("reward/reward")
    budget = max(each["env_steps"] for each in before) + 1
    assert run_command("train", train_for_env_steps=budget, serial_mode=True) == 0
    assert curve("reward/reward")[: len(points)] == points != []
    for index, old in enumerate(before):
        new = checkpoints(policy=index)[-1]
        assert new["env_steps"] >= budget and new["tuning"] == old["tuning"] and new["best_performance"] > 100
        assert (
            new["optimizer"]["state"][0]["step"] - old["optimizer"]["state"][0]["step"]
            == new["train_step"] - old["train_step"]
            > 0
        )
        assert torch.equal(
            new["model"]["returns_normalizer.count"] - new["env_steps"],
            old["model"]["returns_normalizer.count"] - old["env_steps"],
        )


def test_a_released_sac_run_plays_and_resumes_with_its_buffer():
    check_acts_as_released("sac_4659542")
    before, steps = checkpoints()[-1], np.load(RUN / "checkpoint_p0/replay_buffer.npy")
    assert run_command("train", train_for_env_steps=before["env_steps"] + 32, serial_mode=True) == 0
    after, more = checkpoints()[-1], np.load(RUN / "checkpoint_p0/replay_buffer.npy")
    assert len(more) == len(steps) + 32 and more[: len(steps)].tobytes() == steps.tobytes()
    assert after["train_step"] == before["train_step"] + 32


def test_a_released_study_carries_on_with_its_trials():
    shutil.copytree(RELEASED / "study_4659542", "train_dir/study")
    flags = {"seed": 1, "train_for_env_steps": 4096, "serial_mode": True, "keep_checkpoints": 1}
    result = sf_core.search("CartPole-v1", experiment="study", trials=3, finalists=1, num_seeds=1, **flags)
    assert [trial["score"] for trial in result.trials[:2]] == [53.0, 26.25] and len(result.trials) == 3


def test_a_released_sweep_keeps_its_finished_runs_and_trains_them_further(capsys):
    shutil.copytree(RELEASED / "sweep_4659542", "train_dir/sweep")
    flags = {"env": "CartPole-v1", "serial_mode": True, "keep_checkpoints": 1, "encoder_mlp_layers": 8}
    assert run_command("sweep", **flags, grid="learning_rate=0.001,0.002", train_for_env_steps=2048) == 0
    assert "2 of 2 runs are finished" in capsys.readouterr().out
    assert run_command("sweep", **flags, grid="learning_rate=0.002", train_for_env_steps=4096) == 0
    (checkpoint,) = checkpoints(run=Path("train_dir/sweep/learning_rate=0.002/seed=1"))
    assert (checkpoint["env_steps"], checkpoint["train_step"]) == (4096, 160)


def test_a_study_and_a_config_file_that_turned_native_off_turn_compile_off():
    Path("best.toml").write_text('env = "CartPole-v1"\nnative = false\nfused_optimizer = true\n')
    assert run_command("train", config="best.toml", train_for_env_steps=1, serial_mode=True) == 0
    assert json.loads((RUN / "config.json").read_text())["compile"] == "off"

    shutil.copytree(RELEASED / "study_4659542", "train_dir/study")
    with contextlib.closing(sqlite3.connect("train_dir/study/study.db")) as database, database:
        change = "json_set(value_json, '$.\"--native\"', json('false'))"
        database.execute(f"UPDATE study_user_attributes SET value_json = {change} WHERE key = 'terms'")
    flags = {"seed": 1, "train_for_env_steps": 4096, "serial_mode": True, "keep_checkpoints": 1}
    with pytest.raises(sf_core.UsageError, match="began with --compile at off"):
        sf_core.search("CartPole-v1", experiment="study", **flags)


def test_the_base_install_holds_only_what_the_source_imports():
    declared = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    imported = set()
    for path in HERE.parent.glob("sf_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    providers = metadata.packages_distributions()
    used = {
        name.replace("_", "-") for module in imported - sys.stdlib_module_names for name in providers.get(module, ())
    }
    assert {line.partition(">=")[0].replace("_", "-") for line in declared} <= used
