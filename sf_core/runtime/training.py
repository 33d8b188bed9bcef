"""One training run, from its settings to its last line."""

import dataclasses
import logging
import signal
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from sf_core.errors import RunError
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.logs import log_to_file
from sf_core.experiment.settings import Settings
from sf_core.experiment.summaries import Summaries
from sf_core.runtime.announcement import announce
from sf_core.runtime.cpus import claiming
from sf_core.runtime.hosts import open_host
from sf_core.runtime.job import Job, UserCode
from sf_core.runtime.preparation import prepare_job
from sf_core.runtime.progress import Progress
from sf_core.runtime.runner import Runner
from sf_core.runtime.wiring import wire
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The frames and the reward are policy 0's, and the speed is that of all."""

    run_dir: Path
    env_steps: int = 0
    fps: float = 0.0
    mean_reward: float | None = None  # over the last training episodes
    stopped_by: signal.Signals | None = None


def run_training(settings: Settings, code: UserCode, signals: StopSignals) -> TrainResult:
    folder = settings.folder
    folder.refuse_if_unfit_for_training()
    job = None if signals.received else prepare_job(settings, code, signals)
    if job is None:
        return TrainResult(folder.path, stopped_by=signals.received)
    run = job.config.run
    limits = run.train_for_env_steps, run.train_for_seconds, job.config.saving.stats_avg
    progress = [Progress(policy.env_steps, *limits) for policy in job.policies]
    with (
        folder.claimed(run.restart_behavior, Path(job.config.location.train_dir)),
        log_to_file(folder.log) if job.config.saving.log_to_file else nullcontext(),
    ):
        if all(own.budget_spent for own in progress):
            log.info(
                f"{folder.path} has reached its budget of {run.train_for_env_steps:,} frames. To train on, raise "
                "--train_for_env_steps; to train a new agent, add --experiment=NAME or --restart_behavior=restart."
            )
        else:
            with claiming(cpu for share in job.layout.worker_cpus or () for cpu in share) as ours:
                if not ours:
                    log.info("Another run has pinned its workers to these CPUs, so the system will place ours.")
                    job = dataclasses.replace(job, layout=dataclasses.replace(job.layout, worker_cpus=None))
                announce(job, settings)
                folder.write_config(dataclasses.replace(settings, config=job.config).to_save())
                _train(job, settings, code, progress, signals)
        frames, fps = [own.env_steps for own in progress], sum(own.overall_fps() for own in progress)
        log.info("Collected %s, FPS: %.1f", str(dict(enumerate(frames))), fps)
    return TrainResult(folder.path, frames[0], fps, progress[0].mean("reward"), signals.received)


def _train(job: Job, settings: Settings, code: UserCode, progress: list[Progress], signals: StopSignals) -> None:
    serial, silence_limit = job.config.layout.serial_mode, job.config.recovery.heartbeat_reporting_interval
    with ExitStack() as stack:
        summaries = []
        for index, policy in enumerate(job.policies):
            folder = settings.folder.of_policy(index)
            for directory in (folder.checkpoints, folder.pool):
                CheckpointStore(directory).set_aside_after(policy.env_steps)
            summaries.append(stack.enter_context(closing(Summaries(folder.summaries, policy.env_steps))))
        host = stack.enter_context(closing(open_host(wire(job), serial, silence_limit)))
        try:
            Runner(host, progress, summaries, job, code.callback).run(signals)
        except RunError as error:
            log.debug("%s", error)  # for sf_log.txt; the caller shows it
            raise
