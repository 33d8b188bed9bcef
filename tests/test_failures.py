"""Whatever goes wrong, the run ends, says why and leaves nothing running."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from running import RECALL, RUN, Program, checkpoints, run_command, wait_until
from signal_slot.signal_slot import EventLoop

from sf_core.runtime.hosts import ProcessHost
from sf_core.runtime.messages import Heartbeat
from sf_core.runtime.station import Component, Station

ENDLESS = RECALL | {"train_for_env_steps": 10**9}
FAULTY = ENDLESS | {"env": "toy_envs:Faulty-v0", "num_workers": 1}
SMALL_DOOM = {"env": "doom_basic", "num_workers": 1, "num_envs_per_worker": 2, "batch_size": 32, "rnn_size": 16}
PROMISED_SECONDS = 10


@pytest.fixture
def fault(monkeypatch, tmp_path):
    def arrange(kind, moment):
        for name, value in {"FAULT": kind, "FAULT_AT": moment, "FAULT_LOG": tmp_path / "fault"}.items():
            monkeypatch.setenv(name, str(value))
        return lambda: time.time() - float((tmp_path / "fault").read_text())

    return arrange


def is_learning():
    return bool(list(RUN.glob("checkpoint_p0/*.pth")))


@pytest.mark.parametrize(
    ("kind", "moment", "message"),
    [
        ("raise", "constructor", "ZeroDivisionError: the env's own words"),
        ("exit", "constructor", "The env probe exited with status 7"),
        ("raise", "reset", "The env probe failed:\nTraceback"),
        ("raise", "2", "The rollout worker 0 failed:\nTraceback"),
        ("raise", "200", "in fail_at"),
        ("exit", "200", "The rollout worker 0 exited with status 7"),
        ("segfault", "200", "The rollout worker 0 was killed by SIGSEGV"),
    ],
)
def test_a_failing_env_ends_the_run(fault, kind, moment, message, capsys):
    seconds_since_fault = fault(kind, moment)
    assert run_command("train", **FAULTY) == 1
    assert seconds_since_fault() < PROMISED_SECONDS
    assert message in capsys.readouterr().err
    assert is_learning() == (moment == "200")  # work is saved, an untrained model is not
    assert RUN.exists() == moment.isdigit()
    assert not moment.isdigit() or message in (RUN / "sf_log.txt").read_text()


def test_serial_mode_fails_the_same_way(fault, capsys):
    fault("raise", "200")
    assert run_command("train", **FAULTY, serial_mode=True) == 1
    assert "the env's own words" in capsys.readouterr().err
    assert is_learning()


def test_a_nan_never_reaches_a_checkpoint(fault, capsys):
    fault("nan", "201")
    assert run_command("train", **FAULTY | {"train_for_env_steps": 20_000}, save_every_sec=0.05) == 1
    assert "not finite" in capsys.readouterr().err
    assert all(torch.isfinite(tensor).all() for tensor in checkpoints()[-1]["model"].values())


def test_a_hung_env_is_named_with_its_stack(fault):
    fault("hang", "100")
    with Program("sf_core", "train", **FAULTY, heartbeat_reporting_interval=12) as program:
        assert program.wait() == 1
        assert "The rollout worker 0 sent no heartbeat for 12 s" in program.output
        assert "in fail_at" in program.output
        wait_until(lambda: not program.processes(), 5)


@pytest.mark.parametrize("victim", ["learner", "inference worker 0"])
def test_a_killed_process_ends_the_run(victim):
    with Program("sf_core", "train", **ENDLESS, inference="worker", save_every_sec=0.5) as program:
        wait_until(is_learning)
        os.kill(program.pid_of(victim), signal.SIGKILL)
        assert program.process.wait(PROMISED_SECONDS) == 1
        assert f"The {victim} was killed by SIGKILL" in program.output
        assert checkpoints()
        wait_until(lambda: not program.processes(), 5)


@pytest.mark.parametrize(("victim", "message"), [("engine", "ViZDoom"), ("worker", "was killed by SIGKILL")])
def test_a_death_in_a_doom_run_leaves_no_engine(victim, message):
    with Program("sf_examples.train_vizdoom", **SMALL_DOOM, save_every_sec=0.5) as program:
        wait_until(is_learning)
        worker = psutil.Process(program.pid_of("rollout worker 0"))
        (worker.children()[0] if victim == "engine" else worker).kill()
        assert program.process.wait(PROMISED_SECONDS) == 1
        assert message in program.output.partition("Error: The rollout worker 0")[2]
        wait_until(lambda: not program.processes(), 5)


def test_a_second_trainer_is_refused_and_a_killed_runner_leaves_no_orphans(capsys):
    with Program("sf_core", "train", **ENDLESS, save_every_sec=0.5) as program:
        wait_until(is_learning)
        assert run_command("train", **ENDLESS, restart_behavior="overwrite") == 2
        assert "Another trainer" in capsys.readouterr().err
        program.process.kill()
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)
        assert checkpoints()


@pytest.mark.parametrize(("stop", "serial"), [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_saves_and_leaves_no_engine_or_shared_memory(stop, serial):
    shared_before = set(Path("/dev/shm").glob("*"))
    layout = {"serial_mode": True} if serial else {"num_workers": 2, "num_envs_per_worker": 1}
    flags = SMALL_DOOM | layout | {"experiment_summaries_interval": 0.1}
    with Program("sf_examples.train_vizdoom", **flags) as program:
        wait_until(lambda: any(b"perf/_fps" in file.read_bytes() for file in RUN.glob(".summary/0/*")))
        engines = [process for process in program.processes() if process.name() == "vizdoom"]
        assert len(engines) == 2
        if not serial and len(os.sched_getaffinity(0)) == 2:
            for index, cpu in enumerate(sorted(os.sched_getaffinity(0))):
                worker = psutil.Process(program.pid_of(f"rollout worker {index}"))
                assert worker.children()[0].cpu_affinity() == worker.cpu_affinity() == [cpu]
        assert not is_learning()

        os.killpg(program.process.pid, stop)
        assert program.wait() == 128 + stop
        assert program.output.splitlines()[-1].startswith(f"Collected {{0: {checkpoints()[0]['env_steps']}}}")
        assert "Traceback" not in program.output
        wait_until(lambda: not program.processes(), 5)
    assert not {path for path in set(Path("/dev/shm").glob("*")) - shared_before if path.exists()}
    assert list(Path().iterdir()) == [Path("train_dir")]


class StuckOnAQueue(Component):
    def __init__(self, loop: EventLoop, saved: Path):
        super().__init__(loop, "stuck")
        self.saved = saved

    def work(self):
        time.sleep(3600)

    def save_work(self):
        self.saved.touch()


def test_a_process_whose_loop_is_stuck_still_saves(tmp_path):
    station = Station("learner", serial=False)
    station.components.append(StuckOnAQueue(station.loop, tmp_path / "saved"))
    host = ProcessHost([station], silence_limit=60)
    try:
        wait_until(lambda: any(isinstance(report, Heartbeat) for _, report in host.poll()))
        time.sleep(0.5)
        list(host.stop(may_wait=lambda name: not (tmp_path / "saved").exists()))
    finally:
        host.close()
    assert (tmp_path / "saved").exists()
