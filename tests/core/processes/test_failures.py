"""What cannot be recovered from ends the run quickly, says why and keeps what was learned."""

import os
import signal
import threading

import pytest
import torch
from running import (
    ENDLESS,
    FAULTY,
    PROMISED_SECONDS,
    RUN,
    Program,
    checkpoints,
    is_learning,
    pid_of,
    run_command,
    train_quickly,
    wait_until,
)
from toy_envs import Steady

import sf_core
from sf_core.workers import env_probe as probing


@pytest.mark.parametrize(
    ("kind", "moment", "message"),
    [
        ("raise", "constructor", "ZeroDivisionError: the env's own words"),
        ("exit", "constructor", "The env probe exited with status 7"),
        ("raise", "reset", "The env probe failed:\nTraceback"),
        ("raise", "2", "The rollout worker 0 failed:\nTraceback"),
        ("raise", "200", "in fail_at"),
        ("exit", "200", "The rollout worker 0 exited with status 7, in env "),
        ("segfault", "200", "in fail_at"),
        ("nan", "201", "NaN or infinity as its observation 'obs'"),
    ],
)
def test_a_fault_that_keeps_coming_back_ends_the_run(fault, kind, moment, message, capsys):
    seconds_since_fault = fault(kind, moment)
    assert run_command("train", **FAULTY, max_restarts=3) == 1
    assert seconds_since_fault() < PROMISED_SECONDS
    warnings, _, error = capsys.readouterr().err.partition("Error: The")
    assert message in f"The{error}"
    assert is_learning() == (len(moment) == 3)  # work is saved, an untrained model is not
    assert RUN.exists() == moment.isdigit()
    if moment.isdigit():
        assert warnings.count("Warning: Restart ") == 3 and "--max_restarts is 3" in error
        assert message in (RUN / "sf_log.txt").read_text()
    assert all(torch.isfinite(tensor).all() for saved in checkpoints() for tensor in saved["model"].values())


@pytest.mark.parametrize("serial", [False, True])
def test_with_no_restarts_the_first_fault_ends_the_run(fault, serial, capsys):
    fault("raise", "200", once=True)
    assert run_command("train", **FAULTY, max_restarts=0, serial_mode=serial) == 1
    error = capsys.readouterr().err
    assert "lost env 1, which raised" in error and "the env's own words" in error and "Restart" not in error
    assert is_learning()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_with_no_restarts_the_loss_of_the_learner_ends_the_run(how):
    flags = ENDLESS | {"save_every_sec": 0.5, "heartbeat_reporting_interval": 4, "max_restarts": 0}
    with Program("sf_core", "train", **flags) as program:
        wait_until(is_learning)
        os.kill(pid_of("learner"), how)
        assert program.process.wait(PROMISED_SECONDS) == 1
        assert ("sent no heartbeat" if how == signal.SIGSTOP else how.name) in program.output.partition(
            "Error: The learner"
        )[2]
        assert checkpoints()
        wait_until(lambda: not program.processes(), 5)


def test_a_slow_start_shows_progress_or_names_the_flag(fault, monkeypatch, capsys):
    fault("dawdle", "constructor")
    monkeypatch.setattr(probing, "PROGRESS_SECONDS", 0.5)
    flags = FAULTY | {"num_envs_per_worker": 4, "train_for_env_steps": 256}
    assert run_command("train", **flags, heartbeat_reporting_interval=0.1) == 1
    assert "raise --heartbeat_reporting_interval" in capsys.readouterr().err
    assert run_command("train", **flags, heartbeat_reporting_interval=1) == 0  # Each env takes longer to build.
    output = capsys.readouterr()
    assert "starting env probe" in output.out and "starting rollout worker 0: env " in output.out and not output.err


@pytest.mark.parametrize("source", ["callback", "reset", "step"])
@pytest.mark.parametrize("serial", [True, False])
def test_the_users_exception_is_the_cause_of_the_error(source, serial):
    class Pruned(Exception):
        pass

    def fail(*arguments, **keywords):
        raise Pruned("enough", 7)

    env = Steady if source == "callback" else type("Failing", (Steady,), {source: _in_training(source, fail)})
    with pytest.raises(sf_core.RunError) as caught:
        train_quickly(env, 10**6, callback=fail, serial_mode=serial, num_workers=1, max_restarts=1)
    assert type(caught.value.__cause__) is Pruned and caught.value.__cause__.args == ("enough", 7)


def _in_training(method, replacement):
    def call(self, *arguments, **keywords):
        self.trains = getattr(self, "trains", sf_core.env_context().training)
        return (replacement if self.trains else getattr(Steady, method))(self, *arguments, **keywords)

    return call


def test_an_exception_that_cannot_be_pickled_is_still_reported():
    def make_env():
        raise ValueError("the env's own words", threading.Lock())

    with pytest.raises(sf_core.RunError, match="the env's own words") as caught:
        train_quickly(make_env, 256, serial_mode=False)
    assert caught.value.__cause__ is None
