"""Which components exist, where they run and who signals whom. Every mode is a choice made here."""

import functools
from dataclasses import dataclass

from sf_core.config.sections import Config
from sf_core.experiment.checkpointer import Checkpointer
from sf_core.experiment.checkpoints import CheckpointFile
from sf_core.learning.learner import LearnerConfig
from sf_core.learning.weights import SharedWeights
from sf_core.runtime.job import ModelRecipe, PortableFactory, derive_seeds
from sf_core.runtime.layout import Layout
from sf_core.runtime.learner_component import LearnerComponent
from sf_core.runtime.sampler_components import EnvStart, InferenceComponent, ProbeComponent, RolloutComponent
from sf_core.runtime.station import Station
from sf_core.sampling.trajectories import TrajectorySlots

LEARNER = "learner"
DECORRELATION_ROLLOUTS = 4  # the envs' random starts are spread evenly over this many rollouts


@dataclass(frozen=True)
class Job:
    config: Config
    layout: Layout
    make_env: PortableFactory
    learner_model: ModelRecipe
    actor_model: ModelRecipe
    checkpointer: Checkpointer
    start: CheckpointFile | None

    @property
    def env_steps(self) -> int:
        return self.start.env_steps if self.start else 0


def wire_probe(make_env: PortableFactory, serial: bool) -> list[Station]:
    station = Station("env probe", serial)
    station.components.append(ProbeComponent(station.loop, make_env))
    return [station]


def wire(job: Job) -> list[Station]:
    """Fresh queues and shared memory on every call: none that a killed process could have touched is used again.

    A queue drops signals when full, and never fills: at most one signal per slot is in flight.
    """
    config, layout, spec = job.config, job.layout, job.learner_model.spec
    assert config.run.seed is not None
    seeds = functools.partial(derive_seeds, config.run.seed, job.env_steps)
    model = job.learner_model.build()
    weights = SharedWeights(model)
    slots = TrajectorySlots(
        spec, model.core.state_size, config.batch.rollout, layout.envs_per_group, layout.groups, layout.slots_per_group
    )
    stations: dict[str, Station] = {}

    def station(name: str, threads: int = 1, cpus: tuple[int, ...] | None = None) -> Station:
        name = "trainer" if config.layout.serial_mode else name
        if name not in stations:
            stations[name] = Station(name, config.layout.serial_mode, threads, cpus)
        return stations[name]

    def add_inference(home: Station, index: int) -> InferenceComponent:
        (seed,) = seeds(f"inference {index}", 1)
        inference = InferenceComponent(home.loop, f"inference {index}", job.actor_model, slots, weights, seed)
        home.components.append(inference)
        return inference

    home = station(LEARNER, layout.learner_threads)
    learning = LearnerConfig(
        config.batch, config.loss, config.optimizer, config.run.train_for_env_steps, spec.frameskip
    )
    synchronous, (seed,) = not config.layout.async_rl, seeds("learner", 1)
    learner = LearnerComponent(
        home.loop, job.learner_model, learning, job.checkpointer, slots, weights, synchronous, seed
    )
    home.components.append(learner)

    servers = [add_inference(station(f"inference worker {index}"), index) for index in range(layout.inference_workers)]
    starts = _env_starts(job, seeds("envs", layout.groups * layout.envs_per_group))
    for worker in range(layout.num_workers):
        home = station(f"rollout worker {worker}", cpus=layout.worker_cpus[worker] if layout.worker_cpus else None)
        groups = range(worker * layout.worker_num_splits, (worker + 1) * layout.worker_num_splits)
        envs = {group: starts[group :: layout.groups] for group in groups}
        rollout = RolloutComponent(home.loop, f"rollout {worker}", job.make_env, spec, slots, envs)
        home.components.append(rollout)
        inference = servers[worker % len(servers)] if servers else add_inference(home, worker)

        rollout.connect("actions_needed", inference.on_actions_needed)
        rollout.connect("slot_full", learner.on_slot_full)
        for group in groups:
            inference.connect(f"actions_ready:{group}", rollout.on_actions_ready)
            learner.connect(f"slot_free:{group}", rollout.on_slot_free)
    return list(stations.values())


def _env_starts(job: Job, seeds: list[int]) -> list[EnvStart]:
    span = DECORRELATION_ROLLOUTS * job.config.batch.rollout if job.config.layout.decorrelate_envs_on_one_worker else 0
    return [EnvStart(seed, index * span // len(seeds)) for index, seed in enumerate(seeds)]
