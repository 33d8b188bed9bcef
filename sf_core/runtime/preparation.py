"""From settings to a job. Everything that can be refused is refused here, before the run folder is touched."""

import dataclasses
import secrets
from collections.abc import Callable

import gymnasium as gym
import torch

from sf_core.config.flags import Inherit
from sf_core.config.resolve import changes
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.checkpoint_format import CheckpointFormat
from sf_core.experiment.checkpointer import Checkpointer
from sf_core.experiment.checkpoints import CheckpointFile, CheckpointStore, read_checkpoint
from sf_core.experiment.settings import Settings
from sf_core.models.devices import choose_device, choose_precision
from sf_core.runtime.cpus import Cpus
from sf_core.runtime.hosts import open_host
from sf_core.runtime.job import ModelRecipe, PortableFactory
from sf_core.runtime.layout import plan_layout
from sf_core.runtime.messages import Probed, Report
from sf_core.runtime.supervisor import supervise
from sf_core.runtime.wiring import Job, wire_probe
from sf_core.stopping import StopSignals

START_AFRESH = "To train a new agent, add --experiment=NAME or --restart_behavior=restart."


def prepare_job(settings: Settings, make_env: Callable[[], gym.Env], signals: StopSignals) -> Job | None:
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

    factory = PortableFactory(make_env)
    spec = _probe(factory, config.layout.serial_mode, config.run.heartbeat_reporting_interval, signals)
    if spec is None:
        return None
    has_images = spec.observations.has_images
    layout = plan_layout(config.layout, config.batch, Cpus.detect(), device.type == "cuda", has_images)
    learner_model, actor_model = (
        ModelRecipe(spec, config.model, place, choose_precision(config.layout.precision, place, has_images))
        for place in (device, device if layout.inference == "worker" else torch.device("cpu"))
    )
    format = CheckpointFormat(spec, settings.family.encoder_names)
    _check_model(learner_model, format, start, config.run.env)

    seed = secrets.randbelow(2**31) if config.run.seed is None else config.run.seed
    config = dataclasses.replace(
        config,
        run=dataclasses.replace(config.run, seed=seed),
        layout=dataclasses.replace(config.layout, **layout.as_flags()),
    )
    same_score = not changed.keys() & {"env", "save_best_metric"}
    checkpointer = Checkpointer(store, format, config.saving, start.path if start else None, keep_best=same_score)
    return Job(config, layout, factory, learner_model, actor_model, checkpointer, start)


def _probe(make_env: PortableFactory, serial: bool, silence_limit: float, signals: StopSignals) -> EnvSpec | None:
    specs: list[EnvSpec] = []

    def handle(name: str, report: Report) -> None:
        if isinstance(report, Probed):
            specs.append(report.spec)

    supervise(open_host(wire_probe(make_env, serial), serial, silence_limit), signals, handle, lambda: bool(specs))
    return specs[0] if signals.received is None else None


def _check_model(recipe: ModelRecipe, format: CheckpointFormat, start: CheckpointFile | None, env: str) -> None:
    model = recipe.build()
    if start is None:
        return
    checkpoint = read_checkpoint(start.path)
    trained_on = EnvSpec.from_plain(checkpoint["spaces"]) if "spaces" in checkpoint else recipe.spec
    if not trained_on.fits(recipe.spec):
        raise UsageError(f"{start.path} is an agent for {trained_on}, but {env} has {recipe.spec}. {START_AFRESH}")
    format.restore_model(checkpoint, model)
