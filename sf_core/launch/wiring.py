"""Which components exist, where they run and who signals whom. Every mode is a choice made here."""

import functools
import math
from collections.abc import Callable, Sequence

from sf_core.distributed.sync import RankComponent
from sf_core.envs.context import EnvContext
from sf_core.envs.seeds import derive_seeds
from sf_core.evaluation.worker import EvaluationWorker
from sf_core.learning.buffer_tracker import BufferTracker
from sf_core.learning.ppo import PPOConfig
from sf_core.learning.weights import SharedWeights
from sf_core.models.actor_critic import ActorCritic
from sf_core.processes.event_loop import EventLoop
from sf_core.sampling.evaluation import share_out
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.training.job import EvaluationSetup, Job
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.inference import DeterministicInferenceWorker, InferenceWorker
from sf_core.workers.learner import LearnerWorker, Outlets
from sf_core.workers.rollout import EnvStart, RolloutWorker
from sf_core.workers.snapshots import Snapshots

LEARNER, EVALUATOR = "learner", "evaluator"
DECORRELATION_ROLLOUTS = 4  # the envs' random starts are spread evenly over this many rollouts
EVALUATION_ENVS = 4  # during training
LONGEST_POOL_PERIOD = 1_000_000  # frames


def learner_name(policy: int, policies: int) -> str:
    return LEARNER if policies == 1 else f"{LEARNER} {policy}"


def wire_evaluation(
    setup: EvaluationSetup,
    snapshots: Sequence[SharedWeights],
    episodes: int,
    workers: int,
    most_envs: int,
    seed: int,
    event_loop: Callable[[str], EventLoop] = EventLoop,
    policy: int = 0,
    first: tuple[int, int] = (0, 0),
) -> list[EventLoop]:
    """Evaluators that play `episodes` between them, on up to `most_envs` each.

    `first` has the first worker's index and the first env's, which come after those of training.
    """
    event_loops, games = [], setup.spec.games
    for worker, share in enumerate(share_out(episodes, workers)):
        count = math.ceil(min(share, most_envs) / games)
        own_seed, *seeds = derive_seeds(seed, 0, f"evaluator {worker}", count + 1)
        envs = [
            EnvContext(
                first[0] + worker, index, first[1] + worker * most_envs + index, seeds[index], device=setup.env_device
            )
            for index in range(count)
        ]
        event_loops.append(home := event_loop(f"{EVALUATOR} {policy + worker}"))
        EvaluationWorker(home, setup, snapshots, envs, share_out(share, count * games), own_seed, policy)
    return event_loops


def wire(job: Job) -> list[EventLoop]:
    config, layout, spec, mapping = job.config, job.layout, job.spec, job.mapping
    assert config.run.seed is not None
    rank, own_seed = job.store_address.rank, config.run.seed
    if not rank.is_main:
        (own_seed,) = derive_seeds(own_seed, 0, f"rank {rank.index}", 1)
    seeds = functools.partial(derive_seeds, own_seed, sum(policy.start.env_steps for policy in job.policies))
    new_learner = functools.partial(RankComponent, job.store_address) if rank.size > 1 else LearnerWorker
    deterministic, state_size = config.layout.deterministic, job.policies[0].learner_model.template.state_size
    sizes = config.batch.rollout, layout.envs_per_group * spec.num_agents, layout.groups, layout.buffers_per_group
    buffers = RolloutBuffers(spec, state_size, *sizes, mapping.policies)
    balance = CpuBalance(layout.num_workers, layout.learner_threads, layout.most_learner_threads, not deterministic)
    event_loops: dict[str, EventLoop] = {}

    def event_loop(name: str, threads: int = 1, cpus: tuple[int, ...] | None = None) -> EventLoop:
        name = "trainer" if config.layout.serial_mode else name
        if name not in event_loops:
            event_loops[name] = EventLoop(name, threads, cpus, config.layout.default_niceness)
        return event_loops[name]

    learners, outlets = [], []
    frameskip = spec.frameskip if config.saving.summaries_use_frameskip else 1
    releases_early = config.layout.async_rl and not deterministic
    for index, policy in enumerate(job.policies):
        home = event_loop(learner_name(index, mapping.policies), layout.learner_threads)
        seed = seeds("learner", index + 1)[index]
        tracker = BufferTracker(buffers, deterministic, seeds("loans", 1)[0], index)
        outlets.append(_outlets(job, policy.learner_model.template, tracker))
        learning = PPOConfig(
            config.batch, config.loss, config.optimizer, config.run.train_for_env_steps, frameskip, index, config.cuda
        )
        parts = policy.learner_model, learning, policy.checkpointer, tracker, outlets[index], balance
        learners.append(new_learner(home, *parts, releases_early, mapping.kinds[index], seed))
    weights, pools = [own.acting for own in outlets], [own.pool.weights for own in outlets if own.pool]

    def add_inference(home: EventLoop, index: int) -> InferenceWorker:
        factories = [policy.actor_models[index % len(policy.actor_models)] for policy in job.policies]
        kind, (seed,) = (
            DeterministicInferenceWorker if deterministic else InferenceWorker,
            seeds(f"inference {index}", 1),
        )
        return kind(home, buffers, mapping, factories, weights, pools, seed, config.cuda.cuda_graphs)

    servers = [
        add_inference(event_loop(f"inference worker {index}"), index) for index in range(layout.inference_workers)
    ]
    env_seeds = seeds("envs", layout.num_workers * layout.num_envs_per_worker)
    for worker in range(layout.num_workers):
        home = event_loop(f"rollout worker {worker}", cpus=layout.worker_cpus[worker] if layout.worker_cpus else None)
        groups = range(worker * layout.worker_num_splits, (worker + 1) * layout.worker_num_splits)
        starts = _env_starts(job, worker, env_seeds)
        envs = {group: starts[split :: layout.worker_num_splits] for split, group in enumerate(groups)}
        window = config.saving.stats_avg
        rollout = RolloutWorker(
            home, worker, job.make_env, spec, buffers, envs, balance, window, deterministic, mapping, pools
        )
        inference = servers[worker % len(servers)] if servers else add_inference(home, worker)

        rollout.connect("actions_needed", inference, inference.on_actions_needed)
        for index, learner in enumerate(learners):
            rollout.connect(f"buffer_full:{index}", learner, learner.on_buffer_full)
        for group in groups:
            inference.connect(f"actions_ready:{group}", rollout, rollout.on_actions_ready)
            for learner in learners:
                learner.connect(f"buffer_free:{group}", rollout, rollout.on_buffer_free)

    for index, own in enumerate(outlets):
        if job.evaluation and own.evaluation:
            work = config.evaluation.eval_episodes, 1, EVALUATION_ENVS, config.run.seed
            training_envs = (job.all_envs or len(env_seeds)) * spec.num_agents  # those of a vector have an index each
            first = layout.num_workers + index, training_envs + index * EVALUATION_ENVS
            wire_evaluation(job.evaluation, [own.evaluation.weights], *work, event_loop, index, first)
    return list(event_loops.values())


def _outlets(job: Job, model: ActorCritic, tracker: BufferTracker) -> Outlets:
    config = job.config
    in_use = tracker.versions_in_use(config.batch.trajectories) if tracker.in_order else 1
    evaluation = Snapshots(SharedWeights(model), config.evaluation.eval_every_env_steps) if job.evaluation else None
    period = config.run.period(config.policies.self_play_period_env_steps, LONGEST_POOL_PERIOD)
    pool = Snapshots(SharedWeights(model, job.mapping.pool), period) if job.mapping.pool else None
    return Outlets(SharedWeights(model, 1 + in_use), evaluation, pool)


def _env_starts(job: Job, worker: int, seeds: list[int]) -> list[EnvStart]:
    span = DECORRELATION_ROLLOUTS * job.config.batch.rollout if job.config.layout.decorrelate_envs_on_one_worker else 0
    workers, per_worker = job.layout.num_workers, job.layout.num_envs_per_worker
    first = worker * per_worker
    return [
        EnvStart(
            EnvContext(worker, index, job.first_env + first + index, seeds[first + index], True, job.env_device),
            random_steps=(index * workers + worker) * span // len(seeds),
        )
        for index in range(per_worker)
    ]
