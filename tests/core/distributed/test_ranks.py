"""One policy on several ranks, all on loopback."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import joined_batch
import numpy as np
import pytest
import torch
from running import (
    ENDLESS,
    PROMISED_SECONDS,
    RECALL,
    RUN,
    Program,
    checkpoints,
    curve,
    digests,
    is_learning,
    pid_of,
    run_command,
    wait_until,
)
from torch.testing import assert_close

from sf_core.distributed.sync import ScorePool
from sf_core.processes.machine import Cpus
from sf_core.workers.messages import Sampled


@pytest.fixture(scope="module")
def learned_on_two(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("ranks")), contextlib.ExitStack() as stack:
        loopback = ["env", "GLOO_SOCKET_IFNAME=lo"]
        for rank in [stack.enter_context(Program("joined_batch", index, prefix=loopback)) for index in "01"]:
            assert rank.wait() == 0, rank.output
        return [torch.load(f"rank{index}.pt") for index in (0, 1)]


def test_two_ranks_take_the_update_of_one_on_the_joined_batch(learned_on_two):
    for case in joined_batch.CASES:
        first, second = (results[case] for results in learned_on_two)
        assert_close(first, second, rtol=0, atol=0, msg=case)
        assert_close(
            first, joined_batch.learn(case), rtol=1e-3, atol=2e-5, msg=lambda text, case=case: f"{case}: {text}"
        )

    first, second = (results["align"] for results in learned_on_two)
    assert first["differed"] == second["differed"] == [False, True]
    for after in (first["after"], second["after"]):
        assert_close(after, first["before"], rtol=0, atol=0)


def test_a_run_moves_from_one_rank_to_two_without_a_shared_disk_and_back(recall_run, start_rank):
    before, flags = checkpoints()[-1], {"env": "toy_envs:Placed", "train_for_env_steps": 10**9, "num_workers": 1}
    config = json.loads((RUN / "config.json").read_text())  # the same task, in an env that also tells its place
    (RUN / "config.json").write_text(json.dumps(config | {"env": flags["env"], "identity": {}}))
    flags["experiment"] = RUN.name
    first = start_rank(0, **flags, num_envs_per_worker=2)
    second = start_rank(1, **flags, num_envs_per_worker=3, train_for_seconds=2)  # which ends both
    assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    one, other = digests(first, second)
    assert one == other and not Path("elsewhere").exists()
    assert len({Path(f"env {index}.json").read_text() for index in range(5)}) == 5

    after = checkpoints()[-1]
    assert (
        after["env_steps"] - before["env_steps"]
        == 2 * RECALL["batch_size"] * (after["train_step"] - before["train_step"])
        > 0
    )
    assert first.output.splitlines()[-1].startswith(f"Collected {{0: {after['env_steps']}}}")
    assert curve("reward/reward")[-1] > 0.9 and 0.2 < curve("policy_stats/avg_rank")[-1] < 0.8
    assert set(curve("train/ranks_realigned")) == {0}

    assert run_command("train", **flags | {"train_for_env_steps": after["env_steps"] + 1}, serial_mode=True) == 0
    assert checkpoints()[-1]["train_step"] == after["train_step"] + 1


def test_the_pooled_episodes_do_not_depend_on_when_each_rank_reports():
    def update(*rewards):
        return Sampled(10, [{"reward": reward} for reward in rewards])

    for seed in range(20):
        pool, pooled = ScorePool(2), []
        left = [[update(1, 2), update(3), update(4, 5)], [update(-1), update(), update(-2, -3)]]
        for rank in np.random.default_rng(seed).permutation([0, 0, 0, 1, 1, 1]):
            pool.add(rank, [left[rank].pop(0)])
            pooled.append(pool.take())
        assert [each["reward"] for part in pooled for each in part.episodes] == [1, -1, 2, 3, -2, 4, -3, 5]
        assert sum(part.steps for part in pooled) == 60


def test_a_stuck_rank_ends_the_other_in_the_stated_time_with_a_checkpoint(start_rank):
    ranks = [
        start_rank(index, **ENDLESS, num_workers=1, rank_timeout_sec=8, experiment_summaries_interval=0.1)
        for index in (0, 1)
    ]
    wait_until(lambda: curve("perf/_fps"))
    for process in ranks[1].processes():
        process.suspend()
    assert not is_learning() and ranks[0].process.wait(8 + PROMISED_SECONDS) == 1
    assert "has not answered for 8 s" in ranks[0].output and "Traceback" not in ranks[0].output and is_learning()


def test_ranks_that_disagree_are_both_refused_whatever_an_earlier_attempt_left_in_the_store(start_rank):
    for own, message in (
        ({"gamma": 0.5}, "--gamma is 0.99 on rank 0 and 0.5 on rank 1"),
        ({"env": "CartPole-v99"}, "Error: On rank 1: "),
    ):
        first, second = start_rank(0, **RECALL), start_rank(1, **RECALL | own)
        assert (first.wait(), second.wait()) == (2, 2) and message in first.output and not RUN.exists()


def test_torchrun_restarts_from_the_checkpoint_and_stops_on_a_signal():
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", "-m"]
    with Program("torch.distributed.run", *launch, "sf_examples.train_gym_env", **ENDLESS, save_every_sec=0.5) as job:
        wait_until(is_learning)
        os.kill(pid_of("learner"), signal.SIGKILL)
        resumed = int(wait_until(lambda: re.search(r"Resuming from \S+_(\d+)\.pth", job.output))[1])
        wait_until(lambda: re.search(r"Resuming from.*Saved", job.output, re.DOTALL))
        earlier = len(digests(job))
        job.process.terminate()
        wait_until(lambda: not job.processes(), PROMISED_SECONDS)
        one, other = digests(job)[earlier:]
    assert one == other and checkpoints()[-1]["env_steps"] > resumed > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_policies": 2}, "one policy together"),
        ({"env": "toy_games:Nim", "self_play": True}, "--self_play"),
        ({"restart_behavior": "overwrite"}, "would clear the run"),
    ],
)
def test_what_cannot_work_across_ranks_is_refused(start_rank, flags, message):
    ranks = [start_rank(index, **{"env": "CartPole-v1", "serial_mode": True} | flags) for index in (0, 1)]
    assert [rank.wait() for rank in ranks] == [2, 2] and all(message in rank.output for rank in ranks)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("allowed", "usable", "parts", "expected"),
    [
        ((0, 1, 4, 5, 6), 5, 2, [((0, 1), 2), ((4, 5), 2)]),
        ((0, 1, 2, 3), 2, 2, [((0, 1), 1), ((2, 3), 1)]),
        ((0, 1), 2, 3, [((0,), 1), ((1,), 1), ((0,), 1)]),
    ],
)
def test_ranks_on_one_host_share_out_its_cpus(allowed, usable, parts, expected):
    assert [Cpus(allowed, usable).part(index, parts) for index in range(parts)] == [Cpus(*each) for each in expected]
