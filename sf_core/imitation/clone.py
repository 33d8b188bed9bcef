"""Behaviour cloning: fitting a policy to demonstrated actions by maximum likelihood, to make an ordinary run."""

import dataclasses
import functools
import heapq
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.compiling.tracing import loop
from sf_core.config.commands import CloneConfig
from sf_core.config.sections import BatchConfig, OptimizerConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.probe import check_text_is_constant, probe_env
from sf_core.envs.seeds import derive_seeds, restoring_torch_generator, seed_or_random
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.imitation.data import load_demonstrations
from sf_core.learning.optimizers import Adam
from sf_core.models.actor_critic import ActorCritic, describe_model
from sf_core.models.devices import CPU, choose_device, describe_device, limited_to, uses_tf32, working_on
from sf_core.processes.machine import Cpus
from sf_core.results import CloneResult
from sf_core.settings.identity import identity_of
from sf_core.settings.loading import Settings
from sf_core.stopping import StopSignals
from sf_core.storage.checkpoint_format import NO_BEST, Checkpoint, CheckpointFormat
from sf_core.storage.checkpoints import CheckpointStore
from sf_core.storage.folder import START_AFRESH
from sf_core.storage.logs import log_to_file
from sf_core.training.compilation import LEARNING, Work, compile_work
from sf_core.training.job import UserCode
from sf_core.training.layout import gains_from_gpu

log = logging.getLogger(__name__)


PADDING = -1
STEPS_PER_CALL = 8  # A compiled call takes this many optimiser steps, which spreads the cost of calling it.
SHORTFALL_WEIGHT = 2.0  # The likelihood gains at most 1 from each unit of a lower log deviation, so this always wins.


class Steps:
    """Episodes laid end to end, so that one index names a step. Final observations, which have no action, are not."""

    def __init__(self, episodes: Sequence[Demonstration]) -> None:
        self.obs = {
            key: torch.from_numpy(np.concatenate([each.obs[key][: len(each)] for each in episodes]))
            for key in episodes[0].obs
        }
        self.actions = torch.from_numpy(np.concatenate([each.actions for each in episodes]))
        self.starts = torch.from_numpy(np.concatenate([np.arange(len(each)) == 0 for each in episodes]))
        self._episodes = np.split(np.arange(len(self.actions)), self.starts.nonzero()[1:, 0].tolist())

    def minibatches(self, batch: BatchConfig, has_memory: bool, random: np.random.Generator) -> Sequence[Tensor]:
        """Deal every step into minibatches of indices, [recurrence, sequences], padded where they run out.

        With memory, each column holds whole episodes and goes on in the next minibatch, so the state can carry over.
        """
        if not has_memory:
            return torch.from_numpy(random.permutation(len(self.actions)))[None].split(batch.batch_size, 1)
        width = min(batch.batch_size // batch.recurrence, len(self._episodes))
        columns: list[tuple[int, int, list[np.ndarray]]] = [(0, index, []) for index in range(max(width, 1))]
        for episode in (self._episodes[index] for index in random.permutation(len(self._episodes))):
            length, index, dealt = columns[0]  # This column is the shortest.
            heapq.heapreplace(columns, (length + len(episode), index, [*dealt, episode]))
        table = np.full((max(columns)[0], len(columns)), PADDING)
        for length, index, dealt in columns:
            table[:length, index] = np.concatenate(dealt)
        return torch.from_numpy(table).split(batch.recurrence)


class Minibatch(NamedTuple):
    """Demonstrated steps. Each tensor is [recurrence, sequences, ...], after any axis for several minibatches."""

    obs: dict[str, Tensor]
    episode_starts: Tensor
    actions: Tensor
    valid: Tensor  # It is false for padding.


class Cloning:
    """Trains a model on some episodes, and scores it on others. The loss is the mean negative log-probability."""

    def __init__(
        self,
        model: ActorCritic,
        config: CloneConfig,
        batch: BatchConfig,
        device: torch.device,
        seed: int,
        compiler: Compiler = EAGER,
    ) -> None:
        self.model = model.to(device)
        self._config = config
        self._batch = batch
        self._device = device
        self._optimizer = Adam(model.parameters(), OptimizerConfig(max_grad_norm=1.0))
        self._random = np.random.default_rng(seed)
        self._low, self._high = torch.from_numpy(model.spec.actions.bounds()).float().to(device)
        self._means = {each: each.detach().clone() for each in model.parameters() if each.requires_grad}
        self._compiler = compiler
        self._compiled_steps = compiler(self._steps)

    def prepare(self, steps: Steps) -> None:
        """Compile the step now, for minibatches of `steps`."""
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, np.random.default_rng(0))
        indices = self._calls(minibatches)[0]
        schedule = (torch.zeros(len(indices), device=self._device) for _ in range(2))
        self._compiled_steps.prepare(self._minibatch(steps, indices), self._first_state(indices), *schedule)

    def fit_normalizers(self, steps: Steps) -> None:
        """Fit them for good. If later training moved them, the policy would change with no gradient to guide it."""
        for key, normalizer in self.model.normalizers.items():
            for piece in steps.obs[key].split(4096):
                normalizer.update(piece.to(self._device))
            normalizer.fix()

    def train_epoch(self, steps: Steps, epoch: int, should_stop: Callable[[], bool]) -> float:
        """Learn from every step once, at a rate that falls to zero over all epochs. Returns the mean loss.

        The weights end as their mean over the epoch's second half. So an early epoch is fit to keep, though its rate
        is still high.
        """
        minibatches = steps.minibatches(self._batch, self.model.state_size > 0, self._random)
        calls = self._calls(minibatches)
        numbers = torch.arange(len(calls) * len(calls[0]), dtype=torch.float64)
        done = (epoch + numbers / len(minibatches)) / self._config.clone_epochs
        rates = self._config.clone_learning_rate * (1 - done)
        shares = (numbers < len(minibatches)) / (numbers + 1 - len(minibatches) // 2).clamp(min=1)
        schedules = (each.float().to(self._device).view(len(calls), -1) for each in (rates, shares))

        state = self._first_state(calls[0])
        total = 0.0
        count = 0
        for indices, *schedule in zip(calls, *schedules, strict=True):
            loss, state = self._compiled_steps(self._minibatch(steps, indices), state[: indices.shape[-1]], *schedule)
            total = total + loss.item()
            count = count + int((indices != PADDING).sum())
            if should_stop():
                return total / count
        for weights, mean in self._means.items():
            weights.detach().copy_(mean)
        return total / count

    @torch.no_grad()
    def loss(self, steps: Steps) -> float:
        has_memory = self.model.state_size > 0
        is_small = not (has_memory or self.model.spec.has_images)
        batch = dataclasses.replace(
            self._batch, batch_size=self._batch.batch_size * (STEPS_PER_CALL if is_small else 1)
        )
        minibatches = steps.minibatches(batch, has_memory, self._random)
        state = self._first_state(minibatches[0])
        losses = []
        with self.model.evaluating():
            for indices in minibatches:
                loss, state = self._loss(self._minibatch(steps, indices), state[: indices.shape[-1]])
                losses.append(loss.item())
        return math.fsum(losses) / len(steps.actions)

    def _first_state(self, indices: Tensor) -> Tensor:
        return torch.zeros(indices.shape[-1], self.model.state_size, device=self._device)

    def _calls(self, minibatches: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gather the indices for each call, [steps, recurrence, sequences]. Compiled calls are padded to one shape."""
        if self._compiler.is_eager:
            return [indices[None] for indices in minibatches]
        count = STEPS_PER_CALL * math.ceil(len(minibatches) / STEPS_PER_CALL)
        table = torch.full((count, *minibatches[0].shape), PADDING)
        for place, indices in zip(table.numpy(), minibatches, strict=False):
            place[: indices.shape[0], : indices.shape[1]] = indices.numpy()
        return table.split(STEPS_PER_CALL)

    def _minibatch(self, steps: Steps, indices: Tensor) -> Minibatch:
        rows = indices.flatten().clamp(min=0)

        def pick(values: Tensor) -> Tensor:
            return values.index_select(0, rows).unflatten(0, indices.shape).to(self._device)

        obs = {key: pick(values) for key, values in steps.obs.items()}
        return Minibatch(obs, pick(steps.starts), pick(steps.actions), (indices != PADDING).to(self._device))

    def _steps(self, minibatches: Minibatch, first: Tensor, rates: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step on each minibatch, and return their total loss and the last state. This is what is compiled.

        After each step, the weights' means move by its share towards the new weights.
        """
        state = first.clone()

        def step(rate: Tensor, share: Tensor, starts: Tensor, actions: Tensor, valid: Tensor, *obs: Tensor) -> Any:
            minibatch = Minibatch(dict(zip(minibatches.obs, obs, strict=True)), starts, actions, valid)
            loss, next_state = self._loss(minibatch, state)
            samples = valid.sum(dtype=torch.float32)
            self._optimizer.lr.copy_(rate)
            self._optimizer.step(loss / samples.clamp(min=self._batch.batch_size / 2), skip=samples == 0)
            for weights, mean in self._means.items():
                mean.lerp_(weights.detach(), share)
            state.copy_(next_state)
            return [loss.detach()]

        (losses,) = loop(step, rates, shares, *minibatches[1:], *minibatches.obs.values())
        return losses.sum(), state

    def _loss(self, minibatch: Minibatch, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the valid steps' losses, and the state after them."""
        obs, starts, actions, valid = minibatch
        output = self.model(obs, state, starts)
        sides = (actions >= self._high).float() - (actions <= self._low).float()
        penalties = SHORTFALL_WEIGHT * output.actions.shortfall(self._config.clone_stddev)
        losses = penalties - output.actions.clipped_log_prob(actions, sides)
        return torch.where(valid, losses, 0.0).sum(), output.state.detach()


def run_cloning(settings: Settings, options: CloneConfig, code: UserCode) -> CloneResult:
    """Check the env and the data, train, and write the run. A stop signal ends the training early."""
    folder = settings.folder
    run = settings.config.run
    if not (source := code.demonstrations or options.demonstrations):
        raise UsageError("Name the data to learn from: sample-forge clone --env=NAME --demonstrations=FOLDER")
    if settings.is_resume:
        raise UsageError(f"{folder.path} already holds an agent, which a clone would replace. {START_AFRESH}")
    if run.warm_start:
        raise UsageError("A clone begins with new weights. Leave out --warm_start.")
    folder.check_fit_for_training()
    settings, spec = probed(settings, code)
    with restoring_torch_generator():
        settings = _with_clone_defaults(settings.for_env(spec, code.custom), spec, options)
        config = settings.config
        spec = spec.for_model(config.model)
        episodes = load_demonstrations(source, spec, config.model)
        assert config.run.seed is not None
        (seed,) = derive_seeds(config.run.seed, 0, "cloning", 1)
        torch.manual_seed(seed)
        model = ActorCritic(spec, config.model, custom=code.custom)
        model.initialize()
        device = choose_device(config.layout.device)
        work_per_step = sum(map(torch.numel, model.parameters())) * config.batch.batch_size
        if config.layout.device == "auto" and not gains_from_gpu(spec.has_images, work_per_step):
            device = CPU
        tf32 = uses_tf32(config.layout.precision, device)
        threads = config.layout.learner_threads or (Cpus.detect().usable if spec.has_images else 1)
        data = _split(episodes, options, seed)
        make_cloning = functools.partial(Cloning, model, options, config.batch, device, seed)
        work = Work([model], device == CPU, lambda compiler: make_cloning(compiler=compiler).prepare(data[0]))
        steps = options.clone_epochs * len(data[0].actions) / config.batch.batch_size
        with limited_to(1):
            compilation = compile_work(config.layout.compile, {LEARNING: work}, steps, config.batch.batch_size)
        with (
            StopSignals() as signals,
            limited_to(threads),
            working_on(device, tf32=tf32),
            folder.claimed(run.restart_behavior, Path(config.location.train_dir)),
            log_to_file(folder.log) if config.saving.log_to_file else nullcontext(),
        ):
            log.info("Cloning on %s, seed %s, in %s", config.run.env, config.run.seed, folder.path)
            for line in describe_model(model, spec, config.model):
                log.info(line)
            log.info("Device: %s", describe_device(device, torch.float32, tf32))
            log.info(compilation)
            settings.save()
            cloning = make_cloning(compiler=compilation.compiler_for(LEARNING, threads))
            cloning.prepare(data[0])
            checkpoint, loss, held_out_loss = _train(cloning, settings, options, data, signals)
            log.info("Saved %s", CheckpointStore(folder.checkpoints).save_latest(checkpoint, keep=1))
            place = shlex.quote(str(folder.path))
            log.info(f"To score it, run: sample-forge eval {place}")
            log.info(f"To improve on it, run: sample-forge train --warm_start={place} --experiment=NAME")
    return CloneResult(folder.path, loss, held_out_loss, signals.received)


def probed(settings: Settings, code: UserCode) -> tuple[Settings, EnvSpec]:
    """Check the env, and return the settings with the identity of the user's code, and the env's spec."""
    with restoring_torch_generator():
        device = choose_device(settings.config.layout.device)
        spec = probe_env(settings.env_factory(code.env), settings.config.model, str(device))
    if spec.agents:
        raise UsageError("clone learns from an env with one agent, and this has several. Wrap it as such an env.")
    check_text_is_constant(spec)
    identity = identity_of(settings, code.env, spec, code.model_parts)
    return dataclasses.replace(settings, identity=identity), spec


def _with_clone_defaults(settings: Settings, spec: EnvSpec, cloning: CloneConfig) -> Settings:
    """Draw the seed, and add the defaults that keep later training from undoing the clone."""
    config = settings.config
    defaults: dict[str, Any] = {"seed": seed_or_random(config.run.seed)}
    defaults |= settings.resolved.algorithm.after_cloning(config.flat(), spec.frameskip)
    if cloning.clone_stddev:
        # A short training would not reach it from a wide one.
        defaults["initial_stddev"] = 1.5 * cloning.clone_stddev
    # A run that ended before its first checkpoint may have left its settings in this folder.
    stored = settings.sources.stored
    if stored is not None:
        stored = {name: value for name, value in stored.items() if name not in defaults}
    return settings.with_sources(command_defaults=defaults, stored=stored)


def _split(episodes: Sequence[Demonstration], options: CloneConfig, seed: int) -> tuple[Steps, Steps | None]:
    """Return the steps to learn from, and those of whole episodes that are held out."""
    shuffled = [episodes[index] for index in np.random.default_rng(seed).permutation(len(episodes))]
    held = min(math.ceil(options.held_out_share * len(episodes)), len(episodes) - 1)
    if options.held_out_share and not held:
        log.warning(
            "There is only one episode, so none is held out. Record more, to see whether the clone generalises."
        )
    return Steps(shuffled[held:]), Steps(shuffled[:held]) if held else None


def _train(
    cloning: Cloning, settings: Settings, options: CloneConfig, data: tuple[Steps, Steps | None], signals: StopSignals
) -> tuple[Checkpoint, float, float | None]:
    """Run the epochs. Return the checkpoint and losses of the best on held-out episodes, or without any, the last."""
    (steps, held_out) = data
    model = cloning.model
    format = CheckpointFormat(model.spec, settings.family.encoder_names)
    unused_optimizer = Adam([], settings.config.optimizer)
    cloning.fit_normalizers(steps)
    best: tuple[Checkpoint, float, float | None] | None = None
    for epoch in range(options.clone_epochs):
        loss = cloning.train_epoch(steps, epoch, lambda: signals.received is not None)
        score = cloning.loss(held_out) if held_out else None
        report = f"loss {loss:.4f}" + ("" if score is None else f", on held-out episodes {score:.4f}")
        log.info(f"Epoch {epoch + 1} of {options.clone_epochs}: {report}")
        if not math.isfinite(loss + (score or 0)):
            raise RunError("The loss is not finite. Lower --clone_learning_rate, or check the model's arithmetic.")
        if best is None or score is None or score <= (best[2] or 0):
            best = (format.pack(model, unused_optimizer, 0, 0, NO_BEST), loss, score)
            kept = f"{epoch + 1}: {report}"
        if signals.received:
            log.info("Stopped on %s.", signals.received.name)
            break
    assert best is not None
    log.info(f"Keeping epoch {kept}")
    return best
