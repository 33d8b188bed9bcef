import contextlib
import itertools
import json
import math
import signal
import sqlite3
import statistics
import threading
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import stand_in_slurm
from filelock import FileLock
from running import PROMISED_SECONDS, Program, run_program, spec_like, wait_until
from toy_envs import Strict

import sf_core
from sf_core.ppo.flags import PPO_SPEC
from sf_core.settings.algorithms import training_flags
from sf_core.settings.loading import load_settings
from sf_core.storage.summaries import Point
from sf_core.tuning.stages import seconds_of
from sf_core.tuning.study import parse_space

SEARCH = Path("train_dir/search")

# It stands in for training. Its score rises to 1 - |gamma - 0.7|, and takes gae_lambda x 100 seconds to do so.
# A clip ratio of 0.3 is lucky on the trials' seeds alone, and one of 0.4 fails. With $HOLD, trial 1 waits.
# The trial that $POOR names scores 0, and never ends by itself. A run waits if its path matches $STUCK, and fails if it
# matches $BROKEN. One that matches $SPOILT scores $SCORE.
CURVES = """
import os, pathlib, re, sys, time
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
given = dict(each[2:].partition("=")[::2] for each in sys.argv[1:] if each.startswith("--"))
run = pathlib.Path(given["train_dir"], given["experiment"])
with (run / "starts").open("a") as file:
    print(os.getpid(), file=file)
matches = lambda name: re.search(os.getenv(name, "^$"), str(run))
while os.getenv("HOLD") and run.name == "0001" or matches("STUCK"):
    time.sleep(0.1)
if given.get("ppo_clip_ratio") == "0.4" or matches("BROKEN"):
    sys.exit("Error: the simulator broke")
best = 1 - abs(float(given.get("gamma", 0.7)) - 0.7)
best += given.get("ppo_clip_ratio") == "0.3" and "trials" in run.parts
best *= run.name != os.getenv("POOR")
best = float(os.environ["SCORE"]) if matches("SPOILT") else best
(run / ".summary" / "0").mkdir(parents=True, exist_ok=True)
with (run / ".summary" / "0" / f"events.out.tfevents.{time.time()}").open("wb") as file:
    for point in range(1, 21):
        event = Event(step=point * int(given["summary_every_env_steps"]))
        values = {"reward/reward": best * point / 20, "perf/seconds": float(given.get("gae_lambda", 1)) * 5 * point}
        for tag, value in (values | ({"eval/reward": best} if point == 20 else {})).items():
            event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(file).write(event.SerializeToString())
        file.flush()
        while point == 8 and run.name == os.getenv("POOR"):
            time.sleep(0.1)
"""


@pytest.fixture
def script():
    Path("curves.py").write_text(CURVES)
    return {"train_script": "curves", "device": "cpu", "max_parallel": 2, "num_seeds": 2, "finalists": 2}


def stored(folder=SEARCH):
    return optuna.load_study(study_name="search", storage=f"sqlite:///{folder}/study.db").trials


def test_a_poor_trial_is_pruned_and_leaves_no_process(script, monkeypatch):
    monkeypatch.setenv("POOR", "0005")
    best = sf_core.search(trials=7, search_space={"gae_lambda": (0.1, 0.9)}, **script | {"max_parallel": 1})
    assert [each["state"] for each in best.trials] == ["complete"] * 5 + ["pruned", "complete"]
    assert stored()[5].state.name == "PRUNED" and "below the median" in best.trials[5]["note"]
    assert not any(Path("/proc", file.read_text().strip()).exists() for file in SEARCH.rglob("starts"))


def test_a_search_finds_the_optimum_and_learns_to_avoid_what_fails(script, monkeypatch):
    monkeypatch.setattr("sf_core.tuning.study.UNPRUNED_TRIALS", 30)  # so that no timing changes what is drawn
    script["max_parallel"] = 1
    space = {"gamma": [0.0, 0.7, 0.8], "ppo_clip_ratio": [0.1, 0.2, 0.4], "encoder_mlp_layers": [[8], [4, 4]]}
    best = sf_core.search(trials=24, search_space=space, **script, seed=3, env_kwargs={"map": None, "name": 'a "é'})
    assert best.settings["gamma"] == 0.7 and best.scores == [1, 1] and best.confidence_interval == (1, 1)
    assert [each["number"] for each in best.trials] == list(range(24)) and best.plot.read_bytes().startswith(b"\x89PNG")
    for trial in best.trials:
        assert (trial["state"] == "failed") == (trial["ppo_clip_ratio"] == 0.4) == ("simulator broke" in trial["note"])
        assert trial["score"] == (
            pytest.approx(1 - abs(trial["gamma"] - 0.7)) if trial["state"] == "complete" else None
        )
    assert 0 < sum(each.state.name == "FAIL" for each in stored()) < 10

    written = tomllib.loads(best.config.read_text())
    assert json.loads(written.pop("env_kwargs")) == {"map": None, "name": 'a "é'}
    assert written == json.loads(json.dumps({"device": "cpu", "train_for_env_steps": 100_000, **best.settings}))


def test_a_lucky_trial_loses_on_new_seeds(script):
    space = {"gamma": [0.5, 0.7], "ppo_clip_ratio": [0.3]}
    first = sf_core.search(trials=1, search_space=space, **script, quiet=True)
    assert first.trials[0]["score"] == pytest.approx(first.mean + 1)  # its own luck is not in the reported mean
    seeds = [json.loads(file.read_text())["flags"]["seed"] for file in SEARCH.rglob("sweep.json")]
    assert len(set(seeds)) == 3 and min(seeds) > 1000


def test_the_goal_can_be_the_shortest_time_to_a_score(script):
    space = {"gamma": [0.7, 0.4], "gae_lambda": (0.1, 0.9)}
    best = sf_core.search(trials=6, search_space=space, target_score=0.78, **script)
    reached = [trial for trial in best.trials if trial["state"] == "complete"]
    assert all(each["gamma"] == 0.7 and each["score"] == pytest.approx(80 * each["gae_lambda"]) for each in reached)
    assert best.mean == pytest.approx(min(each["score"] for each in reached)) and len(reached) < 6
    assert all(trial["score"] is None for trial in best.trials if trial not in reached)
    with pytest.raises(sf_core.RunError, match=r"No trial reached 2\. The best was"):
        sf_core.search(trials=1, search_space=space, target_score=2, **script, experiment="far")


def test_the_clock_of_a_resumed_run_goes_on():
    curves = {"perf/seconds": [Point(step, value, 0) for step, value in enumerate([2, 5, 1, 3, 2])]}
    assert [seconds_of(curves, step) for step in range(5)] == [2, 5, 6, 8, 10]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_search_resumes_its_trials_and_can_be_extended(script, stop, monkeypatch, capsys):
    arguments = "search", "--search_space", "gamma=0.5:0.9"
    monkeypatch.setenv("HOLD", "1")
    with Program("sf_core", *arguments, **script, trials=3) as program:
        wait_until(lambda: "Trial 2:" in program.output)
        program.process.send_signal(stop)
        assert program.wait() == (130 if stop == signal.SIGINT else -9)
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)
    before = stored()
    assert [each.state.name for each in before] == ["COMPLETE", "RUNNING", "COMPLETE"]

    monkeypatch.delenv("HOLD")
    (lock := FileLock(SEARCH / "trials/0001/.lock", thread_local=False)).acquire()  # as a job that runs on would
    threading.Timer(2, lock.release).start()
    best = sf_core.search(search_space={"gamma": (0.5, 0.9)}, **script, trials=5)
    assert not lock.is_locked
    after = stored()
    assert [each.params for each in after[:3]] == [each.params for each in before]
    assert len({each.params["gamma"] for each in after}) == 5 and all(each["score"] for each in best.trials)
    assert [len(file.read_text().split()) for file in sorted(SEARCH.glob("trials/*/starts"))] == [1, 2, 1, 1, 1]
    with pytest.raises(sf_core.UsageError, match="began with --rollout at the default, not 8"):
        sf_core.search(search_space={"gamma": (0.5, 0.9)}, **script, rollout=8)


def test_a_time_budget_ends_the_search_and_is_not_spent_twice(script):
    flags = {"search_space": {"gamma": (0.5, 0.9)}, "search_seconds": 4, "train_dir": "a ?%20#b", **script}
    best = sf_core.search(**flags)
    assert best.trials and sf_core.search(**flags) == best


def starts(pattern):
    return [len(file.read_text().split()) for file in sorted(SEARCH.glob(f"{pattern}/starts"))]


def test_the_time_limit_ends_a_first_trial_which_more_time_resumes(script, monkeypatch):
    flags = {"search_space": {"gamma": (0.5, 0.9)}, "trials": 1, **script}
    monkeypatch.setenv("STUCK", "trials")
    began = time.monotonic()
    with pytest.raises(sf_core.RunError, match="2 s of --search_seconds were up before any trial had a result"):
        sf_core.search(**flags, search_seconds=2)
    assert time.monotonic() - began < 2 + PROMISED_SECONDS
    assert not Path("/proc", (SEARCH / "trials/0000/starts").read_text().strip()).exists()
    monkeypatch.delenv("STUCK")
    assert len(sf_core.search(**flags, search_seconds=100).scores) == 2 and starts("trials/*") == [2]


@pytest.mark.parametrize(("stuck", "stage"), [("finalists", "trials"), ("0000/seed=1500001", "finalists")])
def test_the_time_limit_ends_the_finalists_and_only_equal_seeds_are_compared(script, monkeypatch, stuck, stage):
    monkeypatch.setenv("STUCK", stuck)
    best = sf_core.search(search_space={"gamma": (0.5, 0.9)}, trials=2, search_seconds=8, **script)
    assert best.scores == [pytest.approx(max(1 - abs(each["gamma"] - 0.7) for each in best.trials))]
    assert stage in best.run_dirs[0].parts and ("no time" in best.config.read_text()) == (stage == "trials")


def test_another_target_judges_the_trials_again_without_training_them(script):
    flags = {"search_space": {"gae_lambda": (0.1, 0.9)}, "trials": 3, **script}
    with pytest.raises(sf_core.RunError, match=r"The best was 1\.00\. Lower --target_score"):
        sf_core.search(**flags, target_score=2)
    for target, seconds in ((0.5, 50), (0.78, 80)):
        best = sf_core.search(**flags, target_score=target)
        expected = [seconds * each["gae_lambda"] for each in best.trials]
        assert [each["score"] for each in best.trials] == pytest.approx(expected) and starts("trials/*") == [1, 1, 1]
        assert best.mean == pytest.approx(min(expected))
    with pytest.raises(sf_core.UsageError, match="Choose another --experiment"):
        sf_core.search(**flags)


def test_scores_of_an_evaluation_and_of_a_curve_are_not_mixed(script):
    flags = {"search_space": {"gamma": (0.5, 0.9)}, "trials": 1, **script}
    sf_core.search(**flags)
    with pytest.raises(sf_core.UsageError, match="--metric at eval/reward, not reward/reward"):
        sf_core.search(**flags, metric="reward/reward")


def test_trials_that_failed_for_a_flag_since_corrected_use_none_of_the_budget(script):
    flags = {"search_space": {"gamma": (0.5, 0.9)}, "trials": 1, **script}
    with pytest.raises(sf_core.RunError, match="simulator broke"):
        sf_core.search(**flags, ppo_clip_ratio=0.4)
    assert [each["state"] for each in sf_core.search(**flags).trials] == ["failed", "complete"]


@pytest.mark.parametrize(("score", "target"), [("nan", None), ("inf", None), ("inf", 0.5)])
def test_a_curve_that_is_not_finite_neither_wins_nor_ends_the_search(script, monkeypatch, score, target):
    monkeypatch.setenv("SPOILT", "trials/0000")
    monkeypatch.setenv("SCORE", score)
    best = sf_core.search(search_space={"gamma": (0.5, 0.9)}, trials=2, target_score=target, **script)
    assert "not a finite number" in best.trials[0]["note"] and best.settings["gamma"] == best.trials[1]["gamma"]


def test_the_winners_mean_hides_no_run(script, monkeypatch):
    flags = {"search_space": {"gamma": [0.7]}, "trials": 1, **script}
    monkeypatch.setenv("SPOILT", "seed=1500001")
    monkeypatch.setenv("SCORE", "0")
    best = sf_core.search(**flags, target_score=0.5, experiment="target")
    assert best.scores == [50] and best.mean == 50 + 100  # the seed that missed the target trained for 100 s
    monkeypatch.setenv("BROKEN", "seed=1500001")
    with pytest.raises(sf_core.RunError, match=r"result on every new seed.*simulator broke"):
        sf_core.search(**flags)
    assert not (SEARCH / "best.toml").exists()


def test_a_reader_of_the_study_does_not_hold_up_the_search(script):
    flags = {"search_space": {"gamma": (0.5, 0.9)}, **script}
    sf_core.search(**flags, trials=2)
    with contextlib.closing(sqlite3.connect(SEARCH / "study.db")) as reader:
        sf_core.search(**flags, trials=3)
        unfinished = reader.execute("SELECT number FROM trials ORDER BY trial_id")
        assert unfinished.fetchone() == (0,)
        assert len(sf_core.search(**flags, trials=4).trials) == 4
        assert unfinished.fetchall() == [(1,), (2,)]
    assert [each.state.name for each in stored()] == ["COMPLETE"] * 4


def test_a_study_that_cannot_be_read_is_named_and_left_alone(script, monkeypatch):
    monkeypatch.setattr("sf_core.tuning.study.LOAD_SECONDS", 0.1)
    SEARCH.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(SEARCH / "study.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sf_core.UsageError, match=r"it is locked\. Close the program"):
            sf_core.search(**script)
    (SEARCH / "study.db").write_text(damage := "not a database" * 100)
    with pytest.raises(sf_core.UsageError, match="cannot be opened: file is not a database"):
        sf_core.search(**script)
    assert (SEARCH / "study.db").read_text() == damage


def test_a_search_whose_trials_all_fail_ends_with_their_reason(script):
    with pytest.raises(sf_core.RunError, match=r"10 trials in a row failed.*simulator broke"):
        sf_core.search(search_space={"gamma": (0.5, 0.9)}, ppo_clip_ratio=0.4, **script)


def test_a_search_runs_on_slurm_and_cancels_what_it_has_decided(script, monkeypatch, tmp_path):
    stand_in_slurm.install(tmp_path / "slurm", monkeypatch)
    Path("curves.py").write_text(CURVES + "time.sleep(60)")
    flags = script | {"backend": "slurm", "trials": 2, "finalists": 1, "target_score": 0.5}
    status, output = run_program("sf_core", "search", "--search_space", "gae_lambda=0.1:0.9", **flags)
    assert status == 0 and "2 of 2" in output, output
    assert tomllib.loads((SEARCH / "best.toml").read_text())["gae_lambda"] == pytest.approx(
        min(trial.params["gae_lambda"] for trial in stored()), abs=1e-3
    )


def test_real_trials_get_the_callers_code_and_the_result_trains(capsys):
    spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    gym.register("OnlyHere-v0", lambda: Strict(*spaces, float), disable_env_checker=True)
    flags = {"train_for_env_steps": 6000, "serial_mode": True, "finalists": 1, "num_seeds": 2, "quiet": True}
    flags |= {"preset": "basic"}  # whose batches are small enough for this budget
    try:
        best = sf_core.search(
            lambda: gym.make("OnlyHere-v0"), trials=3, search_space={"learning_rate": [0, 0.01]}, **flags
        )
        assert capsys.readouterr().out == "" and {each["learning_rate"] for each in best.trials} == {0, 0.01}
        assert best.settings == {"learning_rate": 0.01} and best.mean == statistics.fmean(best.scores) > 0.9
        assert sf_core.train(lambda: gym.make("OnlyHere-v0"), config=best.config).mean_reward > 0.9
        with pytest.raises(sf_core.UsageError, match=r"began with your env at OnlyHere-v0 \w+, not CartPole-v1"):
            sf_core.search(
                lambda: gym.make("CartPole-v1"), trials=3, search_space={"learning_rate": [0, 0.01]}, **flags
            )
    finally:
        del gym.registry["OnlyHere-v0"]
    assert sf_core.load_policy(best.run_dirs[0]).act([0.5], deterministic=True)[0] == 1


def test_the_first_trial_has_the_defaults_for_the_searchs_own_budget():
    flags = {"serial_mode": True, "search_seconds": 0.5, "max_parallel": 1}
    with pytest.raises(sf_core.RunError, match="were up before any trial had a result"):
        sf_core.search("CartPole-v1", **flags)
    assert stored()[0].params["learning_rate"] == 0.005


def test_only_the_values_that_trials_use_must_be_valid():
    flags = {"rollout": 48, "train_for_env_steps": 1, "serial_mode": True, "pbt_mix_policies_in_one_env": True}
    best = sf_core.search("CartPole-v1", trials=1, num_seeds=1, search_space={"batch_size": [96, 192]}, **flags)
    assert best.settings["batch_size"] in (96, 192)


def test_every_built_in_setting_is_valid_and_given_flags_are_left_alone():
    space = parse_space(None, training_flags(), {"gamma": 0.5})
    assert space.keys() == PPO_SPEC.search_space.keys() - {"gamma"} and space["learning_rate"].is_logarithmic
    spec = spec_like(has_images=False)
    for rollout, size in itertools.product(space["rollout"].values, space["batch_size"].values):
        config = load_settings({"env": "CartPole-v1", "rollout": rollout, "batch_size": size}).for_env(spec).config
        assert (config.batch.rollout, config.batch.batch_size) == (rollout, size)


@pytest.mark.parametrize(("low", "high"), [(1e-5, 1e-2), (0.99, 0.9999), (-5.0, 5.0), (1000.0, 1001.0)])
def test_rounding_keeps_a_range_fine_and_inside_its_ends(low, high):
    (dimension,) = parse_space({"obs_subtract_mean": f"{low}:{high}"}, training_flags(), {}).values()
    values = [dimension.from_param(low + (high - low) * step / 50) for step in range(51)]
    assert len(set(values)) == 51 and math.isclose(values[0], low) and values[-1] <= high


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--search_space lerning_rate=1:2", "Did you mean --learning_rate"),
        ("--search_space gamma=0.9:2", "--gamma must be at most 1"),
        ("--search_space gamma=0.9:0.5", "the lower first"),
        ("--search_space seed=1:5", "cannot vary seed"),
        ("--gamma=0.9 --search_space gamma=0.5,0.6", "also in --search_space"),
        ("--rollout=48", "--batch_size"),
        ("--env=CartPol-v1", "CartPole"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(arguments, message, capsys):
    assert sf_core.main(["search", "--env=CartPole-v1", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())
