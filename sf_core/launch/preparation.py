"""From settings to a job. Everything that can be refused is refused here, before the run folder is touched."""

import dataclasses
import pickle
from collections.abc import Collection
from typing import Any

import torch

from sf_core.config.flags import Inherit
from sf_core.config.resolve import changes
from sf_core.config.sections import Config
from sf_core.distributed.consistency import agree, ranks_on_this_host, refuse_across_ranks, refuse_shared_gpu
from sf_core.distributed.rendezvous import Rendezvous
from sf_core.envs.comparison import check_meanings
from sf_core.envs.registry import env_factory
from sf_core.envs.seeds import seed_or_random
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.agent import env_to_play
from sf_core.experiment.checkpoint_format import CheckpointFormat
from sf_core.experiment.checkpointer import Checkpointer
from sf_core.experiment.settings import Settings
from sf_core.experiment.starting_point import START_AFRESH, StartingPoint, find_starting_point
from sf_core.launch.validation import refuse_misfits, refuse_too_few_envs
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU, choose_precision, count_gpus, usable_gpus
from sf_core.processes.cloudpickled import Portable, PortableFactory
from sf_core.processes.cpus import Cpus
from sf_core.processes.resources import require_descriptors, require_memory
from sf_core.sampling.policy_mapping import Roster, make_roster
from sf_core.sampling.rollout_buffers import are_mixed, trajectory_shapes
from sf_core.sampling.shared_arrays import size_of
from sf_core.stopping import StopSignals
from sf_core.training.job import EvaluationSetup, Job, ModelRecipe, PolicyJob, UserCode
from sf_core.training.layout import Layout, plan_layout
from sf_core.training.placement import gains_from_gpu, gpus_of_rank, named_inference_gpus, place
from sf_core.workers.env_probe import Prober

SORTED_ROLLOUTS = 4  # what a learner holds for each seat when slots are mixed: two, with final observations


def prepare_job(settings: Settings, code: UserCode, signals: StopSignals, rendezvous: Rendezvous) -> Job:
    config, rank = settings.config, rendezvous.rank
    gpus = usable_gpus(config.layout.device, count_gpus(config.layout.device))
    gpus, ranks_here = gpus_of_rank(gpus, rank.local_index, rank.size), ranks_on_this_host(rendezvous)
    changed = _allowed_changes(settings) if rank.leads else ()
    silence_limit = config.recovery.heartbeat_reporting_interval
    prober = Prober(
        config.model.rescale_actions, config.layout.serial_mode, silence_limit, signals, str(gpus[0] if gpus else CPU)
    )
    make_env = PortableFactory(env_factory(code.env or config.run.env, config.env_options))
    spec = prober.spec_of(make_env)
    custom = Portable(code.custom, "The custom model")
    if not config.layout.serial_mode:
        pickle.dumps(custom)  # refuses what cannot be sent

    config = settings.for_env(spec.has_images, spec.slots, code.custom.has_memory(spec.kinds[0])).config
    roster = make_roster(config.policies, spec)
    refuse_misfits(config, spec, roster)
    too_small = bool(gpus) and config.layout.device == "auto" and not _gains_from_gpu(config, spec, custom)
    gpus = [] if too_small else gpus
    cpus = Cpus.detect().part(rank.local_index, ranks_here)
    sizes = spec.has_images, spec.slots, roster.policies, bool(spec.seats)
    layout = plan_layout(config.layout, config.batch, cpus, bool(gpus), *sizes)
    refuse_too_few_envs(roster, layout.num_workers * layout.num_envs_per_worker * spec.games)
    drawn = rendezvous.exchange(seed_or_random(config.run.seed))[0]
    config = dataclasses.replace(
        config,
        run=dataclasses.replace(config.run, seed=drawn if config.run.seed is None else config.run.seed),
        layout=dataclasses.replace(config.layout, device="gpu" if gpus else "cpu", **layout.as_flags()),
        policies=dataclasses.replace(config.policies, num_policies=roster.policies),
    )
    refuse_across_ranks(config, rank)
    refuse_shared_gpu(gpus, rendezvous)

    recipes = _model_recipes(config, spec, roster, layout, custom, gpus)
    _check_resources(config, layout, spec, [own[0] for own in recipes], ranks_here)
    settings = dataclasses.replace(settings, config=config)
    policies = [_prepare_policy(settings, index, own, changed, rank.leads) for index, own in enumerate(recipes)]
    evaluation = _prepare_evaluation(settings, code, recipes[0][0], prober) if rank.leads else None
    job = Job(config, layout, make_env, spec, roster, policies, evaluation, rendezvous.venue, prober.device, too_small)
    return agree(job, settings, rendezvous)


def _allowed_changes(settings: Settings) -> Collection[str]:
    """The flags that a resume gives new values."""
    resumes = settings.config.run.restart_behavior == "resume" and settings.folder.has_checkpoints
    changed = changes(settings.config, settings.saved) if resumes else {}
    for name, (flag, old, new) in changed.items():
        if flag.inherit is Inherit.FIXED:
            raise UsageError(
                f"--{name} cannot change from {old} to {new}: the saved weights depend on it. {START_AFRESH}"
            )
    return changed


def _gains_from_gpu(config: Config, spec: EnvSpec, custom: Portable[CustomParts]) -> bool:
    models = (ModelRecipe(kind, config.model, custom).template for kind in spec.kinds)
    parameters = max(sum(each.numel() for each in model.parameters()) for model in models)
    return gains_from_gpu(spec.has_images, parameters, config.batch.batch_size)


def _model_recipes(
    config: Config,
    spec: EnvSpec,
    roster: Roster,
    layout: Layout,
    custom: Portable[CustomParts],
    gpus: list[torch.device],
) -> list[list[ModelRecipe]]:
    """For each policy: the learner's, then one for each device that acts."""
    may_be_low = spec.has_images and not custom.value.for_acting().names  # the user's modules were written for float32
    learning_on, acting_on = place(gpus, roster.policies, layout.inference_workers)
    if gpus and layout.inference_workers and config.cuda.inference_gpus:
        acting_on = named_inference_gpus(config.cuda.inference_gpus, count_gpus("gpu"), layout.inference_workers)

    def recipe(kind: int, device: torch.device) -> ModelRecipe:
        precision = choose_precision(config.layout.precision, device, may_be_low)
        return ModelRecipe(spec.kinds[kind], config.model, custom, device, precision, config.cuda.fused_rnn)

    return [
        [recipe(kind, device) for device in (own, *acting_on)]
        for kind, own in zip(roster.kinds, learning_on, strict=True)
    ]


def _prepare_policy(
    settings: Settings, policy: int, recipes: list[ModelRecipe], changed: Collection[str], leads: bool
) -> PolicyJob:
    learner_model, *actor_models = recipes
    format = CheckpointFormat(learner_model.spec, settings.family.encoder_names)
    start = find_starting_point(settings, policy, format, learner_model.build, changed) if leads else StartingPoint()
    checkpointer = Checkpointer(settings.folder.of_policy(policy), format, settings.config.saving, start, leads)
    return PolicyJob(learner_model, actor_models, checkpointer, start)


def _prepare_evaluation(
    settings: Settings, code: UserCode, trained: ModelRecipe, prober: Prober
) -> EvaluationSetup | None:
    config = settings.config
    if not config.evaluation.eval_every_env_steps:
        return None
    env = code.eval_env or config.evaluation.eval_env or code.env or config.run.env

    def factory(options: Any) -> PortableFactory:
        return PortableFactory(env_factory(env, options))

    spec, options = env_to_play(lambda options: prober.spec_of(factory(options)), settings.evaluation_env_options())
    if len(spec.kinds) > 1 or not spec.fits(trained.spec):
        raise UsageError(f"The evaluation env has {spec}, but the agent has {trained.spec}. Choose another --eval_env.")
    check_meanings(trained.spec, spec)
    recipe = ModelRecipe(spec.kinds[0], trained.config, trained.custom)
    return EvaluationSetup(factory(options), spec, [recipe], None, config.evaluation.eval_deterministic, prober.device)


def _check_resources(
    config: Config, layout: Layout, spec: EnvSpec, recipes: list[ModelRecipe], ranks_here: int
) -> None:
    processes = layout.num_workers + layout.inference_workers + 2 * len(recipes)
    require_descriptors(1 if config.layout.serial_mode else processes)
    state_size, *others = {recipe.template.state_size for recipe in recipes}  # building them tries the user's modules
    if others:
        raise UsageError("The custom model's state has another size for each kind of agent. Give it one size.")
    columns, mixed = layout.groups * layout.envs_per_group * spec.slots, are_mixed(len(recipes), bool(spec.seats))
    per_learner = config.batch.trajectories + SORTED_ROLLOUTS * columns * mixed
    count = layout.slots_per_group * columns + len(recipes) * per_learner
    require_memory(ranks_here * size_of(trajectory_shapes(spec, state_size, config.batch.rollout, count)))
