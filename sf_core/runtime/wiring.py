"""Which components exist, where they run and who signals whom. Every mode is a choice made here."""

import functools
import math
from collections.abc import Callable

from sf_core.envs.context import EnvContext
from sf_core.envs.seeds import derive_seeds
from sf_core.learning.learner import LearnerConfig
from sf_core.learning.weights import SharedWeights
from sf_core.runtime.balance import CpuBalance
from sf_core.runtime.evaluator_component import EvaluatorComponent
from sf_core.runtime.job import EvaluationSetup, Job
from sf_core.runtime.learner_component import LearnerComponent, Snapshots
from sf_core.runtime.portable import PortableFactory
from sf_core.runtime.sampler_components import EnvStart, InferenceComponent, ProbeComponent, RolloutComponent
from sf_core.runtime.station import Station
from sf_core.sampling.evaluation import share_out
from sf_core.sampling.trajectories import TrajectorySlots

LEARNER = "learner"
DECORRELATION_ROLLOUTS = 4  # the envs' random starts are spread evenly over this many rollouts
EVALUATION_ENVS = 4  # during training


def wire_probe(make_env: PortableFactory, rescale_actions: bool, serial: bool) -> list[Station]:
    station = Station("env probe", serial)
    station.components.append(ProbeComponent(station.loop, make_env, rescale_actions))
    return [station]


def wire_evaluation(
    setup: EvaluationSetup,
    snapshots: SharedWeights,
    episodes: int,
    workers: int,
    most_envs: int,
    seed: int,
    station: Callable[[str], Station] = lambda name: Station(name, serial=False),
) -> list[Station]:
    """Evaluators that play `episodes` between them, on up to `most_envs` each."""
    stations, slots = [], setup.model.spec.slots
    for worker, share in enumerate(share_out(episodes, workers)):
        count = math.ceil(min(share, most_envs) / slots)
        own_seed, *seeds = derive_seeds(seed, 0, f"evaluator {worker}", count + 1)
        envs = [EnvContext(worker, index, worker * most_envs + index, seeds[index]) for index in range(count)]
        name, quotas = f"evaluator {worker}", share_out(share, count * slots)
        stations.append(home := station(name))
        home.components.append(EvaluatorComponent(home.loop, name, setup, snapshots, envs, quotas, own_seed))
    return stations


def wire(job: Job) -> list[Station]:
    """Fresh queues and shared memory on every call: none that a killed process could have touched is used again.

    A queue drops signals when full, and never fills: at most one signal per slot is in flight.
    """
    config, layout, spec = job.config, job.layout, job.learner_model.spec
    assert config.run.seed is not None
    seeds = functools.partial(derive_seeds, config.run.seed, job.env_steps)
    model = job.learner_model.template
    weights = SharedWeights(model)
    snapshots = Snapshots(SharedWeights(model), config.evaluation.eval_every_env_steps) if job.evaluation else None
    width = layout.envs_per_group * spec.slots
    slots = TrajectorySlots(spec, model.state_size, config.batch.rollout, width, layout.groups, layout.slots_per_group)
    balance = CpuBalance(layout.num_workers, layout.learner_threads, layout.most_learner_threads)
    stations: dict[str, Station] = {}

    def station(name: str, threads: int = 1, cpus: tuple[int, ...] | None = None) -> Station:
        name = "trainer" if config.layout.serial_mode else name
        if name not in stations:
            stations[name] = Station(name, config.layout.serial_mode, threads, cpus)
        return stations[name]

    def add_inference(home: Station, index: int) -> InferenceComponent:
        (seed,) = seeds(f"inference {index}", 1)
        name, recipe = f"inference {index}", job.actor_models[index % len(job.actor_models)]
        inference = InferenceComponent(home.loop, name, recipe, slots, weights, seed, config.cuda.cuda_graphs)
        home.components.append(inference)
        return inference

    home = station(LEARNER, layout.learner_threads)
    learning = LearnerConfig(
        config.batch, config.loss, config.optimizer, config.run.train_for_env_steps, spec.frameskip, cuda=config.cuda
    )
    synchronous, (seed,) = not config.layout.async_rl, seeds("learner", 1)
    learner = LearnerComponent(
        home.loop, job.learner_model, learning, job.checkpointer, slots, weights, snapshots, balance, synchronous, seed
    )
    home.components.append(learner)

    servers = [add_inference(station(f"inference worker {index}"), index) for index in range(layout.inference_workers)]
    env_seeds = seeds("envs", layout.num_workers * layout.num_envs_per_worker)
    for worker in range(layout.num_workers):
        home = station(f"rollout worker {worker}", cpus=layout.worker_cpus[worker] if layout.worker_cpus else None)
        groups = range(worker * layout.worker_num_splits, (worker + 1) * layout.worker_num_splits)
        starts = _env_starts(job, worker, env_seeds)
        envs = {group: starts[split :: layout.worker_num_splits] for split, group in enumerate(groups)}
        rollout = RolloutComponent(home.loop, worker, job.make_env, spec, slots, envs, balance, config.saving.stats_avg)
        home.components.append(rollout)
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
