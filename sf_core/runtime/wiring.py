"""Which components exist, where they run and who signals whom. Every mode is a choice made here."""

import functools
import math
from collections.abc import Callable

from sf_core.envs.context import EnvContext
from sf_core.envs.seeds import derive_seeds
from sf_core.learning.learner import LearnerConfig
from sf_core.learning.loans import Loans
from sf_core.learning.weights import SharedWeights
from sf_core.runtime.balance import CpuBalance
from sf_core.runtime.evaluator_component import EvaluatorComponent
from sf_core.runtime.inference_component import InferenceComponent, RepeatableInference
from sf_core.runtime.job import EvaluationSetup, Job
from sf_core.runtime.learner_component import LearnerComponent, Snapshots
from sf_core.runtime.portable import PortableFactory
from sf_core.runtime.sampler_components import EnvStart, ProbeComponent, RolloutComponent
from sf_core.runtime.station import Station
from sf_core.sampling.evaluation import share_out
from sf_core.sampling.trajectories import TrajectorySlots

LEARNER, EVALUATOR = "learner", "evaluator"
DECORRELATION_ROLLOUTS = 4  # the envs' random starts are spread evenly over this many rollouts
EVALUATION_ENVS = 4  # during training


def wire_probe(make_env: PortableFactory, rescale_actions: bool) -> list[Station]:
    return [ProbeComponent(Station("env probe"), make_env, rescale_actions).station]


def wire_evaluation(
    setup: EvaluationSetup,
    snapshots: SharedWeights,
    episodes: int,
    workers: int,
    most_envs: int,
    seed: int,
    station: Callable[[str], Station] = Station,
) -> list[Station]:
    """Evaluators that play `episodes` between them, on up to `most_envs` each."""
    stations, slots = [], setup.model.spec.slots
    for worker, share in enumerate(share_out(episodes, workers)):
        count = math.ceil(min(share, most_envs) / slots)
        own_seed, *seeds = derive_seeds(seed, 0, f"evaluator {worker}", count + 1)
        envs = [EnvContext(worker, index, worker * most_envs + index, seeds[index]) for index in range(count)]
        stations.append(home := station(f"{EVALUATOR} {worker}"))
        EvaluatorComponent(home, setup, snapshots, envs, share_out(share, count * slots), own_seed)
    return stations


def wire(job: Job) -> list[Station]:
    config, layout, spec = job.config, job.layout, job.learner_model.spec
    assert config.run.seed is not None
    seeds = functools.partial(derive_seeds, config.run.seed, job.env_steps)
    model, repeatable = job.learner_model.template, config.layout.deterministic
    width = layout.envs_per_group * spec.slots
    slots = TrajectorySlots(spec, model.state_size, config.batch.rollout, width, layout.groups, layout.slots_per_group)
    loans = Loans(slots, repeatable, *seeds("loans", 1))
    weights = SharedWeights(model, 1 + (loans.versions_in_use(config.batch.trajectories) if repeatable else 1))
    snapshots = Snapshots(SharedWeights(model), config.evaluation.eval_every_env_steps) if job.evaluation else None
    balance = CpuBalance(layout.num_workers, layout.learner_threads, layout.most_learner_threads, not repeatable)
    stations: dict[str, Station] = {}

    def station(name: str, threads: int = 1, cpus: tuple[int, ...] | None = None) -> Station:
        name = "trainer" if config.layout.serial_mode else name
        if name not in stations:
            stations[name] = Station(name, threads, cpus, config.layout.default_niceness)
        return stations[name]

    def add_inference(home: Station, index: int) -> InferenceComponent:
        (seed,), recipe = seeds(f"inference {index}", 1), job.actor_models[index % len(job.actor_models)]
        kind = RepeatableInference if repeatable else InferenceComponent
        return kind(home, recipe, slots, weights, seed, config.cuda.cuda_graphs)

    home = station(LEARNER, layout.learner_threads)
    frameskip = spec.frameskip if config.saving.summaries_use_frameskip else 1
    learning = LearnerConfig(
        config.batch, config.loss, config.optimizer, config.run.train_for_env_steps, frameskip, cuda=config.cuda
    )
    lends_early, (seed,) = config.layout.async_rl and not repeatable, seeds("learner", 1)
    learner = LearnerComponent(
        home, job.learner_model, learning, job.checkpointer, loans, weights, snapshots, balance, lends_early, seed
    )

    servers = [add_inference(station(f"inference worker {index}"), index) for index in range(layout.inference_workers)]
    env_seeds = seeds("envs", layout.num_workers * layout.num_envs_per_worker)
    for worker in range(layout.num_workers):
        home = station(f"rollout worker {worker}", cpus=layout.worker_cpus[worker] if layout.worker_cpus else None)
        groups = range(worker * layout.worker_num_splits, (worker + 1) * layout.worker_num_splits)
        starts = _env_starts(job, worker, env_seeds)
        envs = {group: starts[split :: layout.worker_num_splits] for split, group in enumerate(groups)}
        window = config.saving.stats_avg
        rollout = RolloutComponent(home, worker, job.make_env, spec, slots, envs, balance, window, repeatable)
        inference = servers[worker % len(servers)] if servers else add_inference(home, worker)

        rollout.link("actions_needed", inference, inference.on_actions_needed)
        rollout.link("slot_full", learner, learner.on_slot_full)
        for group in groups:
            inference.link(f"actions_ready:{group}", rollout, rollout.on_actions_ready)
            learner.link(f"slot_free:{group}", rollout, rollout.on_slot_free)

    if job.evaluation and snapshots:
        episodes = config.evaluation.eval_episodes
        wire_evaluation(job.evaluation, snapshots.weights, episodes, 1, EVALUATION_ENVS, config.run.seed, station)
    return list(stations.values())


def _env_starts(job: Job, worker: int, seeds: list[int]) -> list[EnvStart]:
    span = DECORRELATION_ROLLOUTS * job.config.batch.rollout if job.config.layout.decorrelate_envs_on_one_worker else 0
    workers, per_worker = job.layout.num_workers, job.layout.num_envs_per_worker
    return [
        EnvStart(
            EnvContext(worker, slot, worker * per_worker + slot, seeds[worker * per_worker + slot], training=True),
            random_steps=(slot * workers + worker) * span // len(seeds),
        )
        for slot in range(per_worker)
    ]
