"""The `clone` command: from demonstrations to an ordinary run, at 0 frames."""

import dataclasses
import functools
import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from sf_core.config.algorithms import PPO
from sf_core.config.cloning import CloneConfig, fine_tuning_defaults
from sf_core.config.resolve import resolve_config
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.probe import check_text_is_constant, probe_env
from sf_core.envs.seeds import derive_seeds, restoring_torch_generator, seed_or_random
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.experiment.checkpoint_format import NO_BEST, Checkpoint, CheckpointFormat
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.identity import identity_of
from sf_core.experiment.logs import log_to_file
from sf_core.experiment.settings import Settings
from sf_core.experiment.starting_point import START_AFRESH
from sf_core.imitation.cloning import Cloning, Steps
from sf_core.imitation.loading import load_demonstrations
from sf_core.imitation.result import CloneResult
from sf_core.learning.adam import Adam
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.description import describe_model
from sf_core.models.devices import CPU, count_gpus, limited_to, usable_gpus
from sf_core.processes.cpus import Cpus
from sf_core.stopping import StopSignals
from sf_core.training.compilation import LEARNING, Work, compile_work
from sf_core.training.job import UserCode

log = logging.getLogger(__name__)


def run_cloning(settings: Settings, wanted: CloneConfig, code: UserCode) -> CloneResult:
    """Check the env and the data, train, and write the run. A stop signal ends the training early."""
    folder, run = settings.folder, settings.config.run
    if not (source := code.demonstrations or wanted.demonstrations):
        raise UsageError("Name the data to learn from: sample-forge clone --env=NAME --demonstrations=FOLDER")
    if settings.is_resume:
        raise UsageError(f"{folder.path} already holds an agent, which a clone would replace. {START_AFRESH}")
    if run.warm_start:
        raise UsageError("A clone begins with new weights. Leave out --warm_start.")
    folder.check_fit_for_training()
    settings, spec = probed(settings, code)
    with restoring_torch_generator():
        settings = _with_clone_defaults(settings.for_env(spec, code.custom), spec, wanted)
        config = settings.config
        spec = spec.for_model(config.model)
        episodes = load_demonstrations(source, spec, config.model)
        assert config.run.seed is not None
        (seed,) = derive_seeds(config.run.seed, 0, "cloning", 1)
        torch.manual_seed(seed)
        model = ActorCritic(spec, config.model, custom=code.custom)
        model.initialize()
        gpus = usable_gpus(config.layout.device, count_gpus(config.layout.device))
        threads = config.layout.learner_threads or (Cpus.detect().usable if spec.has_images else 1)
        data = _split(episodes, wanted, seed)
        make_cloning = functools.partial(Cloning, model, wanted, config.batch, gpus[0] if gpus else CPU, seed)
        work = Work([model], not gpus, lambda compiler: make_cloning(compiler=compiler).prepare(data[0]))
        steps = wanted.clone_epochs * len(data[0].actions) / config.batch.batch_size
        with limited_to(1):
            compilation = compile_work(config.layout.compile, {LEARNING: work}, steps)
        with (
            StopSignals() as signals,
            limited_to(threads),
            folder.claimed(run.restart_behavior, Path(config.location.train_dir)),
            log_to_file(folder.log) if config.saving.log_to_file else nullcontext(),
        ):
            log.info("Cloning on %s, seed %s, in %s", config.run.env, config.run.seed, folder.path)
            for line in describe_model(model, spec, config.model):
                log.info(line)
            log.info(compilation)
            folder.write_config(settings.to_save())
            cloning = make_cloning(compiler=compilation.compiler_for(LEARNING, threads))
            cloning.prepare(data[0])
            checkpoint, loss, held_out_loss = _train(cloning, settings, wanted, data, signals)
            log.info("Saved %s", CheckpointStore(folder.checkpoints).save_latest(checkpoint, keep=1))
            place = shlex.quote(str(folder.path))
            log.info(f"To score it, run: sample-forge eval {place}")
            log.info(f"To improve on it, run: sample-forge train --warm_start={place} --experiment=NAME")
    return CloneResult(folder.path, loss, held_out_loss, signals.received)


def probed(settings: Settings, code: UserCode) -> tuple[Settings, EnvSpec]:
    """Check the env, and return the settings with the identity of the user's code, and the env's spec."""
    with restoring_torch_generator():
        spec = probe_env(settings.env_factory(code.env), settings.config.model)
    if spec.agents:
        raise UsageError("clone learns from an env with one agent, and this has several. Wrap it as such an env.")
    check_text_is_constant(spec)
    identity = identity_of(settings.config.run.env, code.env, spec, code.model_parts)
    return dataclasses.replace(settings, identity=identity), spec


def _with_clone_defaults(settings: Settings, spec: EnvSpec, wanted: CloneConfig) -> Settings:
    """Set the seed, and the defaults that keep later training from undoing the clone. Typed flags stay."""
    config = settings.config
    gentle: dict[str, object] = {"seed": seed_or_random(config.run.seed)}
    if wanted.clone_stddev:  # from PPO's wide one, a short training would not reach it
        gentle["initial_stddev"] = 1.5 * wanted.clone_stddev
    if config.algorithm.algo == PPO:  # SAC's own defaults already begin with the critics
        gentle |= fine_tuning_defaults(config, spec.frameskip)
    values = config.flat() | {name: value for name, value in gentle.items() if settings.typed.get(name) is None}
    return dataclasses.replace(
        settings, config=resolve_config(values, {}, {}, settings.family.options, config.batch.recurrence > 1)
    )


def _split(episodes: Sequence[Demonstration], wanted: CloneConfig, seed: int) -> tuple[Steps, Steps | None]:
    """Return the steps to learn from, and those of whole episodes that are held out."""
    shuffled = [episodes[index] for index in np.random.default_rng(seed).permutation(len(episodes))]
    held = min(math.ceil(wanted.held_out_share * len(episodes)), len(episodes) - 1)
    if wanted.held_out_share and not held:
        log.warning(
            "There is only one episode, so none is held out. Record more, to see whether the clone generalises."
        )
    return Steps(shuffled[held:]), Steps(shuffled[:held]) if held else None


def _train(
    cloning: Cloning, settings: Settings, wanted: CloneConfig, data: tuple[Steps, Steps | None], signals: StopSignals
) -> tuple[Checkpoint, float, float | None]:
    """Run the epochs. Return the checkpoint and losses of the best on held-out episodes, or without any, the last."""
    (steps, held_out), model = data, cloning.model
    format, unused_optimizer = (
        CheckpointFormat(model.spec, settings.family.encoder_names),
        Adam([], settings.config.optimizer),
    )
    cloning.fit_normalizers(steps)
    best: tuple[Checkpoint, float, float | None] | None = None
    for epoch in range(wanted.clone_epochs):
        loss = cloning.train_epoch(steps, epoch, lambda: signals.received is not None)
        score = cloning.loss(held_out) if held_out else None
        report = f"loss {loss:.4f}" + ("" if score is None else f", on held-out episodes {score:.4f}")
        log.info(f"Epoch {epoch + 1} of {wanted.clone_epochs}: {report}")
        if not math.isfinite(loss + (score or 0)):
            raise RunError("The loss is not finite. Lower --clone_learning_rate, or check the model's arithmetic.")
        if best is None or score is None or score <= (best[2] or 0):
            best, kept = (format.pack(model, unused_optimizer, 0, 0, NO_BEST), loss, score), f"{epoch + 1}: {report}"
        if signals.received:
            log.info("Stopped on %s.", signals.received.name)
            break
    assert best is not None
    log.info(f"Keeping epoch {kept}")
    return best
