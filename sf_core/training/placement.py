"""Which device each learner and inference worker takes. These are pure functions of a machine's description."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sf_core.errors import UsageError
from sf_core.models.devices import CPU

# Parameters times samples in a minibatch. Below it, one core takes an optimiser step in about the time that launching
# its kernels would.
LEAST_GPU_WORK = 30_000_000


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
