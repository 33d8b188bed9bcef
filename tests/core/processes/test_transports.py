"""--transport=signal_slot carries every signal through its two packages, and changes no result."""

import importlib.util
from pathlib import Path

import pytest
import torch
from running import RECALL, RUN, SMALL_DOOM, checkpoints, curve, digests, run_command
from toy_envs import Recall

import sf_core
from sf_core.processes.signal_slot import SIGNAL_BYTES, SharedQueue
from sf_core.processes.sockets import SocketTransport

SHORT = RECALL | {"num_workers": 2, "train_for_env_steps": 3000}


@pytest.mark.parametrize(
    "mode",
    [
        {"inference": "inline"},
        {"inference": "worker", "policy_workers_per_policy": 2},
        {"inference": "worker", "async_rl": False, "eval_every_env_steps": 1000},
        {"inference": "worker", "env": "toy_games:Unlike"},  # two learners
        SMALL_DOOM | {"encoder_mlp_layers": (64, 64)},
    ],
)
def test_both_transports_give_the_same_weights(mode):
    weights = []
    for transport in ("sockets", "signal_slot"):
        sf_core.train(**SHORT | mode, deterministic=True, transport=transport, restart_behavior="overwrite")
        weights.append(torch.cat([each.double().flatten() for each in checkpoints()[-1]["model"].values()]))
    assert torch.equal(*weights)


def test_two_ranks_agree_with_either_transport(start_rank):
    pairs = []
    for transport in ("sockets", "signal_slot"):
        ranks = [
            start_rank(index, **SHORT, deterministic=True, transport=transport, experiment=transport)
            for index in (0, 1)
        ]
        assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
        pairs += digests(*ranks)
    assert len(pairs) == 4 and len(set(pairs)) == 1


def test_self_play_runs_on_the_queues():
    flags = {"env": "toy_games:Nim", "self_play": True, "inference": "worker", "transport": "signal_slot"}
    sf_core.train(**SHORT | flags)
    assert curve("self_play/rating") and len(list(RUN.rglob("checkpoint_p0/*/*.pth"))) > 1


def test_every_signal_passes_through_both_packages(monkeypatch):
    def spied_on():
        """It runs in the rollout worker, and notes who puts what into a queue there."""
        import sys

        put_many = SharedQueue.put_many

        def note(queue, messages, **options):
            with Path("sent").open("a") as file:
                print(sys._getframe(1).f_globals["__name__"], *messages[0][:2], sep=",", file=file)
            put_many(queue, messages, **options)

        SharedQueue.put_many = note
        return Recall()

    monkeypatch.setattr(SocketTransport, "connect", lambda *_: 1 / 0)
    flags = {"num_workers": 1, "num_envs_per_worker": 1, "inference": "worker", "transport": "signal_slot"}
    sf_core.train(**SHORT | flags | {"env": spied_on, "worker_num_splits": 1, "train_for_env_steps": 256})
    sent = Path("sent").read_text().splitlines()
    to_inference, to_learner = (
        sent.count(f"signal_slot.signal_slot,rollout worker 0,{peer}") for peer in ("inference worker 0", "learner")
    )
    assert to_inference >= 256 and to_learner >= 256 // 8 and to_inference + to_learner == len(sent)


def test_a_queue_holds_what_it_is_sized_for_and_never_drops_a_signal():
    signal = ("inference worker 4095", "inference worker 4095", (2**20, (2**20, 2**20)))
    queue = SharedQueue(50 * SIGNAL_BYTES)
    queue.put_many([signal] * 50, block=False)
    with pytest.raises(sf_core.RunError, match="full"):
        queue.put_many([signal] * 50, block=False)
    assert queue.get_many() == [signal] * 50


def test_without_the_extra_the_flag_is_refused_with_the_command(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "signal_slot" else find_spec(name, *more)
    )
    assert run_command("train", **SHORT, transport="signal_slot") == 2
    error = capsys.readouterr().err
    assert "-m pip install" in error and "faster-fifo" in error and "signal-slot-mp" in error and not RUN.exists()


def test_serial_mode_says_that_it_has_no_use_for_one(capsys):
    assert run_command("train", **SHORT | {"train_for_env_steps": 1}, serial_mode=True, transport="signal_slot") == 0
    assert "--transport has no effect" in capsys.readouterr().err
