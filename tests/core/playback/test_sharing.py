"""What leaves the machine, and that it is the agent that was scored."""

import dataclasses
import io
import json
import socket
from pathlib import Path

import imageio_ffmpeg
import pytest
import torch
from running import RUN, run_command, run_program, train_quickly
from toy_envs import Wage

import sf_core
from sf_core import RunError, UsageError
from sf_core.envs.registry import offering
from sf_core.playback import hub as client
from sf_core.playback.video import recording
from sf_core.settings.loading import load_settings
from sf_core.settings.sharing import shared_settings

WAGE = "toy_envs:Wage"
SECRETS = {"password": "hunter2", "pin": 48151623, "account": {"user": "mallory"}}


def leaked(data):
    return [word for word in ("hunter2", "48151623", "mallory", "merger", "swordfish") if word.encode() in data]


def push(*flags):
    return run_program("sf_core", "push", "tester/agent", *flags)


def test_only_what_is_allowed_is_published_and_it_is_listed_first(hub):
    def callback(run):
        run.log("merger/price", 1)
        run.call_envs("__init__", 3.0, 7, "swordfish")

    train_quickly(WAGE, 512, env_kwargs=SECRETS | {"length": 7, "live": False}, callback=callback)
    status, output = push("--share", "length")
    files = hub.repositories["tester/agent"].files
    assert status == 0 and not leaked(b"".join(files.values())), output
    assert all(name in output.partition("Published")[0] for name in (*files, *SECRETS))
    config = json.loads(files["config.json"])
    assert config["env_kwargs"] == {**dict.fromkeys(SECRETS, "<withheld>"), "length": 7, "live": False}
    assert not {"git_hash", "signatures", "cli_args", "run_id", "identity"} & config.keys()
    (sent,) = (torch.load(io.BytesIO(data), weights_only=True) for name, data in files.items() if name.endswith(".pth"))
    assert sent["env_steps"] == 512 and "Sample Factory cannot play" in files["README.md"].decode()

    assert run_program("sf_core", "pull", "tester/agent", "--trust_author")[0] == 0
    with pytest.raises(UsageError, match="imports a Python module"):
        sf_core.evaluate("train_dir/agent", 1)
    with pytest.raises(UsageError, match="was not all published"):
        sf_core.evaluate("train_dir/agent", 1, env=WAGE)
    assert sf_core.evaluate("train_dir/agent", 1, env=WAGE, env_kwargs={}).mean == 21


def test_wandb_gets_no_command_line_path_or_host(offline_wandb):
    flags = {"env": WAGE, "env_kwargs": json.dumps(SECRETS), "train_for_env_steps": 256, "serial_mode": True}
    status, output = run_program("sf_core", "train", "--with_wandb", **flags)
    (folder,) = Path("wandb").glob("offline-run-*")
    sent = b"".join(path.read_bytes() for path in (*folder.glob("*.wandb"), *folder.glob("files/*")))
    assert status == 0 and b"score/reward" in sent and "without the values of password" in output, output
    assert not leaked(sent) and bytes(Path.cwd()) not in sent and b"--with_wandb" not in sent


@pytest.mark.parametrize(("first", "second"), [("CartPole-v1", "Acrobot-v1"), (lambda: Wage(1.0), lambda: Wage(2.0))])
def test_a_push_replaces_only_an_agent_for_the_same_env(hub, first, second):
    for budget in (256, 512):
        train_quickly(first, budget, score_episodes=0)
        assert push()[0] == 0
    before = dict(hub.repositories["tester/agent"].files)
    train_quickly(second, 256, score_episodes=0)
    status, output = push()
    assert status == 2 and "another env" in output and hub.repositories["tester/agent"].files == before


@pytest.mark.parametrize(
    "flags", [{"env_kwargs": "pay=9"}, {"env_wrappers": "TimeLimit(2)"}, {"env": "toy_envs:Steady"}]
)
def test_a_card_is_never_scored_in_another_env(flags, capsys):
    train_quickly(WAGE, 256)
    assert run_command("enjoy", push_to_hub=True, **flags) == 2 and "env of training" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [{}, {"env_agents": 2}])
def test_a_card_is_scored_only_in_the_env_that_the_same_code_makes(hub, flags):
    source = "from toy_envs import Wage\ndef make(**given): return Wage(1.0, **given)\n"
    Path("mine.py").write_text(source)
    assert run_program("sf_core", "train", env="mine:make", train_for_env_steps=256, serial_mode=True, **flags)[0] == 0
    enjoy = "sf_core", "enjoy", "--push_to_hub", "--hf_repository=tester/agent"
    Path("mine.py").write_text(source.replace("1.0", "100.0"))
    status, output = run_program(*enjoy)
    assert status == 2 and "env of training" in output and not hub.repositories, output
    Path("mine.py").write_text(source)
    assert run_program(*enjoy)[0] == 0 and "README.md" in hub.repositories["tester/agent"].files


def test_a_video_is_published_only_with_its_own_agent(hub):
    train_quickly(WAGE, 256)
    sf_core.record_video(RUN)
    assert push()[0] == 0 and "replay.mp4" in hub.repositories["tester/agent"].files
    train_quickly(WAGE, 512)
    assert push()[0] == 0 and "replay.mp4" not in hub.repositories["tester/agent"].files


@pytest.mark.parametrize("arguments", ["enjoy notes/plan", "enjoy notes/typo", "pull notes/plan", "enjoy gone/a.pth"])
def test_a_local_name_is_not_sent_to_the_hub(hub, arguments):
    Path("notes").mkdir()
    Path("notes/plan").touch()
    assert run_program("sf_core", *arguments.split())[0] == 2 and not hub.requests


def token_for(name, *rights):
    return {"accessToken": {"fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": rights}]}}}


@pytest.mark.parametrize(
    ("user", "may_write"),
    [
        ({"orgs": [{"name": "lab", "roleInOrg": "read"}]}, False),
        ({"orgs": [{"name": "lab", "roleInOrg": "contributor"}]}, True),
        ({"auth": token_for("lab", "repo.content.read")}, False),
        ({"auth": token_for("tester", "repo.write")}, False),
        ({"auth": token_for("lab/agent", "repo.write")}, True),
    ],
)
def test_the_right_to_write_is_checked_before_playing(user, may_write, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    monkeypatch.setattr(client.HfApi, "whoami", lambda self: {"name": "tester", "orgs": [{"name": "lab"}]} | user)
    if may_write:
        assert client.check_destination("lab/agent", "env", False).repository == "lab/agent"
    else:
        with pytest.raises(UsageError, match=r"may (only read|not write)"):
            client.check_destination("lab/agent", "env", False)


def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = client.HfApi(endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(client, "HfApi", lambda: api)
        with pytest.raises(RunError, match="no answer from the Hub"):
            client.download("tester/agent", list)


@pytest.mark.parametrize(
    "wrappers", [[], ["MaxAndSkipObservation(4)"], ["MaxAndSkipObservation(3)", "ClipReward(0, 1)"]]
)
def test_a_video_has_a_frame_for_each_tick(wrappers):
    train_quickly(WAGE, 256, env_kwargs={"length": 20}, env_wrappers=wrappers)
    assert imageio_ffmpeg.count_frames_and_secs(sf_core.record_video(RUN)) == (20, pytest.approx(2, abs=0.15))


@pytest.mark.parametrize("shape", [(8, 400), (3000, 1)])
def test_two_recordings_of_a_thin_frame_each_leave_a_whole_video(shape):
    frame, path = torch.zeros(*shape, 3, dtype=torch.uint8).numpy(), Path("replay.mp4")
    with recording(path, 10, 100) as outer:
        outer.show(frame)
        with recording(path, 10, 100) as inner:
            inner.show(frame)
        assert imageio_ffmpeg.count_frames_and_secs(path)[0] == 1
        outer.show(frame)
    assert imageio_ffmpeg.count_frames_and_secs(path)[0] == 2


def test_a_frame_that_is_not_ready_is_left_out_of_the_video():
    class Late(Wage):
        def render(self):
            return super().render() if self.steps > 1 else None

    train_quickly(Late, 256)
    assert sf_core.main(["enjoy", "--save_video", "--max_num_episodes=1"], env=Late) == 0
    assert imageio_ffmpeg.count_frames_and_secs(RUN / "replay.mp4")[0] == 6


def test_a_familys_text_flags_are_not_shared_even_at_their_defaults():
    @dataclasses.dataclass(frozen=True)
    class Options:
        size: int = sf_core.flag(3, "")
        user: str = sf_core.flag("mallory", "")
        password: str = sf_core.flag("", "")

    with offering(sf_core.EnvFamily(("mine",), lambda *_: Wage(), Options)):
        shared = shared_settings(load_settings({"env": "mine", "size": 5, "password": "hunter2"}))
    assert not leaked(json.dumps(shared.values).encode()) and (shared.values["size"], shared.withheld) == (
        5,
        ["password"],
    )
