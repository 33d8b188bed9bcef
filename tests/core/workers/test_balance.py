"""Who gets the CPUs, and what the run says of it."""

import os
import re
import signal
from types import SimpleNamespace

import pytest
import torch
from running import RECALL, Program, run_command, wait_until

from sf_core.monitor.time_report import busiest_stage
from sf_core.processes.event_loop import ACTING, LEARNING, STEPPING, WAITING, YIELDING
from sf_core.workers.cpu_balance import CpuBalance

SLOW_STEP = 1.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(wall=0.0, cpu=0.0, perf_counter=lambda: clock.wall, thread_time=lambda: clock.cpu)
    monkeypatch.setattr("sf_core.workers.cpu_balance.time", clock)
    return clock


def balance_of(*has_work, fewest=1):
    balance = CpuBalance(len(has_work), fewest, most_threads=len(has_work) + fewest - 1)
    for worker, busy in enumerate(has_work):
        balance.note(worker, busy)
    return balance


def threads_in_a_pass():
    torch.ones(3, requires_grad=True).exp()
    return torch.get_num_threads()


def test_the_learner_takes_each_cpu_that_falls_idle_and_gives_them_back():
    balance = balance_of(True, True, True)
    with balance.updating(SLOW_STEP):
        counts = [threads_in_a_pass()]
        for worker in range(3):
            balance.note(worker, False)
            counts.append(threads_in_a_pass())
    assert counts == [1, 1, 2, 3]
    assert threads_in_a_pass() == 1


def test_no_thread_is_added_while_another_program_has_a_share_of_the_cpus(clock):
    balance, counts = balance_of(False, False), []
    for wall, cpu in [(1, 0.95), (1, 0.5), (1, 0.95), (3, 2.9)]:
        clock.wall += 0.9  # waiting for a batch is no sign of it
        with balance.updating(SLOW_STEP):
            clock.wall, clock.cpu = clock.wall + wall, clock.cpu + cpu
            counts.append(threads_in_a_pass())
    assert counts == [2, 1, 1, 2]


def test_gradients_survive_a_change_of_threads_between_the_passes():
    balance, x = balance_of(True, True), torch.randn(50_000, requires_grad=True)
    with balance.updating(SLOW_STEP):
        loss = x.exp().sum()
        balance.note(0, False)
        balance.note(1, False)
        loss.backward()
        assert torch.get_num_threads() == 2
    torch.testing.assert_close(x.grad, x.exp())


def test_workers_stand_aside_in_turn_and_only_while_there_is_no_other_cpu():
    balance, aside = balance_of(True, True, True), []
    for _ in range(6):
        with balance.updating(SLOW_STEP):
            (lender,) = filter(balance.must_pause, range(3))
            aside.append(lender)
            balance.note((lender + 1) % 3, False)
            assert not balance.must_pause(lender)
            balance.note((lender + 1) % 3, True)
        assert not any(map(balance.must_pause, range(3)))
    assert sorted(aside) == [0, 0, 1, 1, 2, 2]


def test_a_light_learner_is_left_to_the_operating_system():
    balance = balance_of(False, False)
    with balance.updating(seconds_per_step=0.001):
        assert threads_in_a_pass() == 1


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"env": "toy_envs:Slow-v0", "num_epochs": 1}, r"stepping envs\. .*--num_workers"),
        (
            {"env": "CartPole-v1", "encoder_mlp_layers": 8192, "num_epochs": 8},
            r"learning\. Lower --num_epochs from 8.*--encoder_mlp_layers",
        ),
    ],
)
def test_the_bottleneck_is_named_with_a_flag(flags, advice, capsys):
    assert run_command("train", **flags, rollout=8, batch_size=64, train_for_env_steps=1024) == 0
    assert re.search(f"^Bottleneck: {advice}", capsys.readouterr().out, re.MULTILINE)


def test_a_learner_that_borrows_a_cpu_for_part_of_the_time_is_not_taken_for_the_bottleneck():
    worker = {STEPPING: 5.0, ACTING: 2.0, YIELDING: 3.0}
    assert busiest_stage({"learner": {LEARNING: 6.0, WAITING: 4.0}, "0": worker, "1": worker}) == STEPPING


def test_a_signal_asks_where_the_time_goes_and_training_goes_on():
    with Program("sf_core", "train", **RECALL | {"train_for_env_steps": 10**9}) as program:
        wait_until(lambda: "Rollouts:" in program.output)

        def asked():
            os.kill(program.process.pid, signal.SIGUSR1)
            return "Bottleneck: " in program.output

        wait_until(asked)
        assert "Collected" not in program.output
        program.process.terminate()
        assert program.wait() == 128 + signal.SIGTERM
