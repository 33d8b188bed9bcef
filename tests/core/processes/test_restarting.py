"""A run that loses its learner, or any process on the shared queues, replaces every process and carries on."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from running import ENDLESS, RECALL, RUN, Program, checkpoints, curve, is_learning, pid_of, train_quickly, wait_until
from toy_envs import Recall, Steady

import sf_core
from sf_core.storage.summaries import read_curve

TRANSPORTS = ["sockets", "signal_slot"]


def restarts_in(output):
    """The frames that each restart began from, and those that it lost."""
    found = re.findall(r"training goes on from ([\d,]+) frames. ([\d,]+) frames were lost", output)
    return [tuple(int(number.replace(",", "")) for number in pair) for pair in found]


def striking(name, how, at):
    """A callback that sends the signal once. It lists the frames of every update."""

    def strike(run):
        strike.frames.append(run.env_steps)
        if run.env_steps == at and strike.frames.count(at) == 1:
            os.kill(pid_of(name), how)

    strike.frames = []
    return strike


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_learner_resumes_from_its_last_checkpoint(how, transport, capsys):
    def strike(run):
        if not struck and is_learning():
            os.kill(pid_of("learner"), how)
            struck.append(pid_of("rollout worker 0"))
        frames.append(run.env_steps)

    struck, frames = [], []
    flags = {"save_every_sec": 0.5, "heartbeat_reporting_interval": 2, "experiment_summaries_interval": 0.01}
    result = sf_core.train(**RECALL | {"train_for_env_steps": 50_000}, **flags, transport=transport, callback=strike)
    warnings = capsys.readouterr().err
    ((start, lost),) = restarts_in(warnings)
    assert warnings.startswith("Warning: Restart 1 of 10: The learner ") and start > 0
    after = list(range(start + 256, 50_177, 256))
    before = frames[: -len(after)]
    assert frames == [*range(256, before[-1] + 1, 256), *after] and lost == max(0, before[-1] - start)
    assert result.mean_reward > 0.9 and result.fps > 0 and curve("perf/restarts")[-1] == 1
    assert pid_of("rollout worker 0") != struck[0] and not psutil.pid_exists(struck[0])
    assert checkpoints()[-1]["optimizer"]["state"][0]["step"] == 50_176 // 256
    steps = [point.env_steps for point in read_curve(RUN / ".summary" / "0", "train/loss")]
    assert steps == sorted(set(steps)) and not capsys.readouterr().err


def test_a_learner_that_is_lost_before_its_first_checkpoint_starts_afresh(capsys):
    sf_core.train(**RECALL | {"train_for_env_steps": 256})  # which a restart must not take for its own
    strike = striking("learner", signal.SIGKILL, 2560)
    flags = RECALL | {"train_for_env_steps": 20_480, "restart_behavior": "restart"}
    assert sf_core.train(**flags, callback=strike).env_steps == 20_480
    ((start, lost),) = restarts_in(capsys.readouterr().err)
    assert start == 0 and lost >= 2560 and strike.frames.count(256) == 2


def test_a_learner_that_is_told_to_stop_loses_nothing(capsys):
    strike = striking("learner", signal.SIGTERM, 2560)
    sf_core.train(**RECALL | {"train_for_env_steps": 20_480}, callback=strike)
    assert restarts_in(capsys.readouterr().err)[0][1] == 0 and strike.frames == list(range(256, 20_481, 256))


@pytest.mark.parametrize("victim", ["rollout worker 1", "inference worker 0", "evaluator 0"])
def test_with_shared_queues_a_lost_worker_restarts_all_from_the_learners_latest_state(victim, capsys):
    strike = striking(victim, signal.SIGKILL, 5120)
    flags = {"transport": "signal_slot", "inference": "worker", "num_workers": 2, "eval_every_env_steps": 12_000}
    assert sf_core.train(**RECALL, **flags, callback=strike).mean_reward > 0.9
    ((start, lost),) = restarts_in(capsys.readouterr().err)
    assert start >= 5120 and lost == 0 and strike.frames == list(range(256, 25_089, 256))
    assert (RUN / "sf_log.txt").read_text().count("Started the learner") == 2 and curve("eval/reward")[-1] > 0.8


def test_a_learner_that_a_dead_worker_has_locked_out_of_a_queue_still_saves(capsys):
    class Head(torch.nn.Module):
        """It runs in the learner, whose next signal then never gets the queue's lock."""

        calls = 0

        def forward(self, features, samples):
            from sf_core.processes.signal_slot import SharedQueue

            def wait_for_ever(*_, **__):
                os.kill(pid_of("rollout worker 0"), signal.SIGKILL)
                time.sleep(3600)

            self.calls += 1
            if self.calls == 20 and not Path("locked").exists():
                Path("locked").touch()
                SharedQueue.put_many = wait_for_ever
            return {"mine": 0 * features.sum(1)}

    sf_core.train(**RECALL | {"train_for_env_steps": 20_480}, transport="signal_slot", extra_head=lambda *_: Head())
    assert restarts_in(capsys.readouterr().err) == [(20 * 256, 0)]


def test_new_envs_are_told_what_the_old_were_told():
    def teach(run):
        if not updates:
            run.call_envs("set_pay", 3.0)
        updates.append(run.env_steps)
        if len(updates) == 3:
            os.kill(pid_of("learner"), signal.SIGKILL)

    updates = []
    assert train_quickly(Steady, 10_000, serial_mode=False, stats_avg=20, callback=teach).training_reward == 15
    assert curve("perf/restarts")[-1] == 1


def test_the_other_learners_of_a_population_keep_their_work(capsys):
    def strike(run):
        frames[run.policy_index].append(run.env_steps)
        if run.policy_index == 1 and len(frames[1]) == 10:
            os.kill(pid_of("learner 1"), signal.SIGKILL)

    frames, flags = ([], []), {"num_policies": 2, "with_pbt": True, "pbt_period_env_steps": 1000}
    sf_core.train(**RECALL | {"train_for_env_steps": 20_480}, **flags, callback=strike)
    assert re.search(r"training goes on from [1-9][\d,]* / 0 frames", capsys.readouterr().err)
    assert frames[0] == sorted(set(frames[0])) and frames[1].count(256) == 2
    assert all(checkpoints(policy=policy)[-1]["env_steps"] >= 20_480 for policy in (0, 1))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("learning", [True, False])
def test_an_exception_in_the_model_ends_the_run_at_once(learning, transport, capsys):
    class Encoder(torch.nn.Linear):
        calls = 0

        def forward(self, obs):
            self.calls += torch.is_grad_enabled() == learning
            assert self.calls < 30, "the model's own words"
            return super().forward(obs["obs"])

    with pytest.raises(sf_core.RunError, match="the model's own words"):
        sf_core.train(
            **ENDLESS | {"encoder_mlp_layers": (64, 64)}, transport=transport, encoder=lambda *_: Encoder(2, 8)
        )
    assert "Restart" not in capsys.readouterr().err


def test_a_learner_that_keeps_dying_spends_the_allowance(capsys):
    class Head(torch.nn.Module):
        def forward(self, features, samples):
            if os.getpid() != runner:  # which tries the head once
                os._exit(7)
            return {"mine": 0 * features.sum(1)}

    runner = os.getpid()
    with pytest.raises(sf_core.RunError, match=r"(?s)The learner exited with status 7.*--max_restarts is 2"):
        sf_core.train(**ENDLESS, max_restarts=2, extra_head=lambda *_: Head())
    assert restarts_in(capsys.readouterr().err) == [(0, 0), (0, 0)]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_restarts_leave_no_process_and_no_descriptor(transport):
    with Program("sf_core", "train", **ENDLESS, transport=transport, save_every_sec=0.2) as program:
        held = []
        for _ in range(4):
            saves = program.output.count("Saved")
            wait_until(lambda saves=saves: program.output.count("Saved") > saves + 1)
            held.append((len(program.processes()), psutil.Process(program.process.pid).num_fds()))
            os.kill(pid_of("learner"), signal.SIGKILL)
        wait_until(lambda: "Restart 4" in program.output)
        program.process.terminate()  # in the middle of a restart
        assert program.wait() == 128 + signal.SIGTERM, program.output
        assert held[1] == held[2] == held[3] <= held[0]
        wait_until(lambda: not program.processes(), 5)


def test_the_last_evaluation_survives_a_full_restart(capsys):
    def make_eval_env():
        env, is_probe = Recall(), sf_core.env_context().worker_index == 0
        step = env.step

        def die_once(action):
            if not (is_probe or Path("died").exists()):
                Path("died").touch()
                os._exit(7)
            return step(action)

        env.step = die_once
        return env

    flags = RECALL | {"train_for_env_steps": 1024, "eval_every_env_steps": 1024, "transport": "signal_slot"}
    sf_core.train(**flags, eval_env=make_eval_env)
    assert restarts_in(capsys.readouterr().err) == [(1024, 0)]
    assert [point.env_steps for point in read_curve(RUN / ".summary" / "0", "eval/reward")] == [1024]
