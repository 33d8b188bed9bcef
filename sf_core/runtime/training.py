"""One training run, from its settings to its last line."""

import dataclasses
import logging
import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import torch

from sf_core.config.resolve import changes
from sf_core.errors import RunError
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.logs import log_to_file
from sf_core.experiment.settings import Settings
from sf_core.experiment.summaries import Summaries
from sf_core.runtime.hosts import open_host
from sf_core.runtime.job import ModelRecipe
from sf_core.runtime.preparation import prepare_job
from sf_core.runtime.progress import Progress
from sf_core.runtime.runner import Runner
from sf_core.runtime.wiring import Job, wire
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    env_steps: int = 0
    fps: float = 0.0
    mean_reward: float | None = None  # over the last training episodes
    stopped_by: signal.Signals | None = None


def run_training(settings: Settings, make_env: Callable[[], gym.Env]) -> TrainResult:
    folder = settings.folder
    with StopSignals() as signals:
        job = prepare_job(settings, make_env, signals)
        if job is None:
            return TrainResult(folder.path, stopped_by=signals.received)
        run = job.config.run
        progress = Progress(job.env_steps, run.train_for_env_steps, run.train_for_seconds, job.config.saving.stats_avg)
        with folder.claimed(run.restart_behavior), log_to_file(folder.log):
            if progress.budget_spent:
                log.info(
                    f"{folder.path} has reached its budget of {run.train_for_env_steps:,} frames. To train on, raise "
                    "--train_for_env_steps; to train a new agent, add --experiment=NAME or --restart_behavior=restart."
                )
            else:
                _announce(job, settings)
                folder.write_config(dataclasses.replace(settings, config=job.config).to_save())
                _train(job, settings, progress, signals)
            log.info("Collected {0: %d}, FPS: %.1f", progress.env_steps, progress.overall_fps())
    return TrainResult(
        folder.path, progress.env_steps, progress.overall_fps(), progress.mean("reward"), signals.received
    )


def _train(job: Job, settings: Settings, progress: Progress, signals: StopSignals) -> None:
    config, folder = job.config, settings.folder
    if job.start:
        CheckpointStore(folder.checkpoints).set_aside_after(job.start)
    with (
        closing(Summaries(folder.summaries, job.env_steps)) as summaries,
        closing(open_host(wire(job), config.layout.serial_mode, config.run.heartbeat_reporting_interval)) as host,
    ):
        try:
            Runner(host, progress, summaries, config.saving).run(signals)
        except RunError as error:
            log.debug("%s", error)  # for sf_log.txt; the caller shows it
            raise


def _announce(job: Job, settings: Settings) -> None:
    config, layout = job.config, job.layout
    log.info("Training on %s, seed %s, in %s", config.run.env, config.run.seed, settings.folder.path)
    if job.start:
        log.info(f"Resuming from {job.start.path.name} at {job.env_steps:,} frames")
        for name, (_, old, new) in changes(config, settings.saved).items():
            log.info("  --%s changes from %s to %s", name, old, new)

    mode = "asynchronous" if config.layout.async_rl else "synchronous"
    log.info(
        f"Learner: {_place(job.learner_model)}, {_count(layout.learner_threads, 'thread')}, {mode}"
        + (", everything in one process" if config.layout.serial_mode else "")
    )
    where = _count(layout.inference_workers, "worker") if layout.inference_workers else "inline in each rollout worker"
    log.info(f"Inference: {_place(job.actor_model)}, {where}")
    pinned = f", pinned to CPUs {' '.join(map(_span, layout.worker_cpus))}" if layout.worker_cpus else ""
    log.info(
        f"Rollouts: {_count(layout.num_workers, 'worker')} x {_count(layout.num_envs_per_worker, 'env')} "
        f"in {_count(layout.worker_num_splits, 'group')}{pinned}"
    )
    if not layout.inference_workers and "policy_workers_per_policy" in settings.typed:
        log.warning("--policy_workers_per_policy has no effect, because inference is inline. Add --inference=worker.")
    if not config.layout.async_rl and "num_batches_to_accumulate" in settings.typed:
        log.warning("--num_batches_to_accumulate has no effect, because synchronous training has no backlog.")


def _place(recipe: ModelRecipe) -> str:
    device = f"CUDA ({torch.cuda.get_device_name(recipe.device)})" if recipe.device.type == "cuda" else "CPU"
    return f"{device}, {str(recipe.precision).removeprefix('torch.')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _span(cpus: tuple[int, ...]) -> str:
    return str(cpus[0]) if len(cpus) == 1 else f"{cpus[0]}-{cpus[-1]}"
