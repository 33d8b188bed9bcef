"""Keeping the ranks in step.

At the start they check that they have the same job. Before each update, their learners pool the scores and agree on
whether to stop."""

import io
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sf_core.config.flags import flags_of
from sf_core.config.sections import LayoutConfig
from sf_core.distributed.ranks import DistributedRanks
from sf_core.distributed.rendezvous import Rendezvous, StoreAddress
from sf_core.envs.infos import Episode
from sf_core.errors import UsageError
from sf_core.learning.algorithm import UpdateStats
from sf_core.process_state import environment_variable
from sf_core.processes.event_loop import SYNCING
from sf_core.processes.machine import wake_without_preempting
from sf_core.processes.messages import ProcessId, Report
from sf_core.settings.loading import Settings
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.training.wiring import Feature, Wiring
from sf_core.workers.learner import LearnerListener, LearnerWorker
from sf_core.workers.messages import ForLearner, Sampled, Updated

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class SeveralRanks(Feature):
    """Has the learners of all ranks train one policy together."""

    def __init__(self, store_address: StoreAddress) -> None:
        self._store_address = store_address

    def attach(self, wiring: Wiring) -> None:
        (learner,) = wiring.learners
        learner.listeners.append(RankLearner(learner, self._store_address))

    def listeners(self, job: Job, progress: Sequence[Progress], send: Send) -> list[RunnerListener]:
        return [RankListener(progress[0], send)]


def agree(job: Job, settings: Settings, rendezvous: Rendezvous) -> Job:
    """Check that all ranks have the same job. Return it with rank 0's seed and frames, and this rank's first env."""
    if (policies := job.mapping.policies) > 1:
        raise UsageError(f"Ranks train one policy together, and this run has {policies}. Start it without torchrun.")
    if job.config.policies.self_play:
        raise UsageError("--self_play keeps its past versions on one machine. Leave it out, or start without torchrun.")

    (policy,) = job.policies
    device = policy.learner_model.device
    everyone = rendezvous.exchange(
        {
            "terms": _shared_terms(job, settings),
            # Each rank may number its GPUs anew, so their ids are compared.
            "gpu": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
            "seed": job.seed,
            "envs": job.layout.num_envs,
            "env_steps": policy.start.env_steps,
            "env_calls": policy.start.env_calls,
            "has_run": settings.folder.has_checkpoints,
        }
    )
    for index in range(1, len(everyone)):
        _check_against_earlier_ranks(everyone, index)

    first = everyone[0]
    start = replace(policy.start, env_steps=first["env_steps"], env_calls=first["env_calls"])
    envs = [each["envs"] for each in everyone]
    return replace(
        job,
        policies=[replace(policy, start=start)],
        seed=first["seed"],
        first_env=sum(envs[: job.rank.index]),
        other_envs=sum(envs) - job.layout.num_envs,
    )


def _shared_terms(job: Job, settings: Settings) -> dict[str, Any]:
    """Return what must be equal on all ranks. Each node has its own paths and its own layout."""
    values = job.config.flat()
    model = job.policies[0].learner_model
    terms = {f"--{name}": values[name] for name in settings.inherited_flags() if name not in flags_of(LayoutConfig)}
    terms["--device"] = job.results()["device"]
    terms["The env"] = str(model.spec)
    terms["The model"] = [list(tensor.shape) for tensor in model.template.state_dict().values()]
    return terms


def _check_against_earlier_ranks(everyone: Sequence[Mapping[str, Any]], index: int) -> None:
    first = everyone[0]
    other = everyone[index]
    gpus = [each["gpu"] for each in everyone[:index]]
    if other["gpu"] and other["gpu"] in gpus:
        raise UsageError(
            f"Ranks {gpus.index(other['gpu'])} and {index} would share a GPU, and each needs its own. Start at most "
            "one rank for each GPU, give each its own LOCAL_RANK, and name no GPU in --device."
        )
    for name, expected in first["terms"].items():
        if (found := other["terms"].get(name)) != expected:
            raise UsageError(
                f"{name} is {expected!s:.200} on rank 0 and {found!s:.200} on rank {index}. "
                "Give every node the same command, code and kind of device."
            )
    if other["has_run"] and not first["has_run"]:
        raise UsageError(
            f"The run's checkpoints are on the node of rank {index}, and only rank 0 reads them. "
            "Copy the run folder to rank 0's node, or choose another --experiment."
        )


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
    stopping: bool  # It is true if any rank has asked to end the run.


class RankListener(RunnerListener):
    """The runner's side: it counts episodes only once they are pooled, and stops only when all ranks do."""

    def __init__(self, progress: Progress, send: Send) -> None:
        self._progress = progress
        self._send = send
        self._stopping = False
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
        unshared = self._unshared
        self._unshared = []
        sampled = Sampled(
            sum(each.steps for each in unshared), [episode for each in unshared for episode in each.episodes]
        )
        self._send(ShareStats(0, sampled))

    def can_stop(self) -> bool:
        if self._stopping or self._progress.step_budget_spent:  # All ranks count the same frames.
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
        steps = 0
        episodes: list[Episode] = []
        while all(self._waiting):
            update = [of_rank.popleft() for of_rank in self._waiting]
            steps += sum(of_rank.steps for of_rank in update)
            # Interleaved from the newest back, so that a window of recent episodes holds some of every rank's.
            rows = itertools.zip_longest(*(reversed(of_rank.episodes) for of_rank in update))
            episodes += reversed([episode for row in rows for episode in row if episode])
        return Sampled(steps, episodes)


class RankLearner(LearnerListener):
    """The learner's side: it joins the process group, starts from rank 0's state and exchanges the scores."""

    def __init__(self, learner: LearnerWorker, store_address: StoreAddress) -> None:
        self._learner = learner
        self._address = store_address
        self._unshared: list[Sampled] = []
        self._pool = ScorePool(store_address.rank.size)
        self._wants_to_stop = False
        self._stopping = False

    def on_start(self) -> Iterator[str]:
        learner = self._learner
        address = self._address
        store = self._address.connect()
        yield from address.barrier(store, "learners")  # Joining the group waits in silence, and hears no stop.
        if interface := os.environ.get(GLOO_INTERFACE) or address.interface():
            learner.cleanup.enter_context(environment_variable(GLOO_INTERFACE, interface))
        # NCCL's watchdog would end the process when a rank is lost, before it could save.
        learner.cleanup.enter_context(environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"))
        if learner.event_loop.has_own_process:
            wake_without_preempting()  # Gloo's threads spin while they wait for such a lock
        self._ranks = DistributedRanks(
            store,
            index=address.rank.index,
            size=address.rank.size,
            device=learner.setup.model.device,
            timeout=address.timeout,
            give_up=learner.event_loop.is_out_of_time,
        )
        learner.ranks = self._ranks
        learner.cleanup.callback(self._ranks.close)

    def on_restore(self) -> None:
        """Send rank 0's state to the others, which have no run folder."""
        algorithm = self._learner.algorithm
        checkpointer = self._learner.checkpointer
        if self._address.rank.is_main:
            torch.save(checkpointer.pack(algorithm), packed := io.BytesIO())
            self._ranks.broadcast(packed.getvalue())
        else:
            checkpoint = torch.load(io.BytesIO(self._ranks.broadcast(b"")), weights_only=True)
            algorithm.set_hyperparameters(checkpoint["tuning"])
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

    def after_update(self, env_steps_before: int, stats: UpdateStats | None) -> None:
        with self._learner.timed(SYNCING):
            realigned = self._ranks.align(self._learner.algorithm.model)
        if stats is not None:
            stats.others["ranks_realigned"] = float(realigned)

    def _synchronize(self) -> None:
        unshared = [(each.steps, each.episodes) for each in self._unshared]
        self._unshared = []
        shared, wishes = zip(*self._ranks.exchange([unshared, self._wants_to_stop]), strict=True)
        for rank, updates in enumerate(shared):
            self._pool.add(rank, (Sampled(steps, episodes) for steps, episodes in updates))
        self._stopping = any(wishes)
        self._learner.event_loop.report(RanksSynced(self._pool.take(), self._stopping))
