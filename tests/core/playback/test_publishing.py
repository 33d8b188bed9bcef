"""The real Hub client, against a stand-in. It reads its endpoint when imported, so each push is a new process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import vizdoom
from huggingface_hub import ModelCard
from running import RECALL, RUN, SMALL_DOOM, TRUST, average_reward, run_command, run_program, run_python, train_quickly
from stand_in_hub import Repository
from toy_envs import Recall

import sf_core
from sf_core.config.commands import PushConfig
from sf_core.playback.publication import CardFacts, model_card


def push(**flags):
    return run_program("sf_core", "enjoy", "--push_to_hub", env=RECALL["env"], **flags)


def test_the_main_job_from_training_to_a_download_that_plays(hub, tmp_path, capsys):
    small = {"num_envs_per_worker": 2, "batch_size": 64, "rnn_size": 16, "train_for_env_steps": 4096}
    assert run_command("train", env="doom_basic", **small, train_dir=tmp_path / "train_dir") == 0
    (RUN / "notes.txt").write_text("private")
    (tmp_path / "secret").write_text("private")
    (RUN / ".summary/0/events.out.tfevents.0.link").symlink_to(tmp_path / "secret")

    status, output = run_program("sf_examples.enjoy_vizdoom", "--save_video", "--push_to_hub", video_frames=40)
    assert status == 0, output
    assert output.index("tester/sample-forge-doom_basic") < output.index("Episode 1:") < output.index("Episode 10:")
    repository = hub.repositories["tester/sample-forge-doom_basic"]
    (checkpoint,) = RUN.glob("checkpoint_p0/*.pth")
    assert not repository.private
    assert sorted(repository.files) == [
        ".summary/0/events.out.tfevents.0000000000",
        "README.md",
        "cfg.json",
        f"checkpoint_p0/{checkpoint.name}",
        "config.json",
        "learning_curve.png",
        "replay.mp4",
    ]
    assert repository.files["replay.mp4"] == (RUN / "replay.mp4").read_bytes()
    assert not any(str(tmp_path).encode() in contents for contents in repository.files.values())
    assert json.loads(repository.files["config.json"])["rnn_size"] == 16
    (result,) = ModelCard(repository.files["README.md"].decode()).data.eval_results
    assert float(result.metric_value.split()[0]) == pytest.approx(average_reward(output), abs=0.006)

    capsys.readouterr()
    assert run_command("enjoy", seed=3, max_num_episodes=2) == 0
    status, output = run_program(
        "sf_core", "enjoy", "tester/sample-forge-doom_basic", *TRUST, seed=3, max_num_episodes=2
    )
    assert "train_dir/tester/sample-forge-doom_basic/checkpoint_p0" in output
    assert average_reward(output) == average_reward(capsys.readouterr().out)


def test_the_card_of_an_agent_for_own_code_has_the_raw_score_and_says_what_it_needs(hub):
    train_quickly(Recall, 2048, reward_scale=0.01)
    script = "import sf_core, toy_envs; sf_core.main(['enjoy', '--push_to_hub', '--seed=0'], env=toy_envs.Recall)"
    output = run_python("-c", script).stdout
    card = hub.repositories["tester/sample-forge-Recall"].files["README.md"].decode()
    assert float(ModelCard(card).data.eval_results[0].metric_value.split()[0]) == average_reward(output) >= 0.1
    assert "passes that code to `sf_core.main`" in card and "--env" not in card


def test_a_private_repository(hub, recall_run):
    assert push(hf_repository="mine", hf_private=True)[0] == 0
    assert hub.repositories["tester/mine"].private


def test_pushing_again_replaces_the_agent_and_nothing_else(hub, recall_run):
    earlier = {"checkpoint_p0/checkpoint_999999999_9.pth": b"", "checkpoint_plot.png": b"mine"}
    hub.repositories["tester/mine"] = repository = Repository(files=earlier)
    assert push(hf_repository="tester/mine")[0] == 2  # it does not say which env its agent is for
    repository.files["config.json"] = b'{"env": "toy_envs:Recall-v0"}'
    assert push(hf_repository="tester/mine")[0] == 0
    assert [name for name in repository.files if name.endswith(".pth")] == [
        "checkpoint_p0/checkpoint_000000098_25088.pth"
    ]
    assert repository.files["checkpoint_plot.png"] == b"mine"


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        ("", {}, "hf auth login"),
        ("hf_expired", {}, "hf auth login"),
        ("hf_reader", {}, "read-only"),
        ("hf_writer", {"hf_repository": "a/b/$(c)"}, "USER/NAME"),
        ("hf_writer", {"hf_repository": "open", "hf_private": True}, "exists and is public"),
    ],
)
def test_what_can_be_refused_is_refused_before_playing(hub, recall_run, monkeypatch, token, flags, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories["tester/open"] = Repository()
    status, output = push(**flags)
    assert (status, output.count("\n")) == (2, 1) and message in output
    assert hub.repositories == {"tester/open": Repository()} and not (RUN / "replay.mp4").exists()


def test_a_refused_upload_keeps_the_video(hub, recall_run):
    hub.outages["repos/create"], hub.outage_reply = 1, (403, {"error": "You have no rights in this namespace"})
    status, output = push(hf_repository="lab/agent")
    assert status == 2 and "no rights in this namespace" in output and "Traceback" not in output
    assert (RUN / "replay.mp4").exists()


def test_the_card_reports_mean_and_spread_of_the_true_objective():
    episodes = [{"reward": 10.0, "true_objective": 2.0}, {"reward": 30.0, "true_objective": 5.0}]
    card = ModelCard(model_card("tester/agent", CardFacts("doom_basic", env_steps=1000), episodes, [], PushConfig()))
    (result,) = card.data.eval_results
    assert (result.dataset_type, result.metric_type, result.metric_value) == (
        "doom_basic",
        "mean_reward",
        "3.50 +/- 1.50",
    )
    assert "20.00 +/- 10.00" in card.text and "learning_curve" not in card.text


def test_push_builds_no_env_names_the_scripts_and_outlasts_an_outage(hub, recall_run):
    hub.outages["/commit"] = 1
    status, output = run_program("sf_core", "push", "-r", "tester/mine", "-d", str(recall_run), enjoy_script="my.play")
    assert status == 0 and "Trying again" in output
    card = ModelCard(hub.repositories["tester/mine"].files["README.md"].decode())
    assert card.data.eval_results is None and "replay.mp4" not in card.text
    assert "sample-forge pull tester/mine\npython -m my.play --experiment=mine" in card.text


def test_pull_takes_only_a_runs_files_and_writes_over_nothing(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    agent = {"cfg.json": b"{}", "checkpoint_p0/best_1_2_reward_-3.5.pth": b"first", "README.md": b"card"}
    hub.repositories["other/agent"] = Repository(files=agent | {"setup.py": b"", "checkpoint_p0/../../x.pth": b""})

    def pull():
        status, output = run_program("sf_core", "pull", "other/agent", *TRUST)
        assert status == 0, output
        return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}

    hub.outages["/resolve"] = 1
    assert pull() == pull() == {f"train_dir/agent/{name}": contents for name, contents in agent.items()}
    Path("train_dir/agent/cfg.json").write_text("mine")
    files = pull()
    assert (files["train_dir/agent/cfg.json"], files["train_dir/agent_old0001/cfg.json"]) == (b"{}", b"mine")


@pytest.mark.parametrize(
    ("token", "name", "status", "message"),
    [
        ("", "tester/secret", 2, "or it is private"),
        ("hf_reader", "tester/secret", 0, "Downloaded"),
        ("hf_reader", "tester/missing", 2, "There is no tester/missing"),
        ("hf_reader", "tester/empty", 2, "not an agent"),
        ("hf_reader", "../up", 2, "USER/NAME"),
        ("hf_reader", "tester/down", 1, "a fault of its own (status 503)"),
    ],
)
def test_pulling_what_is_private_missing_or_out_of_reach(hub, monkeypatch, token, name, status, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories = {"tester/secret": Repository(True, {"checkpoint_p0/a.pth": b"a"}), "tester/empty": Repository()}
    hub.outages["down"] = 99
    result, output = run_program("sf_core", "pull", name, *TRUST)
    assert (result, message in output, Path("train_dir").exists()) == (status, True, status == 0), output


@pytest.mark.parametrize("command", ["pull", "enjoy"])
@pytest.mark.parametrize(
    ("version", "trust", "refused"),
    [("2.9.1+cu128", [], True), ("2.7.0", ["--trust_author"], False), ("2.10.0", [], False)],
)
def test_a_pytorch_that_loads_unsafely_downloads_only_on_trust(monkeypatch, capsys, command, version, trust, refused):
    def reached(*arguments):
        raise sf_core.RunError("The Hub was reached.")

    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.setattr("sf_core.playback.hub.download", reached)
    assert sf_core.main([command, "other/agent", *trust]) == (2 if refused else 1)
    said = capsys.readouterr().err
    assert ("PyTorch 2.10 or newer, or add --trust_author" if refused else "The Hub was reached") in said
    assert said.count("\n") == 1


def test_a_scenario_of_ones_own_is_published_without_its_files_or_its_folder(hub, tmp_path):
    (folder := tmp_path / "secret plans").mkdir()
    shutil.copy(Path(vizdoom.scenarios_path, "basic.wad"), folder / "hall.wad")
    text = "doom_scenario_path = hall.wad\nepisode_timeout = 20\navailable_buttons = { ATTACK }\n"
    (scenario := folder / "hall.cfg").write_text(text)
    task = {"senses": "depth", "reward_shaping": "AMMO2=1", "doom_skill": 2, "doom_map": "map01"}
    assert run_command("train", **SMALL_DOOM | task | {"env": scenario}, train_for_env_steps=1, serial_mode=True) == 0
    scenario.write_text(text.replace("20", "40"))
    status, output = run_program("sf_core", "enjoy", "--push_to_hub", env=scenario)
    assert status == 2 and "this one differs" in output
    status, output = run_program("sf_core", "enjoy", "--push_to_hub", max_num_episodes=1)
    assert status == 0, output

    ((name, repository),) = hub.repositories.items()
    assert name == "tester/sample-forge-hall-cfg"
    assert not any(b"secret plans" in data or b"PWAD" in data for data in repository.files.values())
    card = repository.files["README.md"].decode()
    assert "Its doom_skill is `[2]`" in card and "own files" in card and "Sample Factory cannot" in card
    status, output = run_program("sf_core", "enjoy", name, *TRUST)
    assert status == 2 and "the file hall.cfg, which it lacks. Give its path as --env" in output
    status, output = run_program("sf_core", "enjoy", name, *TRUST, env=scenario, max_num_episodes=1)
    assert status == 0, output
