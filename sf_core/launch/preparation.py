"""From settings to a job. Everything that can be refused is refused here, before the run folder is touched."""

import dataclasses
import hashlib
import logging
import pickle
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sf_core.compiling.compiler import Compiler
from sf_core.config.algorithms import PPO, SAC
from sf_core.config.sections import Config
from sf_core.distributed.rendezvous import Rendezvous
from sf_core.distributed.sync import agree, check_distinct_gpus, check_supported_across_ranks, ranks_on_this_host
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.probe import check_text_is_constant
from sf_core.envs.registry import GYMNASIUM, family_of
from sf_core.envs.seeds import restoring_torch_generator, seed_or_random
from sf_core.envs.spec import EnvSpec, check_meanings
from sf_core.errors import UsageError
from sf_core.evaluation.players import env_to_play
from sf_core.evaluation.worker import EvaluationSetup
from sf_core.imitation.data import load_demonstrations
from sf_core.launch.checks import check_enough_envs, refuse_unused_flags, validate_config
from sf_core.launch.wiring import Features
from sf_core.learning.batcher import Batcher
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU, choose_precision, count_gpus, limited_to, usable_gpus
from sf_core.models.ranks import ALONE
from sf_core.ppo.plan import PPOPlan
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, CloudpickleWrapper
from sf_core.processes.machine import Cpus, require_descriptors, require_memory
from sf_core.processes.spawning import share_jax
from sf_core.sac.plan import SACPlan
from sf_core.sampling.actor import Actor
from sf_core.sampling.matchmaker import PolicyMapping, make_policy_mapping
from sf_core.sampling.rollout_buffers import RolloutBuffers, are_mixed, trajectory_shapes
from sf_core.sampling.shared_arrays import size_of
from sf_core.settings.identity import check_code, check_flags, identity_of, saved_identity
from sf_core.settings.loading import Settings
from sf_core.stopping import StopSignals
from sf_core.storage.checkpoint_format import CheckpointFormat
from sf_core.storage.starting_point import StartingPoint, find_starting_point
from sf_core.training.algorithm_plan import AlgorithmPlan
from sf_core.training.compilation import ACTING, LEARNING, Work, compile_work
from sf_core.training.job import Job, PolicyJob, UserCode
from sf_core.training.layout import (
    LEAST_GPU_WORK,
    Layout,
    gains_from_gpu,
    gpus_of_rank,
    named_inference_gpus,
    place,
    plan_layout,
)
from sf_core.workers.env_probe import EnvProbe
from sf_core.workers.messages import SHAPING, ModelFactory, restored_calls

log = logging.getLogger(__name__)


ALGORITHMS: dict[str, AlgorithmPlan] = {PPO: PPOPlan(), SAC: SACPlan()}
SORTED_ROLLOUTS = 4  # what a learner holds for each agent when buffers are mixed: two, with final observations

BUSY_LEARNER = 0.25  # optimiser steps for each step of an env, from which sampling leaves a CPU nearly idle


class Plan(NamedTuple):
    """The final config, and the decisions that it was filled in from."""

    config: Config
    mapping: PolicyMapping
    layout: Layout
    gpus: list[torch.device]
    cannot_repeat: str


def prepare_job(
    settings: Settings, code: UserCode, signals: StopSignals, rendezvous: Rendezvous
) -> tuple[Job, Features, Settings, set[str]]:
    """Probe the env, settle the config, try the model and find the checkpoints to start from.

    It also returns the final settings, and the names of what a resume changes.
    """
    config, rank = settings.config, rendezvous.rank
    gpus = usable_gpus(config.layout.device, count_gpus(config.layout.device))
    gpus, ranks_here = gpus_of_rank(gpus, rank.local_index, rank.size), ranks_on_this_host(rendezvous)
    changed = check_flags(settings) if rank.is_main else set()
    env_probe, make_env = _env_probe(config, gpus, signals), CloudpickledEnvFactory(settings.env_factory(code.env))
    spec = env_probe.spec_of(make_env, _may_need_copies(settings))
    if rank.is_main and not settings.is_resume:  # a saved agent has learned without the text
        check_text_is_constant(spec)
    custom = CloudpickleWrapper(code.custom, "The custom model")
    if not config.layout.serial_mode:
        pickle.dumps(custom)  # refuses what cannot be sent

    cpus = Cpus.detect().part(rank.local_index, ranks_here)
    settings = _without_impossible_evaluation(settings, spec).for_env(spec, code.custom)
    spec = spec.for_model(settings.config.model)
    algorithm = ALGORITHMS[config.algorithm.algo]
    demonstrations = load_demonstrations(code.demonstrations or config.sac.demonstrations, spec, settings.config.model)
    settings = _with_identity(settings, code, spec, demonstrations)
    changed |= check_code(settings, changed) if rank.is_main else set()
    algorithm.check(settings.config, ModelFactory(spec, settings.config.model, custom), rank.size, demonstrations)
    env_probe = dataclasses.replace(env_probe, config=settings.config.model)
    wanted_threads = settings.config.layout.learner_threads
    config, mapping, layout, used_gpus, cannot_repeat = finalize_config(
        settings.config, spec, custom, cpus, gpus, rendezvous
    )
    settings = dataclasses.replace(settings, config=config)
    check_supported_across_ranks(config, rank)
    check_distinct_gpus(used_gpus, rendezvous)

    factories = _model_factories(config, spec, mapping, layout, custom, used_gpus)
    _check_resources(config, layout, spec, [own[0] for own in factories], ranks_here)
    policies = [_prepare_policy(settings, index, own, changed, rank.is_main) for index, own in enumerate(factories)]
    evaluation = _prepare_evaluation(settings, code, factories[0][0], env_probe) if rank.is_main else None
    job = Job(
        config,
        algorithm,
        layout,
        make_env,
        spec,
        mapping,
        policies,
        rank,
        env_probe.device,
        used_gpus != gpus,
        demonstrations,
        settings.run_id,
        has_callback=code.callback is not None,
        cannot_repeat=cannot_repeat,
    )
    refuse_unused_flags(job, settings)
    job = _with_env_calls(agree(job, settings, rendezvous), settings, code)
    job = with_compilation(job, wanted_threads, cpus.usable, env_probe)
    return job, Features(evaluation, rendezvous.store_address), settings, changed


def finalize_config(
    config: Config,
    spec: EnvSpec,
    custom: CloudpickleWrapper[CustomParts],
    cpus: Cpus,
    gpus: list[torch.device],
    rendezvous: Rendezvous,
) -> Plan:
    """Fill in what depends on the env and the machine: the policies, device, layout and seed."""
    mapping = make_policy_mapping(config.policies, spec)
    validate_config(config, spec, mapping)
    if gpus and config.layout.device == "auto" and not _gains_from_gpu(config, spec, custom):
        gpus = []
    cannot_repeat = why_it_cannot_repeat(config, mapping.policies, bool(gpus))
    # A serial run has no timing to depend on, so it repeats as it is.
    deterministic = bool(config.layout.deterministic or not (cannot_repeat or config.layout.serial_mode))
    config = dataclasses.replace(config, layout=dataclasses.replace(config.layout, deterministic=deterministic))
    sizes = spec.has_images, spec.num_agents, mapping.policies, bool(spec.agents)
    batch = ALGORITHMS[config.algorithm.algo].collected_batch(config, spec)
    layout = plan_layout(config.layout, batch, cpus, bool(gpus), *sizes)
    check_enough_envs(mapping, layout.num_workers * layout.num_envs_per_worker * spec.games)
    drawn = rendezvous.exchange(seed_or_random(config.run.seed))[0]
    config = dataclasses.replace(
        config,
        run=dataclasses.replace(config.run, seed=drawn if config.run.seed is None else config.run.seed),
        layout=dataclasses.replace(config.layout, device="gpu" if gpus else "cpu", **layout.as_flags()),
        exploration=config.exploration.for_budget(config.run.train_for_env_steps),
        policies=dataclasses.replace(config.policies, num_policies=mapping.policies),
    )
    return Plan(config, mapping, layout, gpus, cannot_repeat)


def why_it_cannot_repeat(config: Config, policies: int, on_gpu: bool) -> str:
    """Return why the same command would not give the same agent, or nothing if it will."""
    is_asked_for = config.layout.deterministic
    reasons = (
        (config.pbt.with_pbt or config.policies.self_play, "its policies swap weights at no fixed step"),
        (config.run.train_for_seconds, "its budget is in seconds"),
        (config.run.seed is None and not is_asked_for, "it has no --seed"),
        (is_asked_for is False, "--deterministic is off"),
        (policies > 1 and not is_asked_for, "it trains several policies without --deterministic"),
        (on_gpu and not is_asked_for, "it uses a GPU without --deterministic"),
    )
    return next((reason for applies, reason in reasons if applies), "")


def probe_identity(settings: Settings, code: UserCode, signals: StopSignals) -> dict[str, str]:
    """Build the env, to tell whether the user's code is that of a saved run."""
    config = settings.config
    with restoring_torch_generator(), limited_to(1):
        gpus = usable_gpus(config.layout.device, count_gpus(config.layout.device))
        spec = _env_probe(config, gpus, signals).spec_of(CloudpickledEnvFactory(settings.env_factory(code.env)))
    return identity_of(config.run.env, code.env, spec, code.model_parts)


def _env_probe(config: Config, gpus: list[torch.device], signals: StopSignals) -> EnvProbe:
    silence_limit = config.recovery.heartbeat_reporting_interval
    return EnvProbe(config.model, config.layout.serial_mode, silence_limit, signals, str(gpus[0] if gpus else CPU))


def _may_need_copies(settings: Settings) -> bool:
    """Return whether the run might build the user's env twice in one process, so that the probe should try that."""
    config = settings.config
    is_users = family_of(config.run.env) is GYMNASIUM and not (
        config.env_options.envpool or config.env_options.env_agents
    )
    evaluates_on_it = config.evaluation.eval_every_env_steps and not config.evaluation.eval_env
    return is_users and bool(config.layout.num_envs_per_worker != 1 or evaluates_on_it)


def _without_impossible_evaluation(settings: Settings, spec: EnvSpec) -> Settings:
    evaluation = settings.config.evaluation
    if not (spec.has_one_copy and evaluation.eval_every_env_steps) or evaluation.eval_env:
        return settings
    log.info("Training needs the env's only copy, so the agent is evaluated at the end of the run alone.")
    config = dataclasses.replace(settings.config, evaluation=dataclasses.replace(evaluation, eval_every_env_steps=0))
    return dataclasses.replace(settings, config=config, typed={**settings.typed, "eval_every_env_steps": 0})


def _with_identity(
    settings: Settings, code: UserCode, spec: EnvSpec, demonstrations: Sequence[Demonstration]
) -> Settings:
    identity = identity_of(settings.config.run.env, code.env, spec, code.model_parts)
    if demonstrations:
        steps = b"".join(each.actions.tobytes() + each.rewards.tobytes() for each in demonstrations)
        identity["demonstrations"] = hashlib.sha256(steps).hexdigest()[:12]
    elif settings.is_resume and "demonstrations" in (earlier := saved_identity(settings.saved)):
        identity["demonstrations"] = earlier["demonstrations"]
    return dataclasses.replace(settings, identity=identity)


def _with_env_calls(job: Job, settings: Settings, code: UserCode) -> Job:
    """Add what the resumed run had set on its envs. Every policy has stored the calls, and each its own shaping."""
    stored = [policy.start.env_calls for policy in job.policies]
    stored[1:] = [{name: text for name, text in own.items() if name == SHAPING} for own in stored[1:]]
    is_own = settings.is_own or not job.rank.is_main  # rank 0 has judged them
    calls = [call for policy, own in enumerate(stored) for call in restored_calls(own, policy, is_own)]
    unsaved = [name for own in stored for name, text in own.items() if text is None]
    if unsaved and not code.callback and job.policies[0].start.env_steps < job.config.run.train_for_env_steps:
        raise UsageError(
            f"The run had called its envs' {unsaved[0]} with arguments that cannot be saved. Pass a callback that "
            "makes that call again, or start a new run with --warm_start."
        )
    return dataclasses.replace(job, env_calls=calls, unsaved_env_calls=unsaved)


def _gains_from_gpu(config: Config, spec: EnvSpec, custom: CloudpickleWrapper[CustomParts]) -> bool:
    models = (ModelFactory(kind, config.model, custom).template for kind in spec.kinds)
    algorithm = ALGORITHMS[config.algorithm.algo]
    return gains_from_gpu(spec.has_images, max(algorithm.work_per_step(config, model) for model in models))


def _model_factories(
    config: Config,
    spec: EnvSpec,
    mapping: PolicyMapping,
    layout: Layout,
    custom: CloudpickleWrapper[CustomParts],
    gpus: list[torch.device],
) -> list[list[ModelFactory]]:
    """Return each policy's factories: the learner's, then one for each device that acts."""
    may_be_low = spec.has_images and not custom.value.for_acting().names  # the user's modules were written for float32
    learning_on, acting_on = place(gpus, mapping.policies, layout.inference_workers)
    if gpus and layout.inference_workers and config.cuda.inference_gpus:
        acting_on = named_inference_gpus(config.cuda.inference_gpus, count_gpus("gpu"), layout.inference_workers)

    def factory(kind: int, device: torch.device) -> ModelFactory:
        precision = choose_precision(config.layout.precision, device, may_be_low)
        return ModelFactory(spec.kinds[kind], config.model, custom, device, precision, config.cuda.fused_rnn)

    return [
        [factory(kind, device) for device in (own, *acting_on)]
        for kind, own in zip(mapping.kinds, learning_on, strict=True)
    ]


def _prepare_policy(
    settings: Settings, policy: int, factories: list[ModelFactory], changed: Collection[str], is_main: bool
) -> PolicyJob:
    learner_model, *actor_models = factories
    format = CheckpointFormat(learner_model.spec, settings.family.encoder_names)
    start = find_starting_point(settings, policy, format, learner_model.build, changed) if is_main else StartingPoint()
    return PolicyJob(learner_model, actor_models, settings.folder.of_policy(policy), format, start)


def _prepare_evaluation(
    settings: Settings, code: UserCode, trained: ModelFactory, env_probe: EnvProbe
) -> EvaluationSetup | None:
    config = settings.config
    if not config.evaluation.eval_every_env_steps:
        return None
    env = code.eval_env or config.evaluation.eval_env or code.env or config.run.env

    is_other = bool(config.evaluation.eval_env) and family_of(config.evaluation.eval_env) is GYMNASIUM

    def factory(options: Any) -> CloudpickledEnvFactory:
        return CloudpickledEnvFactory(settings.env_factory(env, options))

    spec, options = env_to_play(
        lambda options: env_probe.spec_of(factory(options), is_other), settings.evaluation_env_options()
    )
    whole = spec.kinds[0].with_keys_of(trained.spec, config.model.critic_obs_keys)
    if len(spec.kinds) > 1 or not whole.fits(trained.spec):
        raise UsageError(f"The evaluation env has {spec}, but the agent has {trained.spec}. Choose another --eval_env.")
    check_meanings(trained.spec, whole)
    model = ModelFactory(whole, trained.config, trained.custom)
    return EvaluationSetup(
        factory(options), spec, config.evaluation.eval_deterministic, env_probe.device, models=[model]
    )


def _check_resources(
    config: Config, layout: Layout, spec: EnvSpec, factories: list[ModelFactory], ranks_here: int
) -> None:
    processes = layout.num_workers + layout.inference_workers + 2 * len(factories)
    require_descriptors(1 if config.layout.serial_mode else processes)
    state_size, *others = {factory.template.state_size for factory in factories}  # this tries the user's modules
    if others:
        raise UsageError("The custom model's state has another size for each kind of agent. Give it one size.")
    columns, mixed = (
        layout.groups * layout.envs_per_group * spec.num_agents,
        are_mixed(len(factories), bool(spec.agents)),
    )
    batch = ALGORITHMS[config.algorithm.algo].collected_batch(config, spec)
    per_learner = batch.trajectories + SORTED_ROLLOUTS * columns * mixed
    count = layout.buffers_per_group * columns + len(factories) * per_learner
    require_memory(ranks_here * size_of(trajectory_shapes(spec, state_size, batch.rollout, count)))


def with_compilation(job: Job, wanted_threads: int | None, usable_cpus: int, env_probe: EnvProbe) -> Job:
    """Build a learner and an actor for each kind of agent, only to trace them, and add the result to the job."""
    config, layout, policy_of_kind = job.config, job.layout, {kind: each for each, kind in enumerate(job.mapping.kinds)}
    models = [job.policies[policy].learner_model.template for policy in policy_of_kind.values()]

    def one_buffer() -> RolloutBuffers:
        sizes = models[0].state_size, config.batch.rollout, layout.envs_per_group * job.spec.num_agents, 1, 1
        return RolloutBuffers(job.spec, *sizes, has_values=job.algorithm.reads_values(config))

    def act(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            Actor(job.policies[policy].actor_models[0].build(), one_buffer(), CPU, kind=kind, compiler=compiler)

    def learn(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            make_algorithm = job.algorithm.factory(job.learner_terms(policy, seed=0)._replace(demonstrations=()))
            algorithm = make_algorithm(job.policies[policy].learner_model.build(), ranks=ALONE, compiler=compiler)
            algorithm.env_steps = job.policies[policy].start.env_steps
            algorithm.prepare(Batcher(one_buffer(), job.batch.trajectories, CPU, kind=kind).empty_batch())

    first, obstacle = job.policies[0], "several ranks sum its gradients" if job.rank.size > 1 else ""
    works = {
        ACTING: Work(models, first.actor_models[0].device.type == "cpu", act),
        LEARNING: Work(models, first.learner_model.device.type == "cpu", learn, obstacle),
    }
    frames = max(config.run.train_for_env_steps - policy.start.env_steps for policy in job.policies)
    rate = job.algorithm.optimizer_steps_per_step(config)
    steps = frames / job.frames_per_step * rate
    # An env that uses JAX must be the first to import it, since it may set JAX's variables beforehand.
    on_start = bool if config.layout.serial_mode or any(each.imports_jax for each in env_probe.found) else share_jax
    wanted = config.layout.compile if frames > 0 else "auto"
    compilation = compile_work(wanted, works, steps, env_probe.signals.interrupt_if_received, on_start)
    # A busy learner gets another thread for each step's worth of work that would justify a GPU.
    more_threads = job.algorithm.work_per_step(config, models[0]) // LEAST_GPU_WORK if rate >= BUSY_LEARNER else 0
    is_compiled = not compilation.reasons[LEARNING]
    if is_compiled or (more_threads and works[LEARNING].on_cpu and not job.spec.has_images):
        is_bottleneck = rate >= BUSY_LEARNER or models[0].state_size > 0
        spare_cpus = max(0, usable_cpus - len(job.policies))
        threads = wanted_threads or 1 + min(max(more_threads, is_bottleneck), spare_cpus)
        layout = replace(layout, learner_threads=threads, most_learner_threads=threads)
    return replace(job, compilation=compilation, layout=layout)
