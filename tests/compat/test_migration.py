"""Sample Factory's command lines and run folders. The migration benchmark made the runs, with release 2.1.1."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from expected_outputs import largest_difference
from gymnasium import spaces
from running import RECALL, RUN, TESTS, checkpoints, curve, run_command, run_python, spec_like, train_quickly
from toy_envs import Steady, Strict

import sf_core
from sf_core.settings.loading import load_settings
from sf_core.storage.checkpoints import read_checkpoint

RUNS = TESTS / "sample_factory_runs"
EACH_RUN = pytest.mark.parametrize("their_run", ["doom_battle", "mujoco_hopper", "mujoco_reacher"], indirect=True)
HOPPER = pytest.mark.parametrize("their_run", ["mujoco_hopper"], indirect=True)


@pytest.fixture
def their_run(request, stand_in_wads):
    return shutil.copytree(RUNS / request.param, RUN)


def edit_config(**changes):
    (RUN / "config.json").write_text(json.dumps(json.loads((RUN / "config.json").read_text()) | changes))


def latest():
    return read_checkpoint(max(RUN.glob("checkpoint_p0/*.pth")))


@EACH_RUN
def test_its_run_gives_its_outputs(their_run):
    assert largest_difference(their_run) < 1e-4


@EACH_RUN
def test_its_run_resumes_with_the_optimiser_and_keeps_its_format(their_run):
    before = latest()
    assert run_command("train", train_for_env_steps=before["env_steps"] + 1, serial_mode=True, learning_rate=0) == 0
    after = latest()
    assert (steps := after["train_step"] - before["train_step"]) > 0
    assert {name: each.shape for name, each in after["model"].items()} == {
        name: each.shape for name, each in before["model"].items()
    }
    assert after["optimizer"]["state"].keys() == before["optimizer"]["state"].keys()
    for index, old in before["optimizer"]["state"].items():
        new = after["optimizer"]["state"][index]
        assert new["step"] == old["step"] + steps
        assert (new["exp_avg_sq"] >= 0.999 * 0.999**steps * old["exp_avg_sq"]).all()  # it can only decay so fast
    saved = json.loads((RUN / "config.json").read_text())
    assert (saved["rescale_actions"], saved["recompute_values"], saved["algo"]) == (False, False, "APPO")


@HOPPER
def test_a_run_from_a_gpu_with_an_old_config_name_strange_keys_and_only_a_best_file(their_run, monkeypatch, capsys):
    checkpoint = latest() | {"best_performance": np.float64(7.5)}
    shutil.move(RUN / "checkpoint_p0", "original")
    (RUN / "checkpoint_p0").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(checkpoint, RUN / "checkpoint_p0/best_000000001_2_reward_7.500.pth")
    strange = {"env_agents": -1, "precision": 16, "deterministic": "maybe", "mine": [1]}
    edit_config(device="gpu", train_dir="/home/other", restart_behavior="overwrite", **strange)
    (RUN / "config.json").rename(RUN / "cfg.json")

    assert largest_difference(their_run) < 1e-4
    assert run_command("enjoy", max_num_episodes=1) == run_command("eval", sample_env_episodes=2, num_workers=1) == 0
    assert "(2 episodes" in capsys.readouterr().out
    assert run_command("train", train_for_env_steps=checkpoint["env_steps"] + 1, serial_mode=True) == 0
    assert json.loads((RUN / "config.json").read_text())["mine"] == [1]


@HOPPER
def test_one_policy_of_a_population_is_played(their_run, capsys):
    (RUN / "checkpoint_p0").rename(RUN / "checkpoint_p2")
    edit_config(num_policies=3, with_pbt=True)
    assert run_command("enjoy", policy_index=2, max_num_episodes=1) == 0
    assert "checkpoint_p2" in capsys.readouterr().out
    with pytest.raises(sf_core.UsageError, match="observation_space="):
        sf_core.load_policy(RUN, policy_index=2)
    given = {"observation_space": spaces.Box(-9, 9, (11,)), "action_space": spaces.Box(-1, 1, (3,))}
    expected = np.load(RUN / "expected.npz")
    action, _ = sf_core.load_policy(RUN, policy_index=2, **given).act(expected["obs.obs"][0], deterministic=True)
    assert action == pytest.approx(expected["action_logits"][0, :3], abs=1e-4)


@HOPPER
def test_a_model_that_we_cannot_build_is_refused_with_its_keys(their_run, capsys):
    checkpoint = latest()
    checkpoint["model"]["actor_encoder.attention.weight"] = checkpoint["model"].pop("critic_linear.bias")
    torch.save(checkpoint | {"env_steps": 10**6}, RUN / "checkpoint_p0/theirs.pth")
    assert run_command("enjoy") == 2
    assert "critic_linear.bias is missing; actor_encoder.attention.weight has no place" in capsys.readouterr().err


@HOPPER
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace(": 12000", ": 1.2e4").replace(": true", ': "True"').encode(),
    ],
)
def test_a_config_as_people_save_it_reads_the_same(their_run, resave):
    clean = load_settings({}).config
    (RUN / "config.json").write_bytes(resave((RUN / "config.json").read_text()))
    assert load_settings({}).config == clean


@HOPPER
@pytest.mark.parametrize(
    ("line", "message"),
    [(b'"gamma": 0.5,', "'gamma' twice"), (b'"note": "caf\xe9",', "Line 2 of"), (b'"x": 0,5,', "line 2")],
)
def test_an_ambiguous_config_names_the_key_or_line(their_run, line, message):
    (RUN / "config.json").write_bytes((RUN / "config.json").read_bytes().replace(b"{", b"{\n" + line, 1))
    with pytest.raises(sf_core.UsageError, match=message):
        load_settings({})


@EACH_RUN
def test_the_preset_gives_the_defaults_that_it_saved(their_run):
    saved = json.loads((RUN / "config.json").read_text())
    typed = {name: value for name, value in saved["cli_args"].items() if name != "train_dir"}
    ours = (
        load_settings(typed | {"preset": "sample_factory", "experiment": "new"})
        .for_env(spec_like(True, 99))
        .config.flat()
    )
    shared = ours.keys() & saved.keys() - {"experiment", "train_for_seconds", "record_to"}
    assert len(shared) > 70
    assert {name: json.loads(json.dumps(ours[name])) for name in shared} == {name: saved[name] for name in shared}


def test_a_command_line_with_every_flag_that_it_saved_runs_and_idle_ones_say_so_once(capsys):
    saved = json.loads((RUNS / "mujoco_hopper/config.json").read_text())
    arguments = []
    for name in saved.keys() - {"help", "command_line", "cli_args", "git_hash", "git_repo_name"}:
        if (value := saved[name]) is not None:
            arguments += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    assert sf_core.main(["train", *arguments, "--train_for_env=1", "--episode_counter=true"]) == 0
    warnings = capsys.readouterr().err
    assert [warnings.count(f"--{name} has no effect") for name in ("algo", "pixel_format", "gamma")] == [0, 1, 0]
    assert checkpoints()[-1]["env_steps"] == 256
    assert sf_core.main(["enjoy", *arguments, "--no_render", "--eval_env_frameskip=1", "--max_num_episodes=1"]) == 0


def test_its_script_names_work():
    result = run_python("-m", "sf_examples.vizdoom.train_vizdoom", "--env=doom_basic", "--num_humans", "2")
    assert result.returncode == 2 and "--num_humans=2 is not supported" in result.stderr


def test_only_the_named_observations_are_normalised():
    def make():
        return Strict(spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Box(0, 1, (1,))), spaces.Discrete(2))

    with pytest.raises(sf_core.UsageError, match="Choose from: a b"):
        train_quickly(make, 1, normalize_input_keys=["c"])
    train_quickly(make, 1, normalize_input_keys=["b"])
    assert {name.split(".")[-2] for name in checkpoints()[0]["model"] if name.startswith("obs_normalizer")} == {"b"}


def test_steps_can_be_counted_in_place_of_frames_and_the_log_left_out():
    class Skipping(Steady):
        metadata = {"frameskip": 4}  # noqa: RUF012

    assert train_quickly(Skipping, 1, experiment="frames").env_steps == 4 * 256
    assert train_quickly(Skipping, 1, summaries_use_frameskip=False, log_to_file=False).env_steps == 256
    assert not (RUN / "sf_log.txt").exists()


def test_workers_run_at_the_niceness_asked_for():
    def make():
        return Steady(length=1, pay=os.nice(0))

    result = sf_core.train(make, train_for_env_steps=1, num_workers=1, default_niceness=1)
    assert result.mean_reward == min(19, os.nice(0) + 1)


def test_a_rewards_sign_is_learned_from_and_its_size_is_scored():
    result = train_quickly(lambda: Steady(length=1, truncates=False, pay=-30.0), 5000, reward_sign=True)
    assert sf_core.load_policy(RUN).value([1.0]) == pytest.approx(-1, abs=0.05)
    assert result.mean_reward == -30


@pytest.mark.parametrize(
    "flags", [{"with_vtrace": True}, {"optimizer": "lamb", "learning_rate": 0.03, "policy_head_gain": 1}], ids=str
)
def test_vtrace_and_lamb_learn_the_memory_task(flags):
    assert run_command("train", **RECALL | flags, serial_mode=True) == 0
    assert curve("reward/reward")[-1] > 0.9
