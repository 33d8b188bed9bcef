"""What ranks must have in common, and what cannot work across them. Each is refused before the run folder changes."""

import dataclasses
import json
import socket
from collections.abc import Sequence
from typing import Any

import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import Config, LayoutConfig
from sf_core.distributed.rendezvous import Rendezvous
from sf_core.errors import UsageError
from sf_core.experiment.settings import Settings
from sf_core.processes.rank import Rank
from sf_core.training.job import Job


def check_supported_across_ranks(config: Config, rank: Rank) -> None:
    if rank.may_restart and config.run.restart_behavior != "resume":
        raise UsageError(
            f"--restart_behavior={config.run.restart_behavior} would clear the run whenever torchrun restarts it. "
            "Choose a new --experiment instead."
        )
    if rank.size == 1:
        return
    if (policies := config.policies.num_policies or 1) > 1:
        raise UsageError(f"Ranks train one policy together, and this run has {policies}. Start it without torchrun.")
    if config.policies.self_play:
        raise UsageError("--self_play keeps its past versions on one machine. Leave it out, or start without torchrun.")


def ranks_on_this_host(rendezvous: Rendezvous) -> int:
    """Count the ranks on this machine. Launchers other than torchrun may set LOCAL_RANK without LOCAL_WORLD_SIZE."""
    rank, host = rendezvous.rank, socket.gethostname()
    indices = [index for theirs, index in rendezvous.exchange([host, rank.local_index]) if theirs == host]
    return max(rank.local_size, 1 + max(indices)) if rank.size > 1 else 1


def check_distinct_gpus(gpus: Sequence[torch.device], rendezvous: Rendezvous) -> None:
    """Refuse ranks that share a GPU, as NCCL would. It compares ids, since each rank may number its GPUs anew."""
    if rendezvous.rank.size == 1:
        return
    ids = rendezvous.exchange(str(torch.cuda.get_device_properties(gpus[0]).uuid) if gpus else None)
    for index, own in enumerate(ids):
        if own and ids.index(own) != index:
            raise UsageError(
                f"Ranks {ids.index(own)} and {index} would share a GPU, and each needs its own. Start at most one rank "
                "for each GPU, give each its own LOCAL_RANK, and name no GPU in --device."
            )


def agree(job: Job, settings: Settings, rendezvous: Rendezvous) -> Job:
    """Check that all ranks have the same job. Return it with rank 0's frames and this rank's first env index."""
    if rendezvous.rank.size == 1:
        return job
    own = {
        "terms": _shared_settings(job, settings),
        "envs": job.layout.num_workers * job.layout.num_envs_per_worker,
        "env_steps": job.policies[0].start.env_steps,
        "env_calls": job.policies[0].start.env_calls,
        "has_run": settings.folder.has_checkpoints,
    }
    everyone = rendezvous.exchange(own)
    first = everyone[0]
    for index, other in enumerate(everyone):
        for name, wanted in first["terms"].items():
            if (found := other["terms"].get(name)) != wanted:
                raise UsageError(
                    f"{name} is {wanted!s:.200} on rank 0 and {found!s:.200} on rank {index}. "
                    "Give every node the same command, code and kind of device."
                )
        if other["has_run"] and not first["has_run"]:
            raise UsageError(
                f"The run's checkpoints are on the node of rank {index}, and only rank 0 reads them. "
                "Copy the run folder to rank 0's node, or choose another --experiment."
            )
    start = dataclasses.replace(job.policies[0].start, env_steps=first["env_steps"], env_calls=first["env_calls"])
    policies = [dataclasses.replace(job.policies[0], start=start)]
    first_env = sum(other["envs"] for other in everyone[: rendezvous.rank.index])
    return dataclasses.replace(
        job, policies=policies, first_env=first_env, all_envs=sum(other["envs"] for other in everyone)
    )


def _shared_settings(job: Job, settings: Settings) -> dict[str, Any]:
    """Return what must be equal on all ranks. Each node has its own paths and its own layout."""
    values, model = job.config.flat(), job.policies[0].learner_model
    names = [name for name in settings.inherited_flags() if name not in flags_of(LayoutConfig)]
    terms = {f"--{name}": values[name] for name in (*names, "device")}
    sizes = [list(tensor.shape) for tensor in model.template.state_dict().values()]
    return json.loads(json.dumps(terms | {"The env": str(model.spec), "The model": sizes}))
