"""Which workers a run has, which process each runs in, who signals whom, and where optional features attach."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sf_core.compiling.compiler import CudaGraphs
from sf_core.distributed.rendezvous import StoreAddress
from sf_core.distributed.sync import RankLearner, RankListener
from sf_core.envs.family import EnvContext
from sf_core.envs.seeds import derive_seeds
from sf_core.evaluation.periodic import EvaluationListener, SnapshotPublisher
from sf_core.evaluation.worker import EvaluationSetup, wire_evaluation
from sf_core.learning.batcher import BufferTracker
from sf_core.learning.weights import SharedWeights
from sf_core.monitor.diagnosis import Diagnosis
from sf_core.monitor.display import Display, ProgressBar
from sf_core.monitor.time_report import TimeReport, bottleneck_advice
from sf_core.population.pbt import PBT, PbtLearner
from sf_core.population.self_play import OpponentPool, RatingRecorder, Ratings
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.messages import ProcessId, Role, learner_id
from sf_core.processes.sockets import SocketTransport, Transport
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.stopping import StopSignals
from sf_core.storage.checkpointer import Checkpointer
from sf_core.storage.summaries import read_curve
from sf_core.training.compilation import ACTING, LEARNING
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.inference import DeterministicInferenceWorker, InferenceWorker
from sf_core.workers.learner import LearnerSetup, LearnerWorker, Snapshots
from sf_core.workers.rollout import EnvStart, RolloutWorker

DECORRELATION_ROLLOUTS = 4  # the envs' random starts are spread evenly over this many rollouts

EVALUATION_ENVS = 4  # during training
LONGEST_POOL_PERIOD = 1_000_000  # frames


class Wiring:
    """Builds a job's shared memory, its learners, inference workers and rollout workers, and connects their signals.

    `pools` has each policy's frozen opponents, if there are any.
    """

    def __init__(self, job: Job, pools: Sequence[SharedWeights]) -> None:
        config, layout = job.config, job.layout
        self.event_loops: dict[ProcessId, EventLoop] = {}
        self._job, self._pools, self._seeds = job, pools, _seed_source(job)
        self._deterministic = bool(config.layout.deterministic)
        state_size, agents = (
            job.policies[0].learner_model.template.state_size,
            layout.envs_per_group * job.spec.num_agents,
        )
        sizes = config.batch.rollout, agents, layout.groups, layout.buffers_per_group
        self._buffers = RolloutBuffers(
            job.spec, state_size, *sizes, job.mapping.policies, job.algorithm.reads_values(config)
        )
        threads = layout.learner_threads, layout.most_learner_threads
        self._balance = CpuBalance(layout.num_workers, *threads, not self._deterministic)
        self._weights: list[SharedWeights] = []

        self.learners = [self._add_learner(policy) for policy in range(job.mapping.policies)]
        servers = [
            self._add_inference(self.event_loop(ProcessId(Role.INFERENCE, index)), index)
            for index in range(layout.inference_workers)
        ]
        env_seeds = self._seeds("envs", layout.num_workers * layout.num_envs_per_worker)
        for index in range(layout.num_workers):
            cpus = layout.worker_cpus[index] if layout.worker_cpus else None
            event_loop = self.event_loop(ProcessId(Role.ROLLOUT, index), cpus=cpus)
            groups = range(index * layout.worker_num_splits, (index + 1) * layout.worker_num_splits)
            rollout = self._add_rollout(event_loop, index, groups, _env_starts(job, index, env_seeds))
            inference = servers[index % len(servers)] if servers else self._add_inference(event_loop, index)
            self._connect(rollout, groups, inference)

    def event_loop(self, process: ProcessId, threads: int = 1, cpus: tuple[int, ...] | None = None) -> EventLoop:
        """Return a process's event loop, making it if need be. In serial mode, all share one."""
        layout = self._job.config.layout
        process = ProcessId(Role.TRAINER) if layout.serial_mode else process
        if process not in self.event_loops:
            self.event_loops[process] = EventLoop(process, threads, cpus, layout.default_niceness)
            self.event_loops[process].restarts = self._job.full_restarts
        return self.event_loops[process]

    def _connect(self, rollout: RolloutWorker, groups: range, inference: InferenceWorker) -> None:
        """Connect the signals that drive training."""
        rollout.connect("actions_needed", inference, inference.on_actions_needed)
        for policy, learner in enumerate(self.learners):
            rollout.connect(f"buffer_full:{policy}", learner, learner.on_buffer_full)
        for group in groups:
            inference.connect(f"actions_ready:{group}", rollout, rollout.on_actions_ready)
            if self._deterministic:
                self.learners[0].connect(f"weights_ready:{group}", inference, inference.on_weights_ready)
            for learner in self.learners:
                learner.connect(f"buffer_free:{group}", rollout, rollout.on_buffer_free)

    def _add_learner(self, index: int) -> LearnerWorker:
        job, config, policy = self._job, self._job.config, self._job.policies[index]
        seed, budget = self._seeds("learner", index + 1)[index], config.run.train_for_env_steps
        uses_graph = (
            config.cuda.cuda_graph_updates and policy.learner_model.device.type == "cuda" and job.rank.size == 1
        )
        # A deterministic run with a backlog samples during an update anyway. One without must release early.
        needs_early_release = config.layout.num_batches_to_accumulate == 1 and job.mapping.policies == 1
        releases_early = config.layout.async_rl and (needs_early_release or not self._deterministic)
        setup = LearnerSetup(
            policy=index,
            kind=job.mapping.kinds[index],
            model=policy.learner_model,
            make_algorithm=job.algorithm.factory(job.learner_terms(index, seed)),
            compiler=CudaGraphs("cuda_graph_updates")
            if uses_graph
            else job.compilation.compiler_for(LEARNING, job.layout.learner_threads),
            seed=seed,
            trajectories=job.batch.trajectories,
            env_step_budget=budget,
            releases_early=releases_early,
            overlap_copies=config.cuda.overlap_copies,
        )
        checkpointer = Checkpointer(
            policy.folder, policy.format, config.saving, policy.start, job.rank.is_main, job.run_id
        )
        (buffer_seed,) = self._seeds("loans", 1)  # another label would change every deterministic run
        tracker = BufferTracker(self._buffers, self._deterministic, buffer_seed, index)
        in_use = tracker.versions_in_use(job.batch.trajectories) * (1 + releases_early) if tracker.in_order else 1
        self._weights.append(weights := SharedWeights(policy.learner_model.template, 1 + in_use))
        event_loop = self.event_loop(learner_id(index, job.mapping.policies), job.layout.learner_threads)
        return LearnerWorker(event_loop, setup, checkpointer, tracker, weights, self._balance)

    def _add_inference(self, event_loop: EventLoop, index: int) -> InferenceWorker:
        job = self._job
        factories = [policy.actor_models[index % len(policy.actor_models)] for policy in job.policies]
        kind = DeterministicInferenceWorker if self._deterministic else InferenceWorker
        uses_graphs = job.config.cuda.cuda_graphs and factories[0].device.type == "cuda"
        compiler = CudaGraphs("cuda_graphs") if uses_graphs else job.compilation.compiler_for(ACTING)
        return kind(event_loop, self._buffers, job.mapping, factories, self._weights, self._pools, compiler)

    def _add_rollout(self, event_loop: EventLoop, index: int, groups: range, starts: list[EnvStart]) -> RolloutWorker:
        job = self._job
        return RolloutWorker(
            event_loop,
            index,
            job.make_env,
            job.spec,
            self._buffers,
            {group: starts[split :: len(groups)] for split, group in enumerate(groups)},
            self._balance,
            job.config.saving.stats_avg,
            job.has_callback,
            self._deterministic,
            job.mapping,
            self._pools,
            job.config.exploration,
            job.env_calls,
        )


def make_transport(job: Job) -> Transport:
    if job.config.layout.transport == "sockets":
        return SocketTransport()
    from sf_core.processes.signal_slot import SignalSlotTransport

    # For each buffer, a process may be due a signal from each learner, one about actions and one about weights.
    return SignalSlotTransport(job.layout.groups * job.layout.buffers_per_group * (job.mapping.policies + 2))


def _seed_source(job: Job) -> Callable[[str, int], list[int]]:
    """Return a function from a label and a count to seeds, which differ between ranks and after each resume."""
    seed = job.config.run.seed
    assert seed is not None
    if not job.rank.is_main:
        (seed,) = derive_seeds(seed, 0, f"rank {job.rank.index}", 1)
    return functools.partial(derive_seeds, seed, sum(policy.start.env_steps for policy in job.policies))


def warm_up_steps(job: Job) -> list[int]:
    """Return the random steps that each env takes before training, so that episodes do not move in step."""
    span = DECORRELATION_ROLLOUTS * job.config.batch.rollout if job.config.layout.decorrelate_envs_on_one_worker else 0
    envs = job.layout.num_workers * job.layout.num_envs_per_worker
    return [index * span // envs for index in range(envs)]


def _env_starts(job: Job, worker: int, seeds: list[int]) -> list[EnvStart]:
    workers, per_worker, steps = job.layout.num_workers, job.layout.num_envs_per_worker, warm_up_steps(job)
    first = worker * per_worker
    return [
        EnvStart(
            EnvContext(worker, index, job.first_env + first + index, seeds[first + index], True, job.env_device),
            random_steps=steps[index * workers + worker],
        )
        for index in range(per_worker)
    ]


@dataclass(frozen=True)
class Features:
    """What evaluation, several ranks, PBT, self-play and the display need besides the job."""

    evaluation: EvaluationSetup | None
    store_address: StoreAddress

    def wire(self, job: Job) -> list[EventLoop]:
        """Wire the job, add the features' listeners and workers, and return every event loop."""
        config, size = job.config, job.mapping.pool
        pools = [SharedWeights(policy.learner_model.template, size) for policy in job.policies] if size else []
        wiring = Wiring(job, pools)
        for policy, learner in enumerate(wiring.learners):
            if job.rank.size > 1:  # first, so that the others see weights that agree with rank 0's
                learner.listeners.append(RankLearner(learner, self.store_address))
            if self.evaluation:
                snapshots = _add_evaluator(job, self.evaluation, wiring, policy)
                learner.listeners.append(SnapshotPublisher(learner, snapshots, _owed_evaluations(job)[policy]))
            if pools:
                period = config.run.period(config.policies.self_play_period_env_steps, LONGEST_POOL_PERIOD)
                learner.listeners.append(OpponentPool(learner, Snapshots(pools[policy], period)))
            learner.listeners += [RatingRecorder(learner), PbtLearner(learner)]
        return list(wiring.event_loops.values())

    def has_work_left(self, job: Job) -> bool:
        """Return whether a run that has spent its budget lacks its last evaluation."""
        if not self.evaluation or job.rank.size > 1:
            return False
        curves = ((read_curve(each.folder.summaries, "eval/reward"), each.start.env_steps) for each in job.policies)
        return any(not points or points[-1].env_steps < env_steps for points, env_steps in curves)

    def listeners(
        self, job: Job, progress: Sequence[Progress], send: Send, signals: StopSignals
    ) -> list[RunnerListener]:
        """Make the runner's listeners. Ratings come before PBT, which copies a donor's rating."""
        console, best_metric = job.config.console, job.config.saving.save_best_metric
        return [
            *([RankListener(progress[0], send)] if job.rank.size > 1 else []),
            *([EvaluationListener(progress, _owed_evaluations(job), best_metric, send)] if self.evaluation else []),
            Ratings(progress, job.mapping.kinds, send),
            PBT(job, progress, send),
            Display(progress, job.rank.is_main and not console.hides_log),
            *([ProgressBar(progress)] if job.rank.is_main and console.progress_bar else []),
            TimeReport(bottleneck_advice(job), signals),
            *([Diagnosis(job, progress)] if job.rank.is_main else []),
        ]


def _owed_evaluations(job: Job) -> list[bool]:
    """Return whether each policy starts at its last frame, so that its last evaluation may have been cut short."""
    budget = job.config.run.train_for_env_steps
    return [policy.start.env_steps >= budget for policy in job.policies]


def _add_evaluator(job: Job, setup: EvaluationSetup, wiring: Wiring, policy: int) -> Snapshots:
    """Add a policy's evaluator, and return where it looks for weights."""
    config, layout = job.config, job.layout
    assert config.run.seed is not None
    weights = SharedWeights(job.policies[policy].learner_model.template)
    # Each env of a vector has an index of its own.
    first = layout.num_workers + policy, job.all_agents + policy * EVALUATION_ENVS
    work = config.evaluation.eval_episodes, 1, 1 if setup.spec.has_one_copy else EVALUATION_ENVS, config.run.seed
    wire_evaluation(setup, [weights], *work, wiring.event_loop, policy, first)
    return Snapshots(weights, config.evaluation.eval_every_env_steps)
