"""What it costs two ranks to keep in step, for each update, and a projection of that to more."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import numpy as np
import torch
from reporting import describe_machine, table, write_section
from torch import Tensor, distributed
from workloads import Flags, workloads

from sf_core.distributed.ranks import DistributedRanks
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import env_factory
from sf_core.learning.batcher import Batcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU, choose_precision
from sf_core.models.ranks import ALONE
from sf_core.ppo.ppo import PPO, PPOConfig
from sf_core.processes.machine import Cpus, keep_freed_memory, pin_to
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.settings.loading import load_settings

ROUNDS = 25
HOP_SECONDS, BYTES_PER_SECOND = 10e-6, 10e9
WORK = {name: work.flags for name, work in workloads(2, True).items() if name in ("doom", "ant")}
WORK = {
    "Doom": WORK["doom"],
    "Ant": WORK["ant"],
    "`CartPole-v1`, basic recipe": {"env": "CartPole-v1", "preset": "basic"},
}


class CountingPeers(DistributedRanks):
    exchanges = bytes_summed = 0

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        self.bytes_summed += sum(tensor.nbytes for tensor in tensors)
        super().add_up(tensors)

    def _carry_out(self, start: Callable[[], Any]) -> None:
        self.exchanges += 1
        super()._carry_out(start)


def seconds_of(action: Callable[[], object], peers: DistributedRanks) -> float:
    distributed.barrier()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def measure(flags: Flags, peers: CountingPeers) -> dict[str, float]:
    settings = load_settings(flags)
    spec = probe_env(env_factory(str(flags["env"]), settings.config.env_options))
    config = settings.for_env(spec).config
    learning = PPOConfig(config.batch, config.loss, config.optimizer, 10**10)
    torch.manual_seed(0)
    models = [ActorCritic(spec, config.model, choose_precision("auto", CPU, spec.has_images)) for _ in range(2)]
    apart, together = (
        PPO(model, learning, CPU, ranks=ranks) for model, ranks in zip(models, (ALONE, peers), strict=True)
    )

    buffers = RolloutBuffers(spec, models[0].state_size, config.batch.rollout, config.batch.trajectories, 1, 1)
    buffers[0].valid[:] = True
    for array in (buffers[0].rewards, *buffers[0].obs.values()):
        array[:] = np.random.default_rng(peers.index).integers(2, size=array.shape)
    (batcher := Batcher(buffers, config.batch.trajectories, CPU)).add(0)
    batch, _ = batcher.take()

    def update(learner: PPO) -> None:
        learner.train_step = 0  # so that no sample is stale
        if learner is together:
            peers.exchange([0, [{"reward": 1.0, "len": 1.0}] * 10, False])
        learner.learn(batch)
        if learner is together:
            peers.align(learner.model)

    peers.exchanges = peers.bytes_summed = 0
    rounds = [[seconds_of(functools.partial(update, each), peers) for each in (apart, together)] for _ in range(ROUNDS)]
    alone, extra = median(one for one, _ in rounds), median(two - one for one, two in rounds)
    counts = {"exchanges": peers.exchanges / ROUNDS, "bytes": peers.bytes_summed / ROUNDS}
    small = median(seconds_of(lambda: peers.table([0]), peers) for _ in range(200))
    return {"alone": alone, "extra": extra, "small": small, **counts}


def be_rank(store: str, index: int) -> dict[str, dict[str, float]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pin_to(Cpus.detect().allowed[index : index + 1])
    keep_freed_memory()
    torch.set_num_threads(1)
    peers = CountingPeers(distributed.FileStore(store, 2), index, 2, CPU, timeout=120)
    results = {title: measure(flags, peers) for title, flags in WORK.items()}
    peers.close()
    return results


def projected(own: dict[str, float], ranks: int) -> float:
    each = own["small"] + 2 * (ranks - 1) * HOP_SECONDS
    return own["exchanges"] * each + 2 * (ranks - 1) / ranks * own["bytes"] / BYTES_PER_SECOND


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results, _ = pool.map(be_rank, [f"{folder}/store"] * 2, (0, 1))
    header = ["Work", "An update alone, ms", "Added by a second rank, ms", "Exchanges", "MB summed"]
    rows = [
        [
            title,
            f"{own['alone'] * 1e3:.1f}",
            f"**{own['extra'] * 1e3:.1f}**",
            f"{own['exchanges']:.0f}",
            f"{own['bytes'] / 1e6:.2f}",
        ]
        for title, own in results.items()
    ]
    small = median(own["small"] for own in results.values())
    note = f"Medians of {ROUNDS}, on {describe_machine()}. A small exchange takes {small * 1e6:.0f} microseconds."
    write_section("synchronising", table(header, rows), note)
    rows = [[title, *(f"{projected(own, ranks) * 1e3:.0f}" for ranks in (8, 64))] for title, own in results.items()]
    write_section("synchronising_projected", table(["Projected ms for each update", "8 GPUs", "64 GPUs"], rows))
