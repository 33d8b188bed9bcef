"""From settings to a job. Everything that can be refused is refused here, before the run folder is touched."""

import dataclasses
import hashlib
import logging
import pickle
import pkgutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from sf_core.config.sections import Config, LayoutConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.gymnasium_envs import is_plain_python
from sf_core.envs.probe import check_text_is_constant
from sf_core.envs.registry import GYMNASIUM
from sf_core.envs.seeds import restoring_torch_generator, seed_or_random
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.launch.checks import check_enough_envs, check_observation_keys, check_policies, refuse_unused_flags
from sf_core.launch.compiling import with_compilation
from sf_core.learning.algorithm import Algorithm
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU, choose_precision, limited_to, usable_gpus, uses_tf32
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, CloudpickleWrapper
from sf_core.processes.machine import Cpus, Rank, require_descriptors, require_memory
from sf_core.sampling.matchmaker import PolicyMapping, make_policy_mapping
from sf_core.sampling.rollout_buffers import are_mixed, trajectory_shapes
from sf_core.sampling.shared_arrays import size_of
from sf_core.settings.identity import check_code, check_flags, identity_of, saved_identity
from sf_core.settings.loading import Settings
from sf_core.stopping import StopSignals
from sf_core.storage.checkpoint_format import CheckpointFormat
from sf_core.storage.checkpointer import StartingPoint, find_starting_point
from sf_core.training.job import Job, PolicyJob, UserCode
from sf_core.training.layout import (
    Layout,
    gains_from_gpu,
    gpus_of_rank,
    layout_on_device,
    named_inference_gpus,
    place,
    plan_layout,
)
from sf_core.training.wiring import Feature
from sf_core.workers.env_probe import EnvProbe
from sf_core.workers.messages import SHAPING, ModelFactory, restored_calls

if TYPE_CHECKING:
    from sf_core.distributed.rendezvous import Rendezvous

log = logging.getLogger(__name__)

# When buffers are mixed, a learner holds two rollouts for each agent, and as many final observations.
SORTED_ROLLOUTS = 4


class PreparedRun(NamedTuple):
    """A job, with its final settings, its optional features, and the names of what a resume changes."""

    job: Job
    settings: Settings
    features: list[Feature]
    changed: set[str]


def prepare_job(
    settings: Settings, code: UserCode, signals: StopSignals, rendezvous: "Rendezvous | None" = None
) -> PreparedRun:
    """Probe the env, settle the config, try the model and find the checkpoints to start from."""
    rank = rendezvous.rank if rendezvous else Rank()
    device = settings.config.layout.device
    gpus = gpus_of_rank(usable_gpus(device), rank.local_index, rank.size)
    cpus = Cpus.detect().part(rank.local_index, rank.local_size)
    changed = check_flags(settings) if rank.is_main else set()

    # The env and the user's model decide the remaining defaults.
    env_probe = _env_probe(settings.config, gpus, signals)
    make_env = CloudpickledEnvFactory(settings.env_factory(code.env))
    is_serial = env_probe.serial or is_plain_python(settings.config, code.env)
    probed = replace(env_probe, serial=is_serial).spec_of(make_env, counts_copies=_may_need_copies(settings))
    if rank.is_main and not settings.is_resume:
        check_text_is_constant(probed)  # A saved agent has learned without the text.
    custom = CloudpickleWrapper(code.custom, "The custom model")
    if not settings.config.layout.serial_mode:
        pickle.dumps(custom)  # This refuses what cannot be sent to another process.
    settings = _without_impossible_evaluation(settings, probed).for_env(probed, code.custom)
    config = settings.config
    spec = probed.for_model(config.model)
    env_probe = replace(env_probe, config=config.model)

    demonstrations = _load_demonstrations(code, config, spec)
    settings = _with_identity(settings, code, spec, demonstrations)
    if rank.is_main:
        changed |= check_code(settings, changed)
    check_observation_keys(config.model, spec)
    algorithm: type[Algorithm] = pkgutil.resolve_name(settings.resolved.algorithm.implementation)
    templates = [ModelFactory(kind, config.model, custom).template for kind in spec.kinds]
    algorithm.check(config, spec, templates[0], rank.size, demonstrations)
    mapping = make_policy_mapping(config.policies, spec)
    check_policies(config, mapping)

    # The machine decides the devices and the layout.
    has_gpu = bool(gpus)
    work = max(algorithm.work_per_step(config, template) for template in templates)
    gpus = _gpus_to_use(gpus, config, spec, work)
    cannot_repeat = why_it_cannot_repeat(config, mapping.policies, on_gpu=bool(gpus))
    # A serial run has no timing to depend on, so it repeats as it is.
    deterministic = bool(config.layout.deterministic or not (cannot_repeat or config.layout.serial_mode))
    learners = place(gpus, mapping.policies, 0).learners
    layout = layout_on_device(config.layout, spec, learners, cpus, work) or plan_layout(
        config.layout,
        algorithm.trajectories_per_batch(config, _fewest_envs(config.layout) * spec.num_agents),
        cpus,
        on_gpu=bool(gpus),
        has_images=spec.has_images,
        deterministic=deterministic,
        agents_per_env=spec.num_agents,
        policies=mapping.policies,
        is_multi_agent=bool(spec.agents),
    )
    check_enough_envs(mapping, layout.num_envs * spec.games)
    # The recipe sizes the batch for the envs. Ranks need equal batches whatever their layouts, so theirs does not.
    if rank.size == 1:
        settings = settings.for_env(probed, code.custom, num_envs=max(1, layout.num_envs // mapping.policies))

    factories = _model_factories(config, spec, mapping, layout, custom, gpus)
    job = Job(
        config=settings.config,
        algorithm=algorithm,
        spec=spec,
        make_env=make_env,
        env_device=env_probe.device,
        mapping=mapping,
        policies=[_prepare_policy(settings, index, each, changed, rank) for index, each in enumerate(factories)],
        layout=layout,
        rank=rank,
        seed=seed_or_random(config.run.seed),
        deterministic=deterministic,
        cannot_repeat=cannot_repeat,
        too_small_for_gpu=has_gpu and not gpus,
        run_id=settings.run_id,
        has_callback=code.callback is not None,
        demonstrations=demonstrations,
    )
    _check_resources(job)
    refuse_unused_flags(job, settings)

    # The ranks come first among the features, so that the others see weights that agree with rank 0's.
    features: list[Feature] = []
    if rendezvous:
        from sf_core.distributed.sync import SeveralRanks, agree

        job = agree(job, settings, rendezvous)
        features.append(SeveralRanks(rendezvous.store_address))
    if config.evaluation.eval_every_env_steps and rank.is_main:
        from sf_core.evaluation.periodic import PeriodicEvaluation

        features.append(PeriodicEvaluation(settings, code, job.policies[0].learner_model, env_probe))
    if mapping.policies > 1 or mapping.pool or job.policies[0].start.feature_state["tuning"]:
        from sf_core.population.pbt import Population, with_first_hyperparameters

        job = with_first_hyperparameters(job, changed)
        features.append(Population())

    job = _with_env_calls(job, settings)
    settings = replace(settings, results=job.results())
    return PreparedRun(with_compilation(job, cpus.usable, env_probe), settings, features, changed)


def _gpus_to_use(gpus: list[torch.device], config: Config, spec: EnvSpec, work_per_step: int) -> list[torch.device]:
    """Put a simulator's own GPU first. Without such a one, --device=auto leaves a small model on the CPU."""
    if own := [gpu for gpu in gpus if str(gpu) == spec.tensor_device]:
        return own + [gpu for gpu in gpus if gpu not in own]
    return gpus if config.layout.device != "auto" or gains_from_gpu(spec.has_images, work_per_step) else []


def would_use_gpu(runs: Iterable[Settings], code: UserCode, signals: StopSignals) -> bool:
    """Return whether any of these runs would train on a GPU. Each different env is tried once."""
    specs: dict[str, EnvSpec] = {}
    custom = CloudpickleWrapper(code.custom, "The custom model")
    for settings in runs:
        config = settings.config
        if not (gpus := usable_gpus(config.layout.device)):
            continue
        if (env := repr((config.run.env, config.env_options, config.wrappers, config.model.obs_keys))) not in specs:
            make_env = CloudpickledEnvFactory(settings.env_factory(code.env))
            specs[env] = _env_probe(config, gpus, signals).spec_of(make_env)
        with restoring_torch_generator(), limited_to(1):
            settings = settings.for_env(specs[env], code.custom)
            config = settings.config
            spec = specs[env].for_model(config.model)
            models = [ModelFactory(kind, config.model, custom).template for kind in spec.kinds]
        algorithm = pkgutil.resolve_name(settings.resolved.algorithm.implementation)
        if _gpus_to_use(gpus, config, spec, max(algorithm.work_per_step(config, model) for model in models)):
            return True
    return False


def why_it_cannot_repeat(config: Config, policies: int, on_gpu: bool) -> str:
    """Return why the same command would not give the same agent, or nothing if it will."""
    if config.pbt.with_pbt or config.policies.self_play:
        return "its policies swap weights at no fixed step"
    if config.run.train_for_seconds:
        return "its budget is in seconds"
    if config.layout.deterministic:
        return ""
    if config.run.seed is None:
        return "it has no --seed"
    if config.layout.deterministic is False:
        return "--deterministic is off"
    if policies > 1:
        return "it trains several policies without --deterministic"
    return "it uses a GPU without --deterministic" if on_gpu else ""


def probe_identity(settings: Settings, code: UserCode, signals: StopSignals) -> dict[str, str]:
    """Build the env, to tell whether the user's code is that of a saved run."""
    config = settings.config
    with restoring_torch_generator(), limited_to(1):
        gpus = usable_gpus(config.layout.device)
        spec = _env_probe(config, gpus, signals).spec_of(CloudpickledEnvFactory(settings.env_factory(code.env)))
    return identity_of(settings, code.env, spec, code.model_parts)


def _env_probe(config: Config, gpus: list[torch.device], signals: StopSignals) -> EnvProbe:
    return EnvProbe(
        config.model,
        serial=config.layout.serial_mode,
        silence_limit=config.recovery.heartbeat_reporting_interval,
        signals=signals,
        device=str(gpus[0] if gpus else CPU),
    )


def _may_need_copies(settings: Settings) -> bool:
    """Return whether the run might build the user's env twice in one process, so that the probe should try that."""
    config = settings.config
    if settings.family is not GYMNASIUM or config.env_options.envpool or config.env_options.env_agents:
        return False
    evaluates_on_it = bool(config.evaluation.eval_every_env_steps) and not config.evaluation.eval_env
    return config.layout.num_envs_per_worker != 1 or evaluates_on_it


def _without_impossible_evaluation(settings: Settings, spec: EnvSpec) -> Settings:
    evaluation = settings.config.evaluation
    has_one_simulator = spec.is_simulator and settings.config.layout.serial_mode
    if has_one_simulator and evaluation.eval_every_env_steps and evaluation.eval_env:
        raise UsageError("A process builds one simulator, so --eval_env needs another. Leave out --serial_mode.")
    if not ((spec.has_one_copy or has_one_simulator) and evaluation.eval_every_env_steps) or evaluation.eval_env:
        return settings
    log.info("Training needs the env's only copy, so the agent is evaluated at the end of the run alone.")
    return settings.with_sources(typed={**settings.sources.typed, "eval_every_env_steps": 0})


def _load_demonstrations(code: UserCode, config: Config, spec: EnvSpec) -> Sequence[Demonstration]:
    source = code.demonstrations or config.run.demonstrations
    if not source:
        return ()
    from sf_core.imitation.data import load_demonstrations

    return load_demonstrations(source, spec, config.model)


def _with_identity(
    settings: Settings, code: UserCode, spec: EnvSpec, demonstrations: Sequence[Demonstration]
) -> Settings:
    identity = identity_of(settings, code.env, spec, code.model_parts)
    if demonstrations:
        steps = b"".join(each.actions.tobytes() + each.rewards.tobytes() for each in demonstrations)
        identity["demonstrations"] = hashlib.sha256(steps).hexdigest()[:12]
    elif settings.is_resume and "demonstrations" in (earlier := saved_identity(settings.saved)):
        identity["demonstrations"] = earlier["demonstrations"]
    return dataclasses.replace(settings, identity=identity)


def _fewest_envs(config: LayoutConfig) -> int:
    """Return how many envs the flags ask for, before the layout has filled in the rest."""
    return (config.num_workers or 1) * (config.num_envs_per_worker or config.worker_num_splits or 1)


def _model_factories(
    config: Config,
    spec: EnvSpec,
    mapping: PolicyMapping,
    layout: Layout,
    custom: CloudpickleWrapper[CustomParts],
    gpus: list[torch.device],
) -> list[list[ModelFactory]]:
    """Return each policy's factories: the learner's, then one for each device that acts."""
    # The user's modules were written for float32.
    may_use_bfloat16 = spec.has_images and not custom.value.for_acting().names
    learning_on, acting_on = place(gpus, mapping.policies, layout.inference_workers)
    if layout.simulator_device:
        acting_on = learning_on
    if gpus and layout.inference_workers and config.cuda.inference_gpus:
        count = torch.cuda.device_count()
        acting_on = named_inference_gpus(config.cuda.inference_gpus, count, layout.inference_workers)

    def factory(kind: int, device: torch.device) -> ModelFactory:
        precision = choose_precision(config.layout.precision, device, may_use_bfloat16)
        tf32 = uses_tf32(config.layout.precision, device)
        return ModelFactory(spec.kinds[kind], config.model, custom, device, precision, config.cuda.fused_rnn, tf32)

    return [
        [factory(kind, device) for device in (learner_device, *acting_on)]
        for kind, learner_device in zip(mapping.kinds, learning_on, strict=True)
    ]


def _prepare_policy(
    settings: Settings, policy: int, factories: list[ModelFactory], changed: Collection[str], rank: Rank
) -> PolicyJob:
    learner_model, *actor_models = factories
    folder = settings.folder.of_policy(policy)
    format = CheckpointFormat(learner_model.spec, settings.family.encoder_names)
    start = StartingPoint()
    if rank.is_main:
        start = find_starting_point(settings.config, folder, format, learner_model.build, changed)
    return PolicyJob(learner_model, actor_models, folder, format, start)


def _check_resources(job: Job) -> None:
    policies = len(job.policies)
    processes = job.layout.num_workers + job.layout.inference_workers + 2 * policies
    require_descriptors(1 if job.config.layout.serial_mode else processes)

    state_size, *others = {policy.learner_model.template.state_size for policy in job.policies}
    if others:
        raise UsageError("The custom model's state has another size for each kind of agent. Give it one size.")
    per_learner = job.trajectories_per_batch
    if are_mixed(policies, bool(job.spec.agents)):
        per_learner += SORTED_ROLLOUTS * job.num_agents
    trajectories = job.buffers_per_group * job.num_agents + policies * per_learner
    if job.layout.simulator_device in (None, "cpu"):
        shapes = trajectory_shapes(job.spec, state_size, job.config.batch.rollout, trajectories)
        require_memory(job.rank.local_size * size_of(shapes))


def _with_env_calls(job: Job, settings: Settings) -> Job:
    """Add what the resumed run had set on its envs. Every policy has stored the calls, and each its own shaping."""
    is_trusted = settings.is_own or not job.rank.is_main  # Rank 0 has judged them for the others.
    calls = []
    unsaved = []
    for index, policy in enumerate(job.policies):
        stored = {name: text for name, text in policy.start.env_calls.items() if index == 0 or name == SHAPING}
        calls += restored_calls(stored, index, is_trusted)
        unsaved += [name for name, text in stored.items() if text is None]
    if unsaved and not job.has_callback and job.policies[0].start.env_steps < job.config.run.train_for_env_steps:
        raise UsageError(
            f"The run had called its envs' {unsaved[0]} with arguments that cannot be saved. Pass a callback that "
            "makes that call again, or start a new run with --warm_start."
        )
    return replace(job, env_calls=calls, unsaved_env_calls=unsaved)
