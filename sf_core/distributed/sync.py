"""Keeping the ranks in step.

At the start they check that they have the same job. Before each update, their learners pool the scores and agree on
whether to stop."""

import dataclasses
import io
import itertools
import json
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import Config, LayoutConfig
from sf_core.distributed.ranks import DistributedRanks
from sf_core.distributed.rendezvous import Rendezvous, StoreAddress
from sf_core.envs.infos import Episode
from sf_core.errors import UsageError
from sf_core.process_state import environment_variable
from sf_core.processes.event_loop import SYNCING
from sf_core.processes.machine import Rank, wake_without_preempting
from sf_core.processes.messages import ProcessId, Report
from sf_core.settings.loading import Settings
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.workers.learner import LearnerListener, LearnerWorker
from sf_core.workers.messages import ForLearner, Sampled, Updated

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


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


@dataclass(frozen=True)
class ShareStats(ForLearner):
    """Tell the other ranks what this one has sampled for one update."""

    sampled: Sampled


@dataclass(frozen=True)
class RequestStop(ForLearner):
    """End the run on every rank, at the same update."""


@dataclass(frozen=True)
class RanksSynced(Report):
    """What all ranks have sampled for the updates that each has now told of."""

    sampled: Sampled
    stopping: bool  # whether any has asked to end the run


class RankListener(RunnerListener):
    """The runner's side: it counts episodes only once they are pooled, and stops only when all ranks do."""

    def __init__(self, progress: Progress, send: Send) -> None:
        self._progress, self._send, self._stopping = progress, send, False
        self._unshared: list[Sampled] = []

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case Sampled():
                self._unshared.append(report)
                return True
            case RanksSynced(sampled, stopping):
                self._progress.record_sampling(sampled)
                self._stopping = stopping
                self._progress.stop_requested |= stopping
        return False

    def on_update(self, report: Updated) -> None:
        own, self._unshared = self._unshared, []
        sampled = Sampled(sum(each.steps for each in own), [episode for each in own for episode in each.episodes])
        self._send(ShareStats(0, sampled))

    def can_stop(self) -> bool:
        if self._stopping or self._progress.step_budget_spent:  # all ranks count the same frames
            return True
        self._send(RequestStop(0))
        return False


class ScorePool:
    """Joins the ranks' samples update by update, so that a rank whose report is late still has its share of a score."""

    def __init__(self, ranks: int) -> None:
        self._waiting: list[deque[Sampled]] = [deque() for _ in range(ranks)]

    def add(self, rank: int, updates: Iterable[Sampled]) -> None:
        self._waiting[rank] += updates

    def take(self) -> Sampled:
        """Return what was sampled for the updates that every rank has told of."""
        steps, episodes = 0, list[Episode]()
        while all(self._waiting):
            update = [own.popleft() for own in self._waiting]
            steps += sum(own.steps for own in update)
            # Interleaved from the newest back, so that a window of recent episodes holds some of every rank's.
            rows = itertools.zip_longest(*(reversed(own.episodes) for own in update))
            episodes += reversed([episode for row in rows for episode in row if episode])
        return Sampled(steps, episodes)


class RankLearner(LearnerListener):
    """The learner's side: it joins the process group, starts from rank 0's state and exchanges the scores."""

    def __init__(self, learner: LearnerWorker, store_address: StoreAddress) -> None:
        self._learner, self._address = learner, store_address
        self._unshared: list[Sampled] = []
        self._pool = ScorePool(store_address.rank.size)
        self._wants_to_stop = self._stopping = False

    def on_start(self) -> Iterator[str]:
        learner, address, store = self._learner, self._address, self._address.connect()
        yield from address.barrier(store, "learners")  # joining the group waits in silence, and hears no stop
        if interface := os.environ.get(GLOO_INTERFACE) or address.interface():
            learner.cleanup.enter_context(environment_variable(GLOO_INTERFACE, interface))
        # NCCL's watchdog would end the process when a rank is lost, before it could save.
        learner.cleanup.enter_context(environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        if learner.event_loop.has_own_process:
            wake_without_preempting()  # Gloo's threads spin while they wait for such a lock
        place = address.rank.index, address.rank.size, learner.setup.model.device
        self._ranks = learner.ranks = DistributedRanks(
            store, *place, address.timeout, learner.event_loop.is_out_of_time
        )
        learner.cleanup.callback(self._ranks.close)

    def on_restore(self) -> None:
        """Send rank 0's state to the others, which have no run folder."""
        algorithm, checkpointer = self._learner.algorithm, self._learner.checkpointer
        if self._address.rank.is_main:
            torch.save(checkpointer.pack(algorithm), packed := io.BytesIO())
            self._ranks.broadcast(packed.getvalue())
        else:
            checkpoint = torch.load(io.BytesIO(self._ranks.broadcast(b"")), weights_only=True)
            checkpointer.set_hyperparameters(algorithm, checkpoint["tuning"])
            checkpointer.resume(algorithm, checkpoint)

    def on_command(self, command: ForLearner) -> None:
        if isinstance(command, ShareStats):
            self._unshared.append(command.sampled)
        self._wants_to_stop |= isinstance(command, RequestStop)

    def before_update(self) -> bool:
        if not self._stopping:
            with self._learner.timed(SYNCING):
                self._synchronize()
        return not self._stopping

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        with self._learner.timed(SYNCING):
            realigned = self._ranks.align(self._learner.algorithm.model)
        if stats is not None:
            stats["ranks_realigned"] = float(realigned)

    def _synchronize(self) -> None:
        own, self._unshared = [(each.steps, each.episodes) for each in self._unshared], []
        shared, wishes = zip(*self._ranks.exchange([own, self._wants_to_stop]), strict=True)
        for rank, updates in enumerate(shared):
            self._pool.add(rank, (Sampled(steps, episodes) for steps, episodes in updates))
        self._stopping = any(wishes)
        self._learner.event_loop.report(RanksSynced(self._pool.take(), self._stopping))
