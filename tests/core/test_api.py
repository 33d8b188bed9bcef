"""The library as people call it: from any kind of program, with code that lives there."""

import enum
import json
import os
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from running import RUN, checkpoints, run_command, run_python, train_quickly
from toy_envs import Recall, Steady, Strict

import sf_core

TWO_RUNS = """
import multiprocessing, gymnasium as gym, numpy as np, sf_core, sf_core.processes.spawning
{prelude}
print("the script ran")

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    def __init__(self, pay): self.pay = pay
    def reset(self, *, seed=None, options=None): return 0, {{}}
    def step(self, action): return 0, self.pay, True, False, {{}}

gym.register("Mine-v0", "__main__:Mine", kwargs={{"pay": 2.0}})
flags = dict(num_workers=2, train_for_env_steps=1024)
first = sf_core.train(env="Mine-v0", experiment="first", **flags)
second = sf_core.train(env=lambda: gym.make("Mine-v0", pay=3.0), experiment="second", **flags)
print("rewards", first.mean_reward, second.mean_reward, sf_core.load_policy(second.run_dir).action_space)
"""


@pytest.mark.parametrize(
    ("how", "prelude"),
    [
        ("script", "multiprocessing.set_start_method('forkserver')"),
        ("-c", "multiprocessing.set_start_method('spawn')"),
    ],
)
def test_a_program_needs_no_main_guard_and_may_define_and_register_its_env(how, prelude):
    Path("script.py").write_text(TWO_RUNS.format(prelude=prelude))
    result = run_python(*(["script.py"] if how == "script" else ["-c", Path("script.py").read_text()]))
    assert (result.returncode, result.stderr, result.stdout.count("the script ran")) == (0, "", 1)
    assert result.stdout.endswith("rewards 2.0 3.0 Discrete(2)\n") and "\x1b" not in result.stdout


def test_a_workers_failure_is_an_exception_with_its_traceback():
    class Broken(Steady):
        def step(self, action):
            if self.steps == 2:
                raise KeyError("my own words")
            return super().step(action)

    with pytest.raises(sf_core.RunError, match=r"(?s)rollout worker \d failed.*test_api.py.*KeyError: 'my own words'"):
        sf_core.train(Broken, compile="off")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPole-v1", "lerning_rate": 1}, "Did you mean --learning_rate"),
        ({"env": "CartPole-v1", "callback": 3}, "takes a function"),
        ({"env": lambda lock=threading.Lock(): Steady()}, "The env cannot be sent to another process"),  # noqa: B008
    ],
)
def test_bad_arguments_raise_before_anything_is_created(arguments, message):
    with pytest.raises(sf_core.UsageError, match=message):
        sf_core.train(**arguments)
    assert not list(Path().iterdir())


def test_ctrl_c_saves_and_then_interrupts_the_caller():
    with pytest.raises(KeyboardInterrupt):
        sf_core.train(Steady, callback=lambda run: os.kill(os.getpid(), signal.SIGINT), serial_mode=True, compile="off")
    assert checkpoints()[-1]["env_steps"] >= 1024


def test_each_env_knows_its_place_and_has_its_own_seed():
    class Placed(Steady):
        def __init__(self):
            super().__init__()
            self.context = sf_core.env_context()

        def reset(self, *, seed=None, options=None):
            if seed is not None and self.context.training:
                place = (self.context.worker_index, self.context.slot_index, self.context.env_index)
                Path("env-{}-{}-{}".format(*place)).write_text(f"{seed} {self.context.seed} {np.random.random()}")
            return super().reset(seed=seed)

    sf_core.train(Placed, num_workers=2, num_envs_per_worker=2, train_for_env_steps=2048, async_rl=False)
    files = sorted(Path().glob("env-*"))
    assert [file.name for file in files] == ["env-0-0-0", "env-0-1-1", "env-1-0-2", "env-1-1-3"]
    seeds, told, draws = zip(*(file.read_text().split() for file in files), strict=True)
    assert seeds == told and len(set(seeds)) == len(set(draws)) == 4


def test_code_is_never_stored_and_must_be_passed_again(capsys):
    train_quickly(Recall, 256, num_epochs=4)
    assert json.loads((RUN / "config.json").read_text())["env"] == "<Recall>"
    assert run_command("enjoy") == 2
    assert "Pass it again as env=, or name it with --env=module:function" in capsys.readouterr().err
    assert run_command("enjoy", env="toy_envs:Recall", save_video=True) == 0
    assert sf_core.train(Recall, train_for_env_steps=512, serial_mode=True).env_steps == 512
    assert checkpoints()[-1]["train_step"] == 16


def test_a_module_in_the_working_directory_is_found_and_given_its_arguments():
    Path("my_envs.py").write_text("from toy_envs import Steady\ndef CartPole(size): return Steady(length=size)\n")
    arguments = ["train", "--env=my_envs:CartPole", "--env_kwargs", "size=7", "--train_for_env_steps=1024"]
    result = run_python("-P", "-m", "sf_core", *arguments)  # as an installed command, which does not look there
    assert "| reward 7.00 |" in result.stdout, result.stderr


def test_a_policy_acts_without_its_env_and_carries_its_state(recall_run, device_flag, monkeypatch):
    monkeypatch.setattr(gym, "make", None)
    policy = sf_core.load_policy(recall_run, device=device_flag)
    for cue in (0, 1):
        state = None
        for obs in ([2 * cue - 1, 0], [0, 0], [0, 0]):
            _, state = policy.act(np.float32(obs), state)
        assert policy.act(np.float32([0, 1]), state, deterministic=True)[0] == cue
        assert policy.value(np.float32([0, 1]), state) == pytest.approx(1, abs=0.1)


def test_spaces_of_the_users_own_classes_and_keys_leave_a_loadable_run():
    class Key(enum.StrEnum):
        SEEN = "seen"

    class Dial(gym.spaces.Discrete):
        pass

    result = train_quickly(lambda: Strict(gym.spaces.Dict({Key.SEEN: Dial(2)}), Dial(3)), 256, serial_mode=False)
    assert sf_core.load_policy(result.run_dir).act({Key.SEEN: 1})[0] in Dial(3)


def test_a_seed_repeats_a_policys_samples():
    run_dir = train_quickly("Pendulum-v1", 256).run_dir
    a, b, c = (sf_core.load_policy(run_dir, seed=seed).act([1, 0, 0])[0] for seed in (1, 1, 2))
    assert a == b != c and a.dtype == np.float32


def test_a_checkpoint_without_spaces_needs_them_given(recall_run):
    for path in recall_run.glob("checkpoint_p0/*.pth"):
        torch.save({key: value for key, value in torch.load(path).items() if key != "spaces"}, path)
    with pytest.raises(sf_core.UsageError, match="Pass observation_space= and action_space="):
        sf_core.load_policy(recall_run)
    policy = sf_core.load_policy(
        recall_run, observation_space=Recall.observation_space, action_space=Recall.action_space
    )
    assert policy.act([1, 0])[0] in Recall.action_space
    with pytest.raises(sf_core.UsageError, match=r"shape \(3,\)"):
        policy.act([1, 0, 0])
    with pytest.raises(sf_core.UsageError, match="Did you mean default_experiment"):
        sf_core.load_policy("train_dir/default_experimnt")


def test_an_adaptive_rate_carries_on_unless_another_is_typed():
    flags = {
        "lr_schedule": "kl_adaptive_epoch",
        "lr_schedule_kl_threshold": 1e9,
        "num_epochs": 1,
        "learning_rate": 1e-5,
    }
    for steps, typed, expected in [(512, {}, 2.25e-5), (768, {}, 3.375e-5), (1024, {"learning_rate": 2e-6}, 3e-6)]:
        train_quickly(Steady, steps, experiment=RUN.name, **flags | typed)
        assert checkpoints()[-1]["curr_lr"] == pytest.approx(expected)


def test_flags_that_can_do_nothing_say_so(capsys):
    train_quickly(Steady, 256, rnn_size=8, use_rnn=False, initial_stddev=0.6, eval_episodes=3, encoder_mlp_layers=[8])
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "--eval_episodes",
        "--initial_stddev",
        "--rnn_size",
    ]
