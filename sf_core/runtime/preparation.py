"""From settings to a job. Everything that can be refused is refused here, before the run folder is touched."""

import dataclasses
import logging
import pickle
import secrets
import time
from pathlib import Path

from sf_core.config.flags import Inherit
from sf_core.config.resolve import changes
from sf_core.config.sections import Config
from sf_core.envs.registry import env_factory
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.agent import find_agent
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoint_format import CheckpointFormat
from sf_core.experiment.checkpointer import Checkpointer
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import Settings
from sf_core.models.devices import CPU, choose_device, choose_precision, inference_devices
from sf_core.runtime.cpus import Cpus
from sf_core.runtime.hosts import open_host
from sf_core.runtime.job import EvaluationSetup, Job, ModelRecipe, UserCode
from sf_core.runtime.layout import Layout, plan_layout
from sf_core.runtime.messages import Probed, Report
from sf_core.runtime.portable import Portable, PortableFactory
from sf_core.runtime.resources import require_descriptors, require_memory
from sf_core.runtime.supervisor import supervise
from sf_core.runtime.wiring import wire_probe
from sf_core.sampling.shared_arrays import size_of
from sf_core.sampling.trajectories import trajectory_shapes
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
START_AFRESH = "To train a new agent, add --experiment=NAME or --restart_behavior=restart."


def prepare_job(settings: Settings, code: UserCode, signals: StopSignals) -> Job | None:
    """None if a signal came first."""
    config, store = settings.config, CheckpointStore(settings.folder.checkpoints)
    device = choose_device(config.layout.device)
    start = store.find(config.location.load_checkpoint_kind) if config.run.restart_behavior == "resume" else None
    changed = changes(config, settings.saved) if start else {}
    for name, (flag, old, new) in changed.items():
        if flag.inherit is Inherit.FIXED:
            raise UsageError(
                f"--{name} cannot change from {old} to {new}: the saved weights depend on it. {START_AFRESH}"
            )

    warm_start = None if start else _find_warm_start(config)
    make_env = PortableFactory(env_factory(code.env or config.run.env, config.env_options))
    spec = probe(make_env, config, signals)
    if spec is None:
        return None
    has_images = spec.observations.has_images
    custom = Portable(code.custom, "The custom model")
    if not config.layout.serial_mode:
        pickle.dumps(custom)  # refuses what cannot be sent
    config = settings.for_env(has_images, spec.slots, code.custom.has_memory(spec)).config
    has_reals = any(part.continuous for part in spec.actions.parts)
    if config.loss.exploration_loss == "symmetric_kl" and has_reals:
        raise UsageError("--exploration_loss=symmetric_kl needs discrete actions. Use --exploration_loss=entropy.")
    if config.loss.balance_loss_coeff and has_reals:
        raise UsageError("--balance_loss_coeff needs discrete actions. Set it to 0.")
    keys = [field.key for field in spec.observations.fields]
    for key in set(config.model.normalize_input_keys or ()) - set(keys):
        raise UsageError(f"--normalize_input_keys names {key!r}, which is not observed. Choose from: {' '.join(keys)}.")

    layout = plan_layout(config.layout, config.batch, Cpus.detect(), device.type == "cuda", has_images, spec.slots)
    may_be_low = has_images and not code.custom.for_acting().names  # the user's modules were written for float32
    acting_on = inference_devices(device, config.cuda.inference_gpus) if layout.inference_workers else [CPU]
    if len(acting_on) > max(1, layout.inference_workers):
        raise UsageError(f"--inference_gpus needs a worker for each. Add --policy_workers_per_policy={len(acting_on)}.")
    learner_model, *actor_models = (
        ModelRecipe(spec, config.model, custom, place, choose_precision(config.layout.precision, place, may_be_low))
        for place in (device, *acting_on)
    )
    format = CheckpointFormat(spec, settings.family.encoder_names)
    _check_resources(config, layout, learner_model)
    if start:
        _check_weights(learner_model, format, start.path, START_AFRESH)
    elif warm_start:
        _check_weights(learner_model, format, warm_start, "Or leave out --warm_start.")
    evaluation = _prepare_evaluation(settings, code, learner_model, signals)
    if signals.received is not None:
        return None

    seed = secrets.randbelow(2**31) if config.run.seed is None else config.run.seed
    config = dataclasses.replace(
        config,
        run=dataclasses.replace(config.run, seed=seed),
        layout=dataclasses.replace(config.layout, device="cpu" if device == CPU else "gpu", **layout.as_flags()),
    )
    checkpointer = Checkpointer(
        store,
        format,
        config.saving,
        start.path if start else None,
        warm_start,
        keep_best=not changed.keys() & {"env", "env_kwargs", "save_best_metric"},
        keep_rate=not changed.keys() & {"learning_rate", "lr_schedule"},
    )
    return Job(config, layout, make_env, learner_model, actor_models, evaluation, checkpointer, start, warm_start)


def probe(make_env: PortableFactory, config: Config, signals: StopSignals) -> EnvSpec | None:
    """None if a signal came first."""
    specs: list[EnvSpec] = []
    began = told_at = time.monotonic()

    def handle(name: str, report: Report) -> None:
        if isinstance(report, Probed):
            specs.append(report.spec)

    def tick() -> bool:
        nonlocal told_at
        if not specs and time.monotonic() - told_at > PROGRESS_SECONDS:
            told_at = time.monotonic()
            log.info("starting env probe: trying the env, %.0f s so far", told_at - began)
        return bool(specs)

    require_descriptors(1)
    stations, silence_limit = (
        wire_probe(make_env, config.model.rescale_actions),
        config.recovery.heartbeat_reporting_interval,
    )
    supervise(open_host(stations, config.layout.serial_mode, silence_limit), signals, handle, tick)
    return specs[0] if signals.received is None else None


def _prepare_evaluation(
    settings: Settings, code: UserCode, trained: ModelRecipe, signals: StopSignals
) -> EvaluationSetup | None:
    config = settings.config
    if not config.evaluation.eval_every_env_steps:
        return None
    env = code.eval_env or config.evaluation.eval_env or code.env or config.run.env
    make_env = PortableFactory(env_factory(env, settings.evaluation_env_options()))
    spec = probe(make_env, config, signals)
    if spec is None:
        return None
    if not spec.fits(trained.spec):
        raise UsageError(f"The evaluation env has {spec}, but the agent has {trained.spec}. Choose another --eval_env.")
    recipe = ModelRecipe(spec, trained.config, trained.custom)
    return EvaluationSetup(make_env, recipe, config.evaluation.eval_deterministic)


def _find_warm_start(config: Config) -> Path | None:
    if not config.run.warm_start:
        return None
    path = Path(config.run.warm_start).expanduser().absolute()
    return path if path.is_file() else find_agent(RunFolder(path), config.location.load_checkpoint_kind).path


def _check_resources(config: Config, layout: Layout, recipe: ModelRecipe) -> None:
    require_descriptors(1 if config.layout.serial_mode else layout.num_workers + layout.inference_workers + 2)
    in_slots = layout.slots_per_group * layout.groups * layout.envs_per_group * recipe.spec.slots
    state_size = recipe.template.state_size  # building it tries the user's modules
    count = in_slots + config.batch.trajectories
    require_memory(size_of(trajectory_shapes(recipe.spec, state_size, config.batch.rollout, count)))


def _check_weights(recipe: ModelRecipe, format: CheckpointFormat, path: Path, remedy: str) -> None:
    checkpoint = open_checkpoint(path)
    try:
        format.restore_model(checkpoint, recipe.build())
    except UsageError as error:
        raise UsageError(f"{error} {remedy}") from None
