"""A signal at any moment leaves a checkpoint if there is one to leave, and no process or shared memory."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from running import (
    ENDLESS,
    FAULTY,
    PROMISED_SECONDS,
    RUN,
    SMALL_DOOM,
    Program,
    checkpoints,
    is_learning,
    may_mount,
    pid_of,
    run_command,
    wait_until,
    with_shared_memory_in,
)


@pytest.fixture
def shared_memory():
    """The /dev/shm of one program, which must leave it empty."""
    if not may_mount():
        pytest.skip("mount namespaces are not allowed")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
        assert not list(Path(folder).iterdir())


def has_updated():
    return any(b"perf/_fps" in file.read_bytes() for file in RUN.glob(".summary/0/*"))


def engines_of(program):
    found = []
    for process in program.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.name() == "vizdoom")
    return found


@pytest.mark.parametrize(
    ("stop", "serial", "everyone"),
    [
        (signal.SIGINT, False, False),
        (signal.SIGHUP, False, False),
        (signal.SIGTERM, False, True),
        (signal.SIGTERM, True, False),
    ],
)
def test_a_signal_saves(stop, serial, everyone, shared_memory):
    layout = {"serial_mode": True} if serial else {"num_workers": 2, "num_envs_per_worker": 1}
    flags = SMALL_DOOM | layout | {"experiment_summaries_interval": 0.1}
    with Program("sf_examples.train_vizdoom", prefix=with_shared_memory_in(shared_memory), **flags) as program:
        wait_until(has_updated)
        assert len(engines_of(program)) == 2 and not is_learning()
        if "pinned to CPUs 0 1" in program.output:
            for index in (0, 1):
                worker = psutil.Process(pid_of(f"rollout worker {index}"))
                assert {tuple(each.cpu_affinity()) for each in (worker, *worker.children()) if each.name() != "sh"} == {
                    (index,)
                }

        os.killpg(program.process.pid, stop)
        for process in program.processes() if everyone else ():  # as Slurm and systemd do
            with contextlib.suppress(psutil.Error):
                process.send_signal(stop)
        assert program.process.wait(PROMISED_SECONDS) == 128 + stop
        assert program.output.splitlines()[-1].startswith(f"Collected {{0: {checkpoints()[0]['env_steps']}}}")
        assert "Traceback" not in program.output
        wait_until(lambda: not program.processes(), 5)
    assert list(Path().iterdir()) == [Path("train_dir")]


@pytest.mark.parametrize(("stop", "serial"), [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGKILL, True)])
def test_a_signal_while_engines_start_leaves_nothing(stop, serial, shared_memory):
    flags = SMALL_DOOM | {"num_envs_per_worker": 16, "serial_mode": serial}
    with Program("sf_core", "train", prefix=with_shared_memory_in(shared_memory), **flags) as program:
        wait_until(lambda: len(engines_of(program)) > 2 and list(shared_memory.glob("ViZDoom*")))
        program.process.send_signal(stop)
        assert program.process.wait(PROMISED_SECONDS) in (-signal.SIGKILL, 128 + signal.SIGINT)
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)


def test_a_signal_during_the_imports_creates_nothing():
    with Program("sf_core", "train", **ENDLESS) as program:
        wait_until(lambda: len(program.processes()) > 1)
        program.process.terminate()
        assert program.wait() == 128 + signal.SIGTERM and not program.output and not RUN.exists()
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)


def test_a_long_update_is_cut_short_and_saved():
    with Program("sf_core", "train", **ENDLESS | {"num_epochs": 10**6}, heartbeat_reporting_interval=3) as program:
        wait_until(lambda: "frames 0 of" in program.output)
        program.process.terminate()
        assert program.process.wait(PROMISED_SECONDS) == 128 + signal.SIGTERM
        assert checkpoints()[0]["train_step"] > 1


def test_a_second_ctrl_c_exits_at_once():
    with Program("sf_core", "train", **ENDLESS, save_every_sec=0.5) as program:
        wait_until(is_learning)
        os.kill(pid_of("learner"), signal.SIGSTOP)
        program.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Stopping on SIGINT" in program.output)
        time.sleep(0.3)
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(3) == 128 + signal.SIGINT
        wait_until(lambda: not program.processes(), 5)


def test_a_second_trainer_is_refused_and_a_killed_runner_leaves_not_even_a_stuck_worker(fault, capsys):
    fault("hang in C", "200", once=True)
    with Program("sf_core", "train", **FAULTY) as program:
        wait_until(Path("fault").exists)
        for second in (FAULTY, ENDLESS | {"experiment": RUN.name}):
            assert run_command("train", **second, restart_behavior="overwrite") == 2
            assert "Another trainer" in capsys.readouterr().err and not is_learning()
        program.process.kill()
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)
        assert checkpoints()
