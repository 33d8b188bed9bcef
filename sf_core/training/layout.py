"""Sizing the processes of a run and choosing their devices. These are pure functions of a machine's description."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import BatchConfig, LayoutConfig
from sf_core.errors import UsageError
from sf_core.models.devices import CPU
from sf_core.processes.machine import Cpus
from sf_core.sampling.rollout_buffers import are_mixed

MOST_DEFAULT_ENVS = 32  # to fill a batch; more workers than that still get an env for each group
# With a GPU, a group must take longer to step than the other's actions take to arrive, or its worker waits.
GPU_GROUP = 4  # envs
MOST_BATCHES_IN_PLAY = 8  # that one rollout of all those envs may fill; more would only add policy lag
WORKERS_PER_INFERENCE_WORKER = 32  # whose frames one core can copy towards the GPU
CPUS_PER_RESERVED_CPU = 4  # with fewer workers to serve, a process that only launches kernels is mostly idle

# Parameters times samples in a minibatch. Below it, one core takes an optimiser step in about the time that launching
# its kernels would.
LEAST_GPU_WORK = 30_000_000


@dataclass(frozen=True)
class Layout:
    """How many workers, envs, threads and rollout buffers a run has, with every automatic choice resolved.

    Each rollout worker divides its envs into `worker_num_splits` groups, and steps one group while another waits for
    its actions.
    """

    inference: str
    num_workers: int
    num_envs_per_worker: int
    worker_num_splits: int
    learner_threads: int
    most_learner_threads: int  # while rollout workers are paused
    sampling_cpus: int
    policy_workers_per_policy: int
    inference_workers: int
    buffers_per_group: int
    worker_cpus: list[tuple[int, ...]] | None

    def as_flags(self) -> dict[str, Any]:
        """Return the choices that are also flags, by name."""
        return {name: value for name, value in vars(self).items() if name in flags_of(LayoutConfig)}

    @property
    def groups(self) -> int:
        return self.num_workers * self.worker_num_splits

    @property
    def envs_per_group(self) -> int:
        return self.num_envs_per_worker // self.worker_num_splits


def plan_layout(
    wanted: LayoutConfig,
    batch: BatchConfig,
    cpus: Cpus,
    on_gpu: bool,
    has_images: bool,
    agents_per_env: int = 1,
    policies: int = 1,
    is_multi_agent: bool = False,
) -> Layout:
    """Choose the layout, keeping what `wanted` sets and sizing the rest for the CPUs, the device and the batch.

    `agents_per_env` is the width of one env: a vector env's, or its agents if it `is_multi_agent`.
    """
    mixed = are_mixed(policies, is_multi_agent)  # then a policy gets no fixed share of a rollout
    # A deterministic run takes one pass for each group, and a single process could launch too few of those.
    usual_inference = "worker" if on_gpu and not wanted.deterministic else "inline"
    inference = usual_inference if wanted.inference == "auto" else wanted.inference
    serves_from_gpu = on_gpu and inference == "worker" and not wanted.serial_mode
    per_policy = wanted.policy_workers_per_policy or 1
    if serves_from_gpu and not wanted.policy_workers_per_policy and wanted.async_rl and agents_per_env == 1:
        per_policy = math.ceil(
            min(wanted.num_workers or cpus.usable, cpus.usable) / WORKERS_PER_INFERENCE_WORKER / policies
        )
    inference_workers = per_policy * policies if inference == "worker" else 0
    can_split = inference == "worker" and (wanted.num_envs_per_worker or 2) % 2 == 0
    envs_per_batch = max(1, batch.trajectories // agents_per_env)
    splits = wanted.worker_num_splits or (2 if can_split and envs_per_batch > 1 else 1)

    # Only convolutions on the CPU keep several threads busy, and they are about half of all the work.
    takes_turns = wanted.serial_mode or not wanted.async_rl
    threads = 1 if on_gpu or not has_images else cpus.usable if takes_turns else max(1, cpus.usable // 2)
    threads = wanted.learner_threads or max(1, threads // (1 if wanted.serial_mode else policies))
    may_grow = not (on_gpu or takes_turns or wanted.learner_threads or policies > 1)
    most_threads = max(threads, cpus.usable - inference_workers) if may_grow else threads
    # On the CPU, one of the learner's threads shares a core with a worker, which fills the gaps between updates.
    reserved = inference_workers + (0 if takes_turns else policies * (threads if on_gpu else threads - 1))
    reserved = min(reserved, cpus.usable // 2) if policies > 1 else reserved  # each has work only part of the time
    reserved = min(reserved, cpus.usable // CPUS_PER_RESERVED_CPU) if on_gpu else reserved
    sampling_cpus = max(1, cpus.usable - reserved)

    workers = wanted.num_workers or (1 if wanted.serial_mode else sampling_cpus)
    if agents_per_env > 1 and not (wanted.num_workers or is_multi_agent):  # more vector envs would only add lag
        workers = min(workers, max(1, policies * envs_per_batch // splits))
    fills_gpu, most_envs = (
        serves_from_gpu and wanted.async_rl and agents_per_env == 1,
        MOST_BATCHES_IN_PLAY * envs_per_batch,
    )
    if fills_gpu and not wanted.num_workers:
        workers = min(workers, max(1, most_envs // splits))
    if not (wanted.async_rl or wanted.num_workers or mixed):
        workers = _largest_divisor(envs_per_batch // (wanted.num_envs_per_worker or splits), workers)
    per_group = math.ceil(min(envs_per_batch, MOST_DEFAULT_ENVS / agents_per_env) / (workers * splits))
    if fills_gpu:
        per_group = max(per_group, min(GPU_GROUP, most_envs // (workers * splits)))
    if mixed:
        per_group = max(per_group, math.ceil(policies / (workers * splits)))
    elif not wanted.async_rl:
        per_group = _largest_divisor(envs_per_batch // (workers * splits), per_group)
    per_worker = wanted.num_envs_per_worker or per_group * splits
    if per_worker % splits:
        raise UsageError(
            f"--num_envs_per_worker ({per_worker}) must be a multiple of --worker_num_splits ({splits}). "
            "Change one of them."
        )

    envs, group_size = workers * per_worker * agents_per_env, per_worker // splits * agents_per_env
    buffers = 1 if mixed and not wanted.async_rl else _buffers_per_group(wanted, batch, envs, group_size)
    inference_workers = min(inference_workers, max(workers, per_policy))
    pinned = wanted.set_workers_cpu_affinity and not wanted.serial_mode
    shares = cpus.shares(workers, reserved) if pinned else None
    sizes = workers, per_worker, splits, threads, most_threads, sampling_cpus, per_policy, inference_workers
    return Layout(inference, *sizes, buffers, shares)


def _buffers_per_group(wanted: LayoutConfig, batch: BatchConfig, envs: int, group_size: int) -> int:
    """Count the rollout buffers that each env group needs: for the backlog if asynchronous, or else for one batch."""
    if wanted.async_rl:
        backlog = wanted.num_batches_to_accumulate * max(batch.trajectories, envs)
        split_buffer = group_size if batch.trajectories % group_size else 0  # stays with the learner between batches
        return math.ceil((backlog + split_buffer) / envs)
    if batch.trajectories % envs:
        raise UsageError(
            f"With --async_rl=False, a batch (--batch_size x --num_batches_per_epoch = {batch.samples}) must be a "
            f"multiple of one rollout of every env ({envs} envs x {batch.rollout} steps = {envs * batch.rollout}). "
            "Change the batch or the number of envs."
        )
    return batch.trajectories // envs


def _largest_divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if max(number, 1) % divisor == 0)


class Placement(NamedTuple):
    """The devices for learning and for inference."""

    learners: list[torch.device]  # one for each policy
    actors: list[torch.device]  # for inference, assigned round robin to the workers that run it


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
