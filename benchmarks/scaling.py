"""Measure how the cost of a step changes with the number of envs, and project the speed of larger machines.

    python benchmarks/scaling.py

It takes about five minutes. Keep the machine otherwise idle.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from contenders import run
from limits import seconds_per_call, simulation_seconds
from reporting import describe_machine, has_native_bfloat16, table, write_section
from workloads import OURS, Flags, workloads

from sf_core.config.sections import BatchConfig, LayoutConfig, LossConfig, ModelConfig, OptimizerConfig
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.envs.spec import EnvSpec
from sf_core.learning.batcher import Batcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU, limited_to
from sf_core.ppo.ppo import PPO, PPOConfig
from sf_core.processes.machine import Cpus, pin_to
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import Position, RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.training.layout import GPU_GROUP, plan_layout
from sf_envs.doom import DoomOptions, make_doom_env

GROUP = GPU_GROUP  # envs; a worker that feeds a GPU has two such groups
BATCH = BatchConfig(rollout=32, recurrence=32, batch_size=1024, num_batches_per_epoch=1, num_epochs=1)
FRAMESKIP = 4


def cost_of_a_step(flags: Flags, frameskip: int, cpus: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        done = run(OURS, flags, Path(scratch))
        runner = done.time_shares()["runner"].get("supervising")
        return [f"{1e6 * cpus * frameskip / done.speed():,.1f}", f"{runner:.0f}%" if runner else "under 1%"]


def measure_flatness(cpus: int) -> str:
    works, rows = workloads(cpus, has_native_bfloat16()), []
    for envs in (32, 320):
        # A rollout of all 320 fills ten batches, so the run is long enough to average over several.
        flags = {"num_workers": cpus, "num_envs_per_worker": envs // cpus, "train_for_env_steps": 100_000 + 500 * envs}
        rows.append([f"Doom, {envs} envs", *cost_of_a_step(works["doom"].flags | flags, FRAMESKIP, cpus)])
    for envs in (100, 1000, 10_000):
        flags = {"num_workers": 1, "num_envs_per_worker": 1, "env_agents": envs, "train_for_env_steps": 3_000_000}
        rows.append(
            [
                f"CartPole, vector env of {envs:,}",
                *cost_of_a_step(works["vector_1024"].flags | flags | {"preset": "basic"}, 1, cpus),
            ]
        )
    return table(["Run", "Core-microseconds a step", "The runner's share of a core"], rows)


def rollout_seconds(make_env: functools.partial, spec: EnvSpec) -> float:
    """A worker's cost of one step: the engine, and storing the frame."""
    buffers = RolloutBuffers(spec, 0, BATCH.rollout, 2 * GROUP, groups=1, per_group=1)
    buffers[0].actions[:] = np.random.default_rng(0).integers(spec.actions.parameters, size=buffers[0].actions.shape)
    with contextlib.closing(EnvBatch(spec, 2 * GROUP)) as envs:
        for seed in range(2 * GROUP):
            envs.add(make_env, EnvContext(seed=seed))
        group = RolloutGroup(envs, buffers)

        def one_rollout() -> None:
            group.give_back(0)
            group.begin()
            while group.position:
                group.step()

        return seconds_per_call(one_rollout) / (BATCH.rollout * 2 * GROUP)


def host_seconds(spec: EnvSpec) -> dict[str, float]:
    """What the CPU still does when a GPU does the arithmetic: copy, and launch each operation.

    Launching is timed on a model with the same operations and next to no arithmetic.
    """
    groups = BATCH.trajectories // GROUP
    buffers = RolloutBuffers(spec, 512, BATCH.rollout, GROUP, groups, per_group=1)
    tiny = EnvSpec(gym.spaces.Box(0, 255, (3, 4, 4), np.uint8), spec.action_space)
    config = ModelConfig(encoder_conv_mlp_layers=(4,), use_rnn=True, rnn_size=4, actor_critic_share_weights=True)
    tiny_buffers = RolloutBuffers(tiny, 4, BATCH.rollout, GROUP, groups, per_group=1)
    for buffer in range(groups):
        buffers[buffer].obs["obs"][:], tiny_buffers[buffer].valid[:] = 1, True
    actor = Actor(ActorCritic(tiny, config), tiny_buffers, CPU)
    learner = PPO(ActorCritic(tiny, config), PPOConfig(BATCH, LossConfig(), OptimizerConfig(), 10**9), CPU)
    batcher, tiny_batcher = (Batcher(each, BATCH.trajectories, CPU) for each in (buffers, tiny_buffers))

    def take(source: Batcher) -> object:
        for buffer in range(groups):
            source.add(buffer)
        return source.take()[0]

    def learn() -> None:
        learner.train_step = 0  # so that no sample is stale
        learner.learn(take(tiny_batcher))

    return {
        "copy": seconds_per_call(lambda: take(batcher)) / BATCH.samples,
        "pass": seconds_per_call(lambda: actor.act([Position(0, 0)])),
        "update": seconds_per_call(learn),
    }


def project() -> list[str]:
    make_env = functools.partial(make_doom_env, "doom_health_gathering_supreme", DoomOptions())
    spec = probe_env(make_env)
    bare, step, host = (
        simulation_seconds(make_env, spec, 2 * GROUP),
        rollout_seconds(make_env, spec),
        host_seconds(spec),
    )
    services = [
        ["A worker's step (the engine alone)", f"{step * 1e6:,.0f} ({bare * 1e6:,.0f})"],
        ["Copying one sample towards the GPU, to act or to learn", f"{host['copy'] * 1e6:,.1f}"],
        ["Launching one pass of the policy", f"{host['pass'] * 1e6:,.0f}"],
        [f"Launching one update of {BATCH.samples:,} samples", f"{host['update'] * 1e6:,.0f}"],
    ]
    rows = []
    for cores in (16, 64):
        layout = plan_layout(LayoutConfig(), BATCH, Cpus(tuple(range(cores)), cores), on_gpu=True, has_images=True)
        workers, servers = layout.num_workers, layout.inference_workers
        seconds = {
            "rollout workers": step / workers,
            "inference": host["copy"] / servers + host["pass"] / (workers * layout.envs_per_group),
            "the learner": host["copy"] + host["update"] / BATCH.samples,
        }
        ceilings = (f"{FRAMESKIP / each:,.0f}" for each in seconds.values())
        rows.append(
            [cores, f"{workers} x {layout.num_envs_per_worker}", *ceilings, max(seconds, key=seconds.__getitem__)]
        )
    header = ["Cores", "Workers x envs", "Rollout workers", "Inference", "Learner", "First to saturate"]
    return [table(["Measured service time", "Microseconds"], services), "Projected frames/s:", table(header, rows)]


def main() -> None:
    cpus = Cpus.detect()
    write_section("scaling", f"On {describe_machine()}:", measure_flatness(cpus.usable))
    pin_to(cpus.allowed[-1:])
    torch.manual_seed(0)
    with limited_to(1):
        write_section("projection", *project())


if __name__ == "__main__":
    main()
