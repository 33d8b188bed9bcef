"""A run carries on through the loss of an env, a worker or an update, and learns nothing from what was broken."""

import contextlib
import os
import signal
import socket

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from running import (
    ENDLESS,
    FAULTY,
    RECALL,
    RUN,
    SMALL_DOOM,
    Program,
    checkpoints,
    curve,
    is_learning,
    pid_of,
    run_command,
    train_quickly,
    wait_until,
)
from toy_envs import Counter, Steady

import sf_core
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.processes.sockets import Channel
from sf_core.processes.supervisor import Restarts, TooManyFaults
from sf_core.sampling.rollout import RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("raise", "lost env 1, which raised:\nTraceback"),
        ("nan", "lost env 1, which gave NaN or infinity as its observation 'obs'"),
        ("inf", "lost env 1, which gave NaN or infinity as its reward"),
        ("exit", "exited with status 7, in env 1"),
        ("hang", "sent no heartbeat for 3 s, in env 1"),
        ("hang in C", "in fail_at"),
    ],
)
def test_one_fault_is_named_counted_and_survived(fault, kind, message, capsys):
    fault(kind, "201", once=True)
    assert run_command("train", **FAULTY | {"train_for_env_steps": 25_000}, heartbeat_reporting_interval=3) == 0
    warnings = capsys.readouterr().err
    assert warnings.startswith("Warning: Restart 1 of 10: The rollout worker 0 ") and message in warnings
    assert curve("perf/restarts")[-1] == 1
    assert 0.9 < curve("reward/reward")[-1] <= curve("reward/reward_max")[-1] <= 1


class Breaks(Counter):
    """The env that starts with seed 2 breaks at its `at`th step."""

    total = 0

    def __init__(self, how, at):
        self.how, self.at = how, at

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        self.total += 1
        if self.name == 2 and self.total == self.at:
            if self.how == "raise":
                raise OSError
            if self.how == "final":
                return obs * np.nan, reward, False, True, info
            return obs, np.inf, True, False, info
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("how", ["raise", "final", "reward"])
@pytest.mark.parametrize(("at", "valid"), [(1, "01111111"), (3, "00011111"), (5, "11100111"), (8, "11111100")])
def test_a_broken_episode_is_neither_scored_nor_learned_from(how, at, valid):
    spec, faults = probe_env(Counter), []
    slots, envs = RolloutBuffers(spec, 0, 8, 2, 1, 1), EnvBatch(spec, 2, lambda text, _: faults.append(text))
    for index, seed in enumerate((4, 2)):
        envs.add(lambda: Breaks(how, at), EnvContext(env_index=index, seed=seed))
    group = RolloutGroup(envs, slots)
    group.give_back(0)
    group.begin()
    episodes = [episode for _ in range(8) for *_, episode in group.step()]

    rows = slots[0]
    assert ["".join(map(str, column)) for column in rows.valid.T.astype(int)] == ["11111111", valid]
    assert len(faults) == 1 and faults[0].startswith("env 1, which")
    assert [episode["len"] for episode in episodes] == [3] * (2 + (at - 1) // 3 + (8 - at) // 3)
    assert rows.episode_starts[at, 1] and rows.obs["obs"][at, 1, 0] != 2 and not rows.truncated[at - 1, 1]
    assert np.isfinite(rows.obs["obs"]).all() and np.isfinite(rows.rewards).all()


def test_a_vector_env_is_rebuilt_whole(fault):
    fault("raise", "30", once=True)
    result = train_quickly(lambda: gym.make_vec("toy_envs:Faulty-v0", 4, "sync"), 3000)
    assert curve("perf/restarts")[-1] == 1 and result.env_steps >= 3000


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_every_kind_of_worker_is_replaced_and_the_agent_still_learns(how, capsys):
    victims = ["rollout worker 0", "inference worker 0", "evaluator 0", "rollout worker 1"]

    def strike(run):
        if victims and run.env_steps > 2500 * (5 - len(victims)):
            os.kill(pid_of(victims.pop()), how)
        after_each = (RUN / "sf_log.txt").read_text().split("Restart ")[1:]
        if run.env_steps > 30_000 and len(after_each) >= 4 and "Evaluation at" in after_each[-1]:
            run.stop()

    flags = {"inference": "worker", "num_workers": 2, "eval_every_env_steps": 5000, "heartbeat_reporting_interval": 2}
    assert sf_core.train(**ENDLESS, **flags, callback=strike).mean_reward > 0.9
    assert capsys.readouterr().err.count("Warning: Restart") == curve("perf/restarts")[-1] == 4
    assert curve("eval/reward")[-1] > 0.8


def test_what_was_rebuilt_is_told_what_the_envs_were_told():
    class Mortal(Steady):
        total = 0

        def step(self, action):
            self.total += 1
            assert self.total < 300
            return super().step(action)

    told = []

    def teach(run):
        if not told:
            run.call_envs("set_pay", 2.0)
            run.call_envs("set_pay", 3.0)
        told.append(run.env_steps)
        if len(told) == 3:
            os.kill(pid_of("rollout worker 0"), signal.SIGKILL)

    flags = {"serial_mode": False, "num_workers": 1, "num_envs_per_worker": 2, "stats_avg": 20, "max_restarts": 50}
    assert train_quickly(Mortal, 3000, **flags, callback=teach).training_reward == 15
    assert curve("perf/restarts")[-1] >= 3


def test_doom_survives_the_death_of_an_engine_a_worker_and_the_fork_server():
    with Program("sf_examples.train_vizdoom", **SMALL_DOOM, save_every_sec=0.3) as program:

        def engines():
            return [process for process in program.processes() if process.name() == "vizdoom"]

        def learns_on():
            newest = max(RUN.glob("checkpoint_p0/checkpoint_*"))
            return wait_until(lambda: not newest.exists())

        wait_until(is_learning)
        engines()[0].kill()
        wait_until(lambda: "Restart 1 of 10: The rollout worker 0 lost env" in program.output and learns_on())
        worker = psutil.Process(pid_of("rollout worker 0"))
        worker.parent().kill()
        worker.kill()
        wait_until(lambda: "Restart 2 of 10: The rollout worker 0 " in program.output and learns_on())
        wait_until(lambda: len(engines()) == 2, 10)
        program.process.terminate()
        assert program.wait() == 128 + signal.SIGTERM and "Restart 3" not in program.output
        wait_until(lambda: not program.processes(), 5)


@pytest.mark.parametrize("source", ["extra/mine", "the gradient"])
def test_a_non_finite_step_is_named_and_skipped(source, capsys):
    class Head(torch.nn.Module):
        calls = 0

        def forward(self, features, samples):
            self.calls += 1
            zero = 0 * features.sum(1)
            return {"mine": zero if self.calls != 20 else zero.abs().sqrt() if source == "the gradient" else 1 / zero}

    result = sf_core.train(**RECALL, serial_mode=True, extra_head=lambda *_: Head())
    assert f"skipped a step, because {source} was not finite" in capsys.readouterr().err
    (saved,) = checkpoints()
    assert saved["optimizer"]["state"][0]["step"] == saved["train_step"] - 1
    assert result.mean_reward > 0.9


def test_faults_count_only_within_the_window():
    now = [0]
    restarts = Restarts(2, 10, lambda: now[0])
    for now[0] in (0, 6, 10):
        restarts.spend(f"fault at {now[0]}")
    with pytest.raises(TooManyFaults, match=r"^fault at 6\n.*first of 3 .*\nthe last straw$"):
        restarts.spend("the last straw")


@pytest.mark.parametrize("seed", range(3))
def test_a_channel_never_waits_and_keeps_messages_whole_and_in_order(seed):
    random, (one, other) = np.random.default_rng(seed), socket.socketpair()
    sent, received = [random.bytes(int(10 ** random.uniform(0, 5.7))) for _ in range(200)], []
    with contextlib.closing(Channel(one)) as sender, contextlib.closing(Channel(other)) as receiver:
        for message in sent:
            sender.send(message)
            if random.random() < 0.3:
                received += receiver.receive()
        while len(received) < len(sent):
            sender.flush()
            received += receiver.receive()
        assert received == sent
        sender.send(bytes(10**7))
        sender.close()  # as a kill in the middle of a message would
        while not receiver.ended:
            assert not receiver.receive()


def test_memory_is_flat_with_one_step_episodes_big_infos_and_a_slow_learner():
    class Chatty(Steady):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"blob": np.ones(20_000)}

    sizes = []

    def weigh(run):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sizes.append(sum(process.memory_info().rss for process in processes))

    flags = ENDLESS | {"env": lambda: Chatty(1), "num_epochs": 8, "train_for_env_steps": 25_000}
    sf_core.train(**flags, callback=weigh)
    assert sizes[-5] - sizes[len(sizes) // 3] < 20e6  # keeping the infos would take 2 GB
