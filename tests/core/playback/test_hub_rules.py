"""Publishing within the Hub's rules for cards, names and rates, which the stand-in enforces."""

import types

import pytest
from huggingface_hub import ModelCard
from running import RUN, run_program
from stand_in_hub import card_errors, name_error

from sf_core import RunError
from sf_core.config.commands import PushConfig
from sf_core.playback import hub as client
from sf_core.playback.publication import CardFacts, model_card

EPISODES = [{"reward": 1.0, "len": 1.0}]


@pytest.mark.parametrize(
    ("env", "dataset"),
    [
        ("doom_basic", "doom_basic"),
        ("ALE/Pong-v5", "ALE/Pong-v5"),
        ("minigrid:MiniGrid-Empty-v0", "MiniGrid-Empty-v0"),
        ("<make_env>", "make_env"),
        ("a/b/c `d`\n# e", "a-b-c-d-e"),
        ("迷路", "env"),
    ],
)
def test_any_envs_card_is_valid_and_tagged(env, dataset):
    text = model_card("tester/agent", CardFacts(env, env_steps=1), EPISODES, [], PushConfig())
    data = ModelCard(text).data
    assert not list(card_errors(text)) and data.eval_results[0].dataset_type == dataset
    assert (dataset in data.tags) == (env != "<make_env>") and "\n# e" not in ModelCard(text).text
    assert list(card_errors(text.replace(f"type: {dataset}", "type: <make_env>")))


@pytest.mark.parametrize("env", ["迷路", "x" * 82 + "/y" * 20, "<lambda>", "pkg.mod:Env--v0.git"])
def test_the_default_repository_has_a_valid_name(env, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    monkeypatch.setattr(client.HfApi, "whoami", lambda self: {"name": "tester"})
    owner, name = client.check_destination(None, env, False).repository.split("/")
    assert owner == "tester" and not name_error(name)


def test_an_organisation_of_the_users_is_accepted_and_another_is_refused_before_playing(hub, recall_run):
    flags = "sf_core", "enjoy", "--env=toy_envs:Recall-v0", "--push_to_hub"
    status, output = run_program(*flags, hf_repository="rival/agent")
    assert status == 2 and "with tester/ or lab/" in output and not (RUN / "replay.mp4").exists()
    status, output = run_program(*flags, hf_repository="lab/agent")
    assert status == 0 and "README.md" in hub.repositories["lab/agent"].files, output


@pytest.mark.parametrize("header", [("RateLimit", '"api";r=0;t=2'), ("Retry-After", "2")])
def test_a_rate_limit_is_waited_out(hub, recall_run, header):
    hub.outages["repos/create"], hub.outage_reply = 1, (429, {"error": "Too many requests"}, header)
    status, output = run_program("sf_core", "push", "tester/agent")
    first, second = (moment for moment, path in hub.requests if "repos/create" in path)
    assert status == 0 and second - first >= 2, output


@pytest.mark.parametrize(
    ("status", "headers", "waits", "remedy"),
    [
        (429, {"RateLimit": '"api";r=0;t=280'}, [280, 280], "rate limit is reached. Try again in 5 minutes"),
        (429, {"Retry-After": "3600"}, [], "Try again in 60 minutes"),
        (502, {"RateLimit": '"api";r=90;t=280'}, [1, 4], "a fault of its own"),
        (400, {}, [], "rejected the request"),
    ],
)
def test_a_failure_names_its_real_cause(monkeypatch, status, headers, waits, remedy):
    def call():
        error = OSError("No")
        error.response = types.SimpleNamespace(status_code=status, headers=headers)
        raise error

    monkeypatch.setattr(client.time, "sleep", (slept := []).append)
    with pytest.raises(RunError, match=remedy):
        client._attempt("Publishing", call)
    assert slept == waits
