"""Which workers a run has, which process each runs in, who signals whom, and how optional features attach."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from sf_core.compiling.compiler import Compiler, CudaGraphs
from sf_core.envs.family import EnvContext, NoOptions
from sf_core.envs.seeds import derive_seeds
from sf_core.learning.batcher import BufferTracker
from sf_core.learning.weights import SharedWeights
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.messages import ProcessId, Role, learner_id
from sf_core.processes.sockets import SocketTransport, Transport
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.storage.checkpointer import Checkpointer
from sf_core.training.compilation import ACTING, LEARNING
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.inference import DeterministicInferenceWorker, InferenceWorker
from sf_core.workers.learner import LearnerSetup, LearnerWorker
from sf_core.workers.rollout import EnvStart, RolloutWorker


class Wiring:
    """Builds a job's shared memory, its learners, inference workers and rollout workers, and connects their signals."""

    def __init__(self, job: Job) -> None:
        layout = job.layout
        self.job = job
        self.event_loops: dict[ProcessId, EventLoop] = {}
        self.pools: list[SharedWeights] = []  # In self-play, each policy has a pool of frozen opponents.
        if job.mapping.pool:
            self.pools = [SharedWeights(policy.learner_model.template, job.mapping.pool) for policy in job.policies]
        self._seeds = _seed_source(job)
        self._buffers = RolloutBuffers(
            job.spec,
            state_size=job.policies[0].learner_model.template.state_size,
            rollout=job.config.batch.rollout,
            width=job.agents_per_group,
            groups=layout.groups,
            per_group=job.buffers_per_group,
            policies=job.mapping.policies,
            has_values=job.algorithm.reads_values(job.config),
            device=layout.simulator_device,
        )
        self._balance = CpuBalance(
            layout.num_workers,
            fewest_threads=layout.learner_threads,
            most_threads=layout.most_learner_threads,
            may_grow=not job.deterministic,
        )
        self._weights: list[SharedWeights] = []

        self.learners = [self._add_learner(policy) for policy in range(job.mapping.policies)]
        servers = [
            self._add_inference(self.event_loop(ProcessId(Role.INFERENCE, index)), index)
            for index in range(layout.inference_workers)
        ]
        env_seeds = self._seeds("envs", layout.num_envs)
        for index in range(layout.num_workers):
            cpus = layout.worker_cpus[index] if layout.worker_cpus else None
            process = learner_id(0, 1) if job.is_on_device else ProcessId(Role.ROLLOUT, index)
            event_loop = self.event_loop(process, cpus=cpus)
            groups = range(index * layout.worker_num_splits, (index + 1) * layout.worker_num_splits)
            rollout = self._add_rollout(event_loop, index, groups, _env_starts(job, index, env_seeds))
            inference = servers[index % len(servers)] if servers else self._add_inference(event_loop, index)
            self._connect(rollout, groups, inference)

    def event_loop(self, process: ProcessId, threads: int = 1, cpus: tuple[int, ...] | None = None) -> EventLoop:
        """Return a process's event loop, making it if need be. In serial mode, all share one."""
        layout = self.job.config.layout
        process = ProcessId(Role.TRAINER) if layout.serial_mode else process
        if process not in self.event_loops:
            self.event_loops[process] = EventLoop(process, threads, cpus, layout.default_niceness)
            self.event_loops[process].restarts = self.job.full_restarts
        return self.event_loops[process]

    def _connect(self, rollout: RolloutWorker, groups: range, inference: InferenceWorker) -> None:
        """Connect the signals that drive training."""
        rollout.connect("actions_needed", inference, inference.on_actions_needed)
        for policy, learner in enumerate(self.learners):
            rollout.connect(f"buffer_full:{policy}", learner, learner.on_buffer_full)
        for group in groups:
            inference.connect(f"actions_ready:{group}", rollout, rollout.on_actions_ready)
            if self.job.deterministic:
                self.learners[0].connect(f"weights_ready:{group}", inference, inference.on_weights_ready)
            for learner in self.learners:
                learner.connect(f"buffer_free:{group}", rollout, rollout.on_buffer_free)

    def _add_learner(self, index: int) -> LearnerWorker:
        job = self.job
        config = job.config
        policy = job.policies[index]
        if config.cuda.cuda_graph_updates and policy.learner_model.device.type == "cuda" and job.rank.size == 1:
            compiler: Compiler = CudaGraphs("cuda_graph_updates")
        else:
            compiler = job.compilation.compiler_for(LEARNING, job.layout.learner_threads)
        # A deterministic run with a backlog samples during an update anyway. One without must release early.
        needs_early_release = config.layout.num_batches_to_accumulate == 1 and job.mapping.policies == 1
        setup = LearnerSetup(
            algorithm=job.algorithm,
            model=policy.learner_model,
            # A family's options may be of a class that another process cannot import.
            config=replace(config, env_options=NoOptions()),
            context=job.algorithm_context(index, self._seeds("learner", index + 1)[index], compiler),
            kind=job.mapping.kinds[index],
            trajectories_per_batch=job.trajectories_per_batch,
            releases_early=job.is_async and (needs_early_release or not job.deterministic),
        )
        checkpointer = Checkpointer(
            policy.folder, policy.format, config.saving, policy.start, writes=job.rank.is_main, run_id=job.run_id
        )
        (buffer_seed,) = self._seeds("buffers", 1)
        tracker = BufferTracker(self._buffers, in_order=job.deterministic, seed=buffer_seed, policy=index)
        versions_in_use = 1
        if tracker.in_order:
            versions_in_use = tracker.versions_in_use(job.trajectories_per_batch) * (2 if setup.releases_early else 1)
        weights = SharedWeights(policy.learner_model.template, 1 + versions_in_use, job.layout.simulator_device)
        self._weights.append(weights)
        event_loop = self.event_loop(learner_id(index, job.mapping.policies), job.layout.learner_threads)
        return LearnerWorker(event_loop, setup, checkpointer, tracker, weights, self._balance)

    def _add_inference(self, event_loop: EventLoop, index: int) -> InferenceWorker:
        job = self.job
        factories = [policy.actor_models[index % len(policy.actor_models)] for policy in job.policies]
        kind = DeterministicInferenceWorker if self.job.deterministic else InferenceWorker
        uses_graphs = job.config.cuda.cuda_graphs and factories[0].device.type == "cuda"
        compiler = CudaGraphs("cuda_graphs") if uses_graphs else job.compilation.compiler_for(ACTING)
        return kind(event_loop, self._buffers, job.mapping, factories, self._weights, self.pools, compiler)

    def _add_rollout(self, event_loop: EventLoop, index: int, groups: range, starts: list[EnvStart]) -> RolloutWorker:
        job = self.job
        return RolloutWorker(
            event_loop,
            worker=index,
            make_env=job.make_env,
            spec=job.spec,
            buffers=self._buffers,
            starts={group: starts[split :: len(groups)] for split, group in enumerate(groups)},
            balance=self._balance,
            episode_window=job.config.saving.stats_avg,
            reports_all_episodes=job.has_callback,
            deterministic=job.deterministic,
            spreads_time_limits=job.config.layout.decorrelate_envs_on_one_worker,
            mapping=job.mapping,
            pools=self.pools,
            noise=job.config.noise,
            first_calls=job.env_calls,
        )


class Feature:
    """An optional part of a run, such as evaluation. A run that does not use one never imports it."""

    def attach(self, wiring: Wiring) -> None:
        """Add its listeners to the learners, and any workers of its own. It is called anew after a full restart."""

    def listeners(self, job: Job, progress: Sequence[Progress], send: Send) -> list[RunnerListener]:
        """Make its listeners for the runner."""
        return []

    def has_work_left(self, job: Job) -> bool:
        """Return whether a run that has spent its budget must start again for its sake."""
        return False


def make_transport(job: Job) -> Transport:
    if job.config.layout.transport == "sockets":
        return SocketTransport()
    from sf_core.processes.signal_slot import SignalSlotTransport

    # For each buffer, a process may be due a signal from each learner, one about actions and one about weights.
    return SignalSlotTransport(job.layout.groups * job.buffers_per_group * (job.mapping.policies + 2))


def _seed_source(job: Job) -> Callable[[str, int], list[int]]:
    """Return a function from a label and a count to seeds, which differ between ranks and after each resume."""
    seed = job.seed
    if not job.rank.is_main:
        (seed,) = derive_seeds(seed, 0, f"rank {job.rank.index}", 1)
    return functools.partial(derive_seeds, seed, sum(policy.start.env_steps for policy in job.policies))


def _env_starts(job: Job, worker: int, seeds: list[int]) -> list[EnvStart]:
    random_steps = job.warm_up_steps()
    starts = []
    for slot in range(job.layout.num_envs_per_worker):
        index = worker * job.layout.num_envs_per_worker + slot
        context = EnvContext(
            worker_index=worker,
            slot_index=slot,
            env_index=job.first_env + index,
            seed=seeds[index],
            training=True,
            device=job.env_device,
        )
        starts.append(EnvStart(context, random_steps[slot * job.layout.num_workers + worker]))
    return starts
