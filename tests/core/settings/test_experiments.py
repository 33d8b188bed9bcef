"""One run is one experiment: which folder a command gets, what a resume may change, and whose run is trusted."""

import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from running import AIM, RUN, Program, checkpoints, curve, run_command, train_quickly
from toy_envs import Steady, Wage

import sf_core
from sf_core import UsageError
from sf_core.commands import command, for_training, sweep_with
from sf_core.settings.loading import load_settings

WAGE = "toy_envs:Wage"


def paying(amount):
    def make():
        env = Wage()
        env.set_pay(amount)
        return gym.wrappers.TimeLimit(env, 100)

    return make


def files_in(run):
    return {path: path.read_bytes() for path in run.rglob("*.pth")}


@pytest.mark.parametrize(
    ("first", "second", "score"),
    [
        ({}, {"seed": 2}, 21),
        ({}, {"learning_rate": 1e-6}, 21),
        ({"gamma": 0.5}, {}, 21),
        ({}, {"env_kwargs": {"pay": 5}}, 35),
        ({"env_wrappers": ["TimeLimit(2)"]}, {}, 21),
        ({"env": lambda: Wage(1.0)}, {"env": lambda: Wage(2.0)}, 14),
        ({"env": paying(1.0)}, {"env": paying(4.0)}, 28),
        ({"env": "CartPole-v1"}, {}, 21),
    ],
)
def test_another_experiment_gets_its_own_folder_and_each_command_finds_its_own_again(first, second, score):
    first, second = ({"env": WAGE} | each for each in (first, second))
    assert train_quickly(steps=256, **first).run_dir.name == "default_experiment"
    before, result = files_in(RUN), train_quickly(steps=256, **second)
    assert (result.run_dir.name, result.mean_reward) == ("default_experiment_2", score) and files_in(RUN) == before

    for flags, name in ((first, "default_experiment"), (second, "default_experiment_2")):
        longer = train_quickly(steps=512, **flags)
        assert longer.run_dir.name == name and [each["env_steps"] for each in checkpoints(run=longer.run_dir)] == [
            256,
            512,
        ]


def test_an_edit_to_the_envs_code_is_another_experiment_and_a_comment_is_not():
    def version(body):
        scope = {"Wage": Wage}
        exec(f"class Mine(Wage):\n    def step(self, action):\n        {body}", scope)
        return train_quickly(scope["Mine"], 256)

    assert version("return *Wage.step(self, action)[:1], 1.0, True, False, {}").mean_reward == 1
    assert version("return *Wage.step(self, action)[:1], 1.0, True, False, {}  # same").run_dir.name == RUN.name
    assert version("return *Wage.step(self, action)[:1], 2.0, True, False, {}").mean_reward == 2


@pytest.mark.parametrize("behavior", ["overwrite", "restart"])
@pytest.mark.parametrize("other", ["CartPole-v1", lambda: Steady()])
def test_starting_again_without_a_name_clears_only_an_agent_for_the_same_env(behavior, other):
    train_quickly(other, 256)
    before = files_in(RUN)
    for gamma in (0.5, 0.9):
        run = train_quickly(lambda: Wage(), 256, gamma=gamma, restart_behavior=behavior).run_dir
        assert run.name == "default_experiment_2" and json.loads((run / "config.json").read_text())["gamma"] == gamma
    assert files_in(RUN) == before and Path(f"{run}_old0001").exists() == (behavior == "restart")


def test_starting_again_takes_the_run_of_the_same_settings_and_never_guesses():
    first, second = (train_quickly(WAGE, 512, gamma=gamma).run_dir for gamma in (0.5, 0.9))
    before = files_in(first)
    assert train_quickly(WAGE, 256, gamma=0.9, restart_behavior="overwrite").run_dir == second
    with pytest.raises(UsageError, match="could mean default_experiment or default_experiment_2"):
        train_quickly(WAGE, 1024, restart_behavior="overwrite")
    assert files_in(first) == before and [each["env_steps"] for each in checkpoints(run=second)] == [256]


@pytest.mark.parametrize("behavior", ["resume", "overwrite"])
def test_a_clone_for_another_env_gets_its_own_folder(behavior):
    for name, env in enumerate([lambda: Steady(), lambda: Wage()], 1):
        teacher = train_quickly(env, 256, experiment=f"teacher {name}").run_dir
        data = list(sf_core.collect(teacher, env=env, steps=64, rollout=8, seed=0))
        sf_core.clone(env, demonstrations=data, clone_epochs=1, restart_behavior=behavior)
    assert sf_core.evaluate(RUN, 1, env=Steady, num_workers=1).episodes
    assert sf_core.evaluate(f"{RUN}_2", 1, env=Wage, num_workers=1).mean == 21


def test_playback_without_a_name_takes_the_latest_and_says_which(capsys):
    for pay in (1, 2, 1):
        train_quickly(WAGE, 256, env_kwargs={"pay": pay})
        capsys.readouterr()
        assert run_command("enjoy", max_num_episodes=1) == 0
        assert f"Avg episode reward: {7 * pay}.000" in (said := capsys.readouterr().out)
    assert "default_experiment, the latest of 2" in said


def test_an_experiment_does_not_take_over_one_that_finished_while_it_was_starting(monkeypatch):
    from sf_core.launch import train

    flags = {"serial_mode": True, "train_for_env_steps": 512}

    def after_the_other(*arguments):
        monkeypatch.setattr(train, "prepare_job", prepare_job)
        sf_core.train(WAGE, seed=2, **flags)
        return prepare_job(*arguments)

    prepare_job = train.prepare_job
    monkeypatch.setattr(train, "prepare_job", after_the_other)
    sf_core.train(WAGE, seed=1, **flags)
    assert sorted(json.loads(path.read_text())["seed"] for path in Path("train_dir").glob("*/config.json")) == [1, 2]


def test_experiments_that_start_together_each_get_a_folder():
    flags = {"env": WAGE, "serial_mode": True, "train_for_env_steps": 2048}
    with Program("sf_core", "train", seed=1, **flags) as one, Program("sf_core", "train", seed=2, **flags) as other:
        assert (one.wait(), other.wait()) == (0, 0), one.output + other.output
    assert sorted(json.loads(path.read_text())["seed"] for path in Path("train_dir").glob("*/config.json")) == [1, 2]


@pytest.mark.parametrize(
    ("steps", "flags", "cause"),
    [
        (512, {"env": "toy_envs:Steady-v0"}, "holds an agent for Wage, not Steady-v0"),
        (512, {"env": lambda: Wage(2.0)}, "other arguments or wrappers"),
        (512, {"seed": 2}, "--seed cannot change"),
        (512, {"policy_head_gain": 2.0}, "--policy_head_gain cannot change"),
        (512, {"warm_start": "train_dir/other"}, "--warm_start cannot apply"),
        (256, {"learning_rate": 1e-6}, "learning_rate would have no effect"),
        (512, {"algo": "DQN"}, "not an algorithm"),
    ],
)
def test_a_named_run_refuses_what_could_not_take_effect(steps, flags, cause):
    run = train_quickly(Wage, 256, experiment="mine").run_dir
    before = files_in(run), (run / "config.json").read_text()
    with pytest.raises(UsageError, match=cause):
        train_quickly(steps=steps, experiment="mine", **{"env": Wage} | flags)
    assert (files_in(run), (run / "config.json").read_text()) == before


def test_a_flag_without_effect_is_refused_unless_its_switch_was_typed(capsys):
    with pytest.raises(UsageError, match=r"--rnn_size would have no effect.*--use_rnn"):
        train_quickly(WAGE, 256, rnn_size=24)
    assert not Path("train_dir").exists()
    train_quickly(WAGE, 256, rnn_size=24, use_rnn=False)
    assert "--rnn_size has no effect" in capsys.readouterr().err


def test_code_may_be_named_on_a_resume_or_begin_a_stage():
    train_quickly(Wage, 256, experiment="mine")
    assert train_quickly(WAGE, 512, experiment="mine").env_steps == 512 and not Path("train_dir/mine/stages").exists()
    assert train_quickly(lambda: Wage(2.0), 768, experiment="mine", next_stage=True).mean_reward == 14


def test_a_stage_keeps_its_best_checkpoint_and_is_played_in_its_own_env():
    flags = {"experiment": "mine", "save_best_after": 0, "stats_avg": 5}
    run = train_quickly(WAGE, 512, env_kwargs={"pay": 10}, **flags).run_dir
    train_quickly(WAGE, 1024, env_kwargs={"pay": 1}, **flags)
    stage = run / "stages/1"
    assert [each["best_performance"] for place in (stage, run) for each in checkpoints("best*", place)] == [70, 7]
    assert sf_core.evaluate(stage, 2, load_checkpoint_kind="best", num_workers=1).mean == 70
    assert set(curve("reward/reward", run)) == {70, 7}  # no mean mixes the two


def test_a_milestone_is_played_in_the_env_of_its_stage():
    flags = {"experiment": "mine", "save_milestones_sec": 1e-6}
    for budget, pay in ((512, 10), (1024, 1)):
        run = train_quickly(WAGE, budget, env_kwargs={"pay": pay}, **flags).run_dir
    scores = [sf_core.evaluate(path, 1, num_workers=1) for path in run.rglob("milestones/*.pth")]
    assert {(score.env_steps <= 512, score.mean) for score in scores} == {(True, 70), (False, 7)}


def test_sac_sets_aside_another_envs_steps_and_refuses_late_demonstrations():
    flags = AIM | {"serial_mode": True, "experiment": "mine"}
    run = sf_core.train(**flags | {"train_for_env_steps": 160}).run_dir
    batches = list(sf_core.collect(run, steps=64, rollout=8, seed=0))
    with pytest.raises(UsageError, match="Demonstrations fill a new replay buffer"):
        sf_core.train(**flags | {"train_for_env_steps": 192}, demonstrations=batches)
    sf_core.train(**flags | {"train_for_env_steps": 192}, env_wrappers=["ClipReward(0, 0)"])
    assert [len(np.load(place / "checkpoint_p0/replay_buffer.npy")) for place in (run / "stages/1", run)] == [160, 32]

    for budget in (32, 64):  # the same command still resumes
        other = sf_core.train(**flags | {"experiment": "taught", "train_for_env_steps": budget}, demonstrations=batches)
    assert other.env_steps == 64


@pytest.mark.parametrize("serial", [True, False])
def test_a_resume_sets_the_envs_as_they_were(serial):
    def teach(run):
        run.call_envs("set_pay", np.array([4.0, 6.0]))
        run.set_reward_shaping({"length": 3})

    flags = {"serial_mode": serial, "decorrelate_envs_on_one_worker": False, "stats_avg": 10}
    train_quickly(Wage, 4096, callback=teach, **flags)
    before = len(curve("reward/reward"))
    assert train_quickly(Wage, 5120, **flags).training_reward == 15
    assert set(curve("reward/reward")[before:]) == {15}


def test_a_call_that_cannot_be_saved_must_be_made_again():
    def teach(run):
        run.call_envs("set_pay", lambda: 5.0)

    train_quickly(Wage, 512, callback=teach)
    for callback in (None, lambda run: None):
        with pytest.raises(UsageError, match="set_pay with arguments that cannot be saved"):
            train_quickly(Wage, 2048, callback=callback)
    assert train_quickly(Wage, 4096, callback=teach).training_reward == 35


def test_the_best_score_is_that_of_the_files_that_exist():
    flags = {"save_best_after": 0, "stats_avg": 5, "experiment": "mine"}
    run = train_quickly(Wage, 512, **flags).run_dir
    next(run.glob("checkpoint_p0/best*")).unlink()
    train_quickly(Wage, 2048, callback=lambda run: run.call_envs("set_pay", 1.0), **flags)
    assert [each["best_performance"] for each in checkpoints("best*", run)] == [7]


def test_a_trainer_deletes_no_checkpoint_of_another_run():
    (theirs,) = train_quickly(Wage, 256, experiment="theirs").run_dir.glob("checkpoint_p0/*.pth")
    run = train_quickly(Wage, 512, experiment="mine", keep_checkpoints=1).run_dir
    copy = Path(shutil.copy(theirs, run / "checkpoint_p0"))
    train_quickly(Wage, 768, experiment="mine")
    assert [each["env_steps"] for each in checkpoints(run=run)] == [256, 768] and copy.exists()


@pytest.mark.parametrize("how", ["renamed", "copied", "edited", "of another user"])
def test_only_the_users_own_run_needs_no_retyping(how, monkeypatch, tmp_path):
    train_quickly(WAGE, 256, env_kwargs={"pay": 2, "data": "/data/prices.csv"})
    (shutil.copytree if how == "copied" else shutil.move)(RUN, "there")
    if how == "edited":
        (config := Path("there/config.json")).write_text(config.read_text().replace(WAGE, "toy_envs:Steady"))
    if how == "of another user":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    if how == "renamed":
        assert sf_core.evaluate("there", 1, num_workers=1).mean == 14
    else:
        with pytest.raises(UsageError, match="imports a Python module"):
            sf_core.evaluate("there", 1, num_workers=1)


def test_resuming_a_strangers_run_vouches_for_nothing_that_was_not_typed():
    train_quickly(WAGE, 256, eval_env="toy_envs:Steady", eval_every_env_steps=0)
    shutil.copytree(RUN, "copy")
    train_quickly(WAGE, 512, experiment_dir="copy")
    with pytest.raises(UsageError, match="eval_env imports a Python module"):
        train_quickly(None, 768, experiment_dir="copy", eval_every_env_steps=256)


def test_a_strangers_checkpoint_cannot_hand_the_envs_a_path():
    train_quickly(Wage, 512, callback=lambda run: run.call_envs("__init__", 1.0, 7, "/etc/passwd"))
    shutil.copytree(RUN, "copy")
    with pytest.raises(UsageError, match="from elsewhere"):
        train_quickly(Wage, 768, experiment_dir="copy")
    assert train_quickly(Wage, 768).env_steps == 768


def test_a_checkpoints_path_names_that_agent():
    for budget in (256, 512):
        train_quickly(WAGE, budget)
    early = min(RUN.glob("checkpoint_p0/checkpoint_*"))
    assert sf_core.evaluate(early, 1, num_workers=1).env_steps == 256
    assert sf_core.load_policy(early).value([0.0]) != sf_core.load_policy(RUN).value([0.0])
    assert sf_core.main(["train", str(early)]) == sf_core.main(["enjoy", str(RUN / "config.json")]) == 2


def test_an_array_of_megabytes_reaches_the_env_in_a_run_a_copy_and_a_sweep():
    pay = np.random.default_rng(0).integers(0, 2, 1_000_000).astype(np.float32)
    score = pytest.approx(7 * pay.mean())
    assert train_quickly(Wage, 256, env_kwargs={"pay": pay}).mean_reward == score
    shutil.copytree(RUN, "copy")
    assert sf_core.evaluate("copy", 1, env=Wage, num_workers=1).mean == score
    assert train_quickly(Wage, 512, env_kwargs={"pay": pay}).run_dir.name == RUN.name

    flags = {"env_kwargs": {"pay": pay}, "train_for_env_steps": 256, "serial_mode": True}
    with command():
        sweep_with(*for_training(flags, {"env": Wage}))
    assert curve("score/reward", next(Path("train_dir/sweep").glob("*/config.json")).parent) == [score]


def test_a_searchs_result_holds_an_array_of_megabytes():
    pay = np.random.default_rng(0).integers(0, 2, 1_000_000).astype(np.float32)
    flags = {"env_kwargs": {"pay": pay, "unused": None}, "train_for_env_steps": 256, "serial_mode": True}
    best = sf_core.search(WAGE, trials=1, num_seeds=1, search_space={"gamma": [0.5, 0.9]}, **flags)
    assert sf_core.train(config=best.config).mean_reward == pytest.approx(7 * pay.mean())


def test_a_report_keeps_resumed_runs_from_two_warm_starts_apart(capsys):
    for name in "ab":
        origin = train_quickly(WAGE, 256, experiment=name).run_dir
        train_quickly(None, 256, experiment=f"both/{name}", warm_start=origin)
        train_quickly(None, 512, experiment=f"both/{name}")
    capsys.readouterr()
    assert sf_core.main(["report", "train_dir/both"]) == 0
    assert re.findall(r"^ +(\d) +21\.00 ", capsys.readouterr().out, re.M) == ["1", "2"]


def test_an_env_that_draws_an_argument_at_random_still_resumes():
    def make():
        return Wage(pay=np.random.default_rng().random())

    assert [train_quickly(make, steps).run_dir.name for steps in (256, 512)] == [RUN.name] * 2


def test_a_larger_budget_alone_carries_on_with_the_saved_settings():
    train_quickly(WAGE, 256, gamma=0.5)
    assert sf_core.train(WAGE, train_for_env_steps=512, serial_mode=True).run_dir.name == RUN.name
    assert json.loads((RUN / "config.json").read_text())["gamma"] == 0.5


@pytest.mark.parametrize(
    ("typed", "final"), [({}, 0.99), ({"gamma": 0.999}, None), ({"gamma": 0.9, "final_gamma": 0.95}, 0.95)]
)
def test_a_typed_discount_follows_no_default_schedule(typed, final):
    assert load_settings({"env": "doom_basic", **typed}).config.rewards.final_gamma == final
