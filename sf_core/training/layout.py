"""Sizing the processes of a run and choosing their devices. These are pure functions of a machine's description."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import Config, LayoutConfig
from sf_core.envs.arrays import Device
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.devices import CPU
from sf_core.processes.machine import Cpus
from sf_core.sampling.rollout_buffers import are_mixed

MOST_DEFAULT_ENVS = 32  # No more are used to fill a batch, but every group of every worker gets one.
# With a GPU, a group must take longer to step than the other's actions take to arrive, or its worker waits.
GPU_GROUP = 4  # envs
# One rollout of all those envs may fill this many batches. More would only add policy lag.
MOST_BATCHES_IN_PLAY = 8
# One core can copy the frames of this many workers towards the GPU.
WORKERS_PER_INFERENCE_WORKER = 32
# With fewer workers than this to serve, a process that only launches kernels is mostly idle.
CPUS_PER_RESERVED_CPU = 4
# Parameters times samples in a minibatch. Below it, one core takes an optimiser step in about the time that launching
# its kernels would.
LEAST_GPU_WORK = 30_000_000


@dataclass(frozen=True)
class Layout:
    """How many workers, envs and threads a run has, with every automatic choice resolved.

    Each rollout worker divides its envs into `worker_num_splits` groups, and steps one group while another waits for
    its actions. With a `simulator_device`, one process simulates, acts and learns in turn, with all its data there.
    """

    inference: str
    num_workers: int
    num_envs_per_worker: int
    worker_num_splits: int
    learner_threads: int
    most_learner_threads: int  # It may use these while rollout workers are paused.
    sampling_cpus: int
    policy_workers_per_policy: int
    inference_workers: int
    worker_cpus: list[tuple[int, ...]] | None
    simulator_device: Device = None

    def as_flags(self) -> dict[str, Any]:
        """Return the choices that are also flags, by name."""
        return {name: value for name, value in vars(self).items() if name in flags_of(LayoutConfig)}

    @property
    def num_envs(self) -> int:
        return self.num_workers * self.num_envs_per_worker

    @property
    def groups(self) -> int:
        return self.num_workers * self.worker_num_splits

    @property
    def envs_per_group(self) -> int:
        return self.num_envs_per_worker // self.worker_num_splits


def layout_on_device(
    config: LayoutConfig, spec: EnvSpec, learners: Sequence[torch.device], cpus: Cpus, work_per_step: int
) -> Layout | None:
    """Return the layout for a simulator whose tensors are on the only learner's device, or None if that is not so.

    Flags that ask for more envs, or for an inference worker, get the usual layout too.
    """
    wants_one_env = config.num_workers == config.num_envs_per_worker == 1 and (config.worker_num_splits or 1) == 1
    shares_device = list(map(str, learners)) == [spec.tensor_device]
    if not (spec.can_stay_on_device and shares_device and wants_one_env and config.inference != "worker"):
        return None
    # Threads wait for each other at every operation, which costs a small model more than it gains.
    useful_threads = cpus.usable if spec.has_images else min(cpus.usable, 1 + work_per_step // LEAST_GPU_WORK)
    threads = config.learner_threads or (useful_threads if learners[0] == CPU else 1)
    return Layout(
        inference="inline",
        num_workers=1,
        num_envs_per_worker=1,
        worker_num_splits=1,
        learner_threads=threads,
        most_learner_threads=threads,
        sampling_cpus=1,
        policy_workers_per_policy=1,
        inference_workers=0,
        worker_cpus=None,
        simulator_device=spec.tensor_device,
    )


def plan_layout(
    config: LayoutConfig,
    trajectories: int,
    cpus: Cpus,
    *,
    on_gpu: bool,
    has_images: bool,
    deterministic: bool = False,
    agents_per_env: int = 1,
    policies: int = 1,
    is_multi_agent: bool = False,
) -> Layout:
    """Choose the layout, keeping what `config` sets and sizing the rest for the CPUs, the device and the batch.

    A batch has this many `trajectories`. `agents_per_env` counts a vector env's copies, or else the env's agents.
    """
    mixed = are_mixed(policies, is_multi_agent)  # If so, a policy gets no fixed share of a rollout.
    envs_per_batch = max(1, trajectories // agents_per_env)
    most_envs = MOST_BATCHES_IN_PLAY * envs_per_batch

    inference = config.inference
    if inference == "auto":
        # A deterministic run takes one pass for each group, and a single process could launch too few of those.
        inference = "worker" if on_gpu and not deterministic else "inline"
    takes_turns = config.serial_mode or not config.async_rl
    fills_gpu = on_gpu and inference == "worker" and not takes_turns and agents_per_env == 1
    per_policy = config.policy_workers_per_policy or 1
    if fills_gpu and not config.policy_workers_per_policy:
        busy_workers = min(config.num_workers or cpus.usable, cpus.usable)
        per_policy = math.ceil(busy_workers / WORKERS_PER_INFERENCE_WORKER / policies)
    inference_workers = per_policy * policies if inference == "worker" else 0
    can_split = inference == "worker" and (config.num_envs_per_worker or 2) % 2 == 0 and envs_per_batch > 1
    splits = config.worker_num_splits or (2 if can_split else 1)

    # Only convolutions on the CPU keep several threads busy, and they are about half of all the work.
    threads = 1
    if has_images and not on_gpu:
        threads = cpus.usable if takes_turns else cpus.usable // 2
    threads = config.learner_threads or max(1, threads if config.serial_mode else threads // policies)
    may_grow = not (on_gpu or takes_turns or config.learner_threads or policies > 1)
    most_threads = max(threads, cpus.usable - inference_workers) if may_grow else threads

    reserved = inference_workers
    if not takes_turns:
        # On the CPU, one of a learner's threads shares a core with a worker, which fills the gaps between updates.
        reserved += policies * (threads if on_gpu else threads - 1)
    if policies > 1:
        reserved = min(reserved, cpus.usable // 2)  # Each policy's processes have work only part of the time.
    if on_gpu:
        reserved = min(reserved, cpus.usable // CPUS_PER_RESERVED_CPU)
    sampling_cpus = max(1, cpus.usable - reserved)

    workers = config.num_workers
    if not workers:
        workers = 1 if config.serial_mode else sampling_cpus
        if agents_per_env > 1 and not is_multi_agent:
            workers = min(workers, max(1, policies * envs_per_batch // splits))  # More vector envs would only add lag.
        if fills_gpu:
            workers = min(workers, max(1, most_envs // splits))
        if not (config.async_rl or mixed):
            workers = _largest_divisor(envs_per_batch // (config.num_envs_per_worker or splits), workers)

    groups = workers * splits
    per_group = math.ceil(min(envs_per_batch, MOST_DEFAULT_ENVS / agents_per_env) / groups)
    if fills_gpu:
        per_group = max(per_group, min(GPU_GROUP, most_envs // groups))
    if mixed:
        per_group = max(per_group, math.ceil(policies / groups))
        if agents_per_env == 1 and not has_images:  # With unequal shares, a run waits for the policies that have fewer.
            multiple = policies // math.gcd(policies, groups)
            per_group = multiple * math.ceil(per_group / multiple)
    elif not config.async_rl:
        per_group = _largest_divisor(envs_per_batch // groups, per_group)
    per_worker = config.num_envs_per_worker or per_group * splits
    if per_worker % splits:
        raise UsageError(
            f"--num_envs_per_worker ({per_worker}) must be a multiple of --worker_num_splits ({splits}). "
            "Change one of them."
        )

    is_pinned = config.set_workers_cpu_affinity and not config.serial_mode
    return Layout(
        inference=inference,
        num_workers=workers,
        num_envs_per_worker=per_worker,
        worker_num_splits=splits,
        learner_threads=threads,
        most_learner_threads=most_threads,
        sampling_cpus=sampling_cpus,
        policy_workers_per_policy=per_policy,
        inference_workers=min(inference_workers, max(workers, per_policy)),
        worker_cpus=cpus.shares(workers, reserved) if is_pinned else None,
    )


def count_buffers(
    config: Config, *, trajectories: int, num_agents: int, agents_per_group: int, mixed: bool, on_device: bool = False
) -> int:
    """Count the rollout buffers that each env group needs: for the backlog if asynchronous, or else for one batch."""
    if config.layout.async_rl:
        batches = 1 if on_device else config.layout.num_batches_to_accumulate
        backlog = batches * max(trajectories, num_agents)
        if trajectories % agents_per_group:
            backlog += agents_per_group  # A buffer that two batches share stays with the learner between them.
        return math.ceil(backlog / num_agents)
    if mixed:
        return 1
    if trajectories % num_agents:
        rollout = config.batch.rollout
        raise UsageError(
            f"With --async_rl=False, a batch (--batch_size x --num_batches_per_epoch = {trajectories * rollout}) must "
            f"be a multiple of one rollout of every env ({num_agents} envs x {rollout} steps = "
            f"{num_agents * rollout}). Change the batch or the number of envs."
        )
    return trajectories // num_agents


def _largest_divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if max(number, 1) % divisor == 0)


class Placement(NamedTuple):
    """The devices for learning and for inference."""

    learners: list[torch.device]  # There is one for each policy.
    actors: list[torch.device]  # The workers that run inference take these in turn.


def gpus_of_rank(gpus: Sequence[torch.device], local_index: int, ranks: int) -> list[torch.device]:
    """Return a rank's GPUs: all of them if it is alone, or else one. A launcher may have hidden the others from it."""
    return [gpus[local_index % len(gpus)]] if gpus and ranks > 1 else list(gpus)


def gains_from_gpu(has_images: bool, work_per_step: int) -> bool:
    """Return whether the model trains faster on a GPU.

    With images it always does, because a convolution uses each of its parameters hundreds of times.
    """
    return has_images or work_per_step >= LEAST_GPU_WORK


def place(gpus: Sequence[torch.device], policies: int, inference_workers: int) -> Placement:
    """Assign the GPUs to learners round robin, and choose the devices for inference.

    Several inference workers would slow a learner down, so they take the spare GPUs if there are any.
    """
    learners = [gpus[policy % len(gpus)] if gpus else CPU for policy in range(policies)]
    spare = list(gpus[policies:][:inference_workers]) if inference_workers > policies else []
    return Placement(learners, (spare or list(dict.fromkeys(learners))) if inference_workers else [CPU])


def named_inference_gpus(indices: Sequence[int], count: int, inference_workers: int) -> list[torch.device]:
    """Validate --inference_gpus on a machine with `count` GPUs, and return those devices."""
    if max(indices) >= count:
        raise UsageError(f"--inference_gpus names GPU {max(indices)}, but PyTorch finds {count}. Count them from 0.")
    if len(indices) > inference_workers:
        raise UsageError(f"--inference_gpus needs a worker for each. Add --policy_workers_per_policy={len(indices)}.")
    return [torch.device("cuda", index) for index in indices]
