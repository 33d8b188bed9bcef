"""Machines and installs that lack something."""

import gc
import os
import platform
import runpy
import selectors
import shlex
import subprocess
import sys
import time
import tomllib
import types
from pathlib import Path

import pytest
from gymnasium import spaces
from running import ROOT, TESTS, run_command, run_python
from toy_envs import Strict

import sf_core
from sf_core.learning.weights import SharedWeights
from sf_core.processes import sockets


def run_with(start_up_code, *arguments, **environment):
    """Every Python process of the run begins with the code."""
    folder = Path.cwd().with_name(f"{Path.cwd().name}-site")
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(f"import os, sys\n{start_up_code}\n")
    result = run_python("-m", "sf_core", *arguments, PYTHONPATH=f"{folder}:{TESTS}", **environment)
    assert "Error in sitecustomize" not in result.stderr
    return result


@pytest.mark.parametrize(
    "flags",
    [
        "--env=CartPole-v1 --num_workers=2 --compile=on --num_epochs=1 --preset=basic",
        "--env=doom_basic --num_envs_per_worker=2",
    ],
)
def test_training_needs_no_compiler_and_no_other_program(flags):
    result = run_with("", "train", *flags.split(), "--train_for_env_steps=1024", PATH="", CC="", CXX="")
    assert result.returncode == 0, result.stderr


WITHOUT_POSIX = """
import ctypes, multiprocessing, signal, socket, subprocess, multiprocessing.popen_spawn_posix
import psutil  # It has a module for each system, and chooses by the real one.
multiprocessing.get_all_start_methods = lambda: ["spawn"]
ctypes.CDLL.memfd_create = None
sys.modules.update(dict.fromkeys(["pwd", "grp", "fcntl", "resource", "termios", "multiprocessing.forkserver"]))
for name in "fork setsid killpg nice getuid sched_setaffinity sched_getaffinity".split():
    delattr(os, name)
del os.sched_setscheduler, os.SCHED_BATCH, signal.SIGHUP, signal.SIGUSR1, signal.pthread_sigmask
"""


def test_without_unix_sockets_it_names_the_serial_mode_which_works():
    hidden, flags = (
        f"{WITHOUT_POSIX}del socket.SCM_RIGHTS, socket.CMSG_SPACE",
        ["train", "--env=CartPole-v1", "--train_for_env_steps=1"],
    )
    refused = run_with(hidden, *flags)
    assert refused.returncode == 2 and "--serial_mode=True" in refused.stderr
    assert "Collected {0: 2048}" in run_with(hidden, *flags, "--serial_mode").stdout


def test_an_import_that_fails_only_in_workers_is_reported(monkeypatch, capsys):
    Path("picky.py").write_text(
        "import os, pathlib, time, toy_envs\n"
        f"if os.getpid() != {os.getpid()}:\n"
        "    pathlib.Path('failed').write_text(str(time.time()))\n"
        "    import a_missing_driver\n"
        "class Env(toy_envs.Steady): pass\n"
    )
    assert run_command("train", env="picky:Env") == 1
    assert time.time() - float(Path("failed").read_text()) < 10
    assert "No module named 'a_missing_driver'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "extra"), [("atari_breakout", "atari"), ("ALE/Breakout-v5", "atari"), ("mujoco_ant", "mujoco")]
)
def test_a_missing_extra_is_named_in_one_line(env, extra):
    result = run_with("sys.modules.update(ale_py=None, mujoco=None)", "train", f"--env={env}")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    command = shlex.split(result.stderr.partition("Run: ")[2])
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert command == [sys.executable, "-m", "pip", "install", *wanted[extra]] and not list(Path().iterdir())


def bandit():
    return Strict(spaces.Discrete(1), spaces.Discrete(2), lambda arm: arm == 1)


@pytest.mark.parametrize("inference", ["worker", "inline"])
def test_what_is_learned_reaches_the_workers_envs(inference, device_flag):
    result = sf_core.train(
        bandit, inference=inference, device=device_flag, num_workers=2, train_for_env_steps=32_000, seed=1
    )
    assert result.training_reward > 0.9  # the share of the good arm among the actions that the envs received


def test_weights_that_stop_arriving_raise_an_alarm(monkeypatch):
    refresh = SharedWeights.refresh
    monkeypatch.setattr(
        SharedWeights, "refresh", lambda self, model, old: old if old >= 0 else refresh(self, model, old)
    )
    with pytest.raises(sf_core.RunError, match="New weights are not reaching the actors"):
        sf_core.train(bandit, serial_mode=True, train_for_env_steps=16_000)


def test_sockets_that_are_kept_until_they_arrive_as_on_macos_are_then_closed(monkeypatch):
    def note(run):
        held.append(sum(len(each._on_their_way) for each in gc.get_objects() if type(each) is sockets.Channel))
        run.stop()

    monkeypatch.setattr(sockets, "KEEPS_ATTACHMENTS", True)
    held = []
    sf_core.train(bandit, num_workers=1, compile="off", callback=lambda run: run.env_steps > 4000 and note(run))
    assert held == [0]


def test_serial_mode_never_selects_on_nothing_which_windows_refuses(monkeypatch):
    monkeypatch.setattr(selectors.DefaultSelector, "select", lambda *_: 1 / 0)
    assert sf_core.train(bandit, serial_mode=True, train_for_env_steps=1).env_steps == 2048


def test_the_quickstart_upgrades_pip_first_and_clears_another_pythons_environment(monkeypatch):
    quickstart, commands = runpy.run_path(str(ROOT / "quickstart.py")), []
    monkeypatch.setattr(
        subprocess, "run", lambda words, **_: commands.append(words) or types.SimpleNamespace(returncode=0)
    )
    Path("venv/bin").mkdir(parents=True), Path("venv/pyvenv.cfg").touch()
    for python, clears in ((sys.executable, False), ("/bin/sh", True)):
        commands.clear(), Path("venv/bin/python").unlink(missing_ok=True), Path("venv/bin/python").symlink_to(python)
        quickstart["make_environment"](Path("venv"), ".", build="cu130")
        assert ("--clear" in commands[0]) == clears and commands[1][-1].startswith("pip>=")
    monkeypatch.setattr(sys, "argv", ["quickstart.py", "train"]), monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel Macs"):
        quickstart["main"]()
