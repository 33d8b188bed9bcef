"""One training run, from its settings to its last line."""

import dataclasses
import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from sf_core.config.sections import Config
from sf_core.distributed.rendezvous import Rendezvous
from sf_core.envs.registry import is_label, name_of
from sf_core.envs.seeds import restoring_torch_generator
from sf_core.envs.signature import short_hash
from sf_core.errors import RunError
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.logs import log_to_file, only_warnings
from sf_core.experiment.settings import Settings
from sf_core.experiment.starting_point import starting_point_for_restart
from sf_core.experiment.summaries import Summaries, SummaryWriter
from sf_core.experiment.wandb_summaries import wandb_summaries
from sf_core.extras import require_extra
from sf_core.launch.banner import log_banner
from sf_core.launch.features import Features
from sf_core.launch.outcome import log_outcome, result_of
from sf_core.launch.preparation import prepare_job
from sf_core.launch.wiring import make_transport
from sf_core.models.custom import Custom
from sf_core.models.devices import limited_to
from sf_core.processes.cpus import claiming
from sf_core.processes.hosts import open_host
from sf_core.processes.restarts import RestartRun
from sf_core.stopping import StopSignals
from sf_core.training.config_keeper import ConfigKeeper
from sf_core.training.job import Job, PolicyJob, UserCode
from sf_core.training.progress import Progress
from sf_core.training.result import TrainResult
from sf_core.training.runner import Runner

log = logging.getLogger(__name__)


def run_training(settings: Settings, code: UserCode, signals: StopSignals, rendezvous: Rendezvous) -> TrainResult:
    """Prepare the job, take the run folder, and train until a budget is spent or something stops the run."""
    folder, is_main = settings.folder, rendezvous.rank.is_main
    if settings.config.layout.transport == "signal_slot":
        require_extra("signal-slot", "signal_slot", "--transport=signal_slot")
    if is_main:
        if settings.config.wandb.with_wandb:
            require_extra("wandb", "wandb", "--with_wandb")
        folder.check_fit_for_training()
    signals.interrupt_if_received()
    # One thread, because OpenMP's others hang in a process that was forked after using them.
    with restoring_torch_generator(), limited_to(1):
        job, features = prepare_job(settings, code, signals, rendezvous)
    signals.interrupt_if_received()
    run = job.config.run
    limits = run.train_for_env_steps, run.train_for_seconds, job.config.saving.stats_avg
    progress = [Progress(policy.start.env_steps, *limits) for policy in job.policies]
    for own, policy in zip(progress, job.policies, strict=True):
        own.rating = policy.start.rating
    with _holding(folder, job.config) if is_main else nullcontext():
        if not all(own.budget_spent for own in progress) or features.has_work_left(job):
            settings = dataclasses.replace(settings, config=job.config, code_signatures=_code_signatures(job, code))
            _train(job, features, settings, code, progress, signals)
            if is_main:
                log_outcome(job, progress, settings.typed)
        elif is_main:
            log.info(
                f"{folder.path} has reached its budget of {run.train_for_env_steps:,} frames. To train on, raise "
                "--train_for_env_steps; to train a new agent, add --experiment=NAME or --restart_behavior=restart."
            )
        result = result_of(folder, progress, signals.received)
        if is_main:
            log.info("Collected %s, FPS: %.1f", str(dict(enumerate(own.env_steps for own in progress))), result.fps)
    return result


def _code_signatures(job: Job, code: UserCode) -> dict[str, str]:
    """Describe the user's code, so that a report can tell runs apart that differ in nothing else."""
    model = job.policies[0].learner_model.template
    modules = "+".join(
        dict.fromkeys(type(each.module).__name__ for each in model.modules() if isinstance(each, Custom))
    )
    signatures = {
        "env": job.spec.signature if is_label(job.config.run.env) else "",
        "model": f"{modules} {short_hash(repr(model))}" if modules else "",
        "callback": name_of(code.callback).strip("<>") if code.callback else "",
    }
    return {name: text for name, text in signatures.items() if text}


@contextmanager
def _holding(folder: RunFolder, config: Config) -> Iterator[None]:
    """Lock the run folder against other runs, and log to its file."""
    with (
        folder.claimed(config.run.restart_behavior, Path(config.location.train_dir)),
        log_to_file(folder.log) if config.saving.log_to_file else nullcontext(),
    ):
        yield


def _train(
    job: Job, features: Features, settings: Settings, code: UserCode, progress: list[Progress], signals: StopSignals
) -> None:
    """Train until the run is over, restarting its processes from the latest checkpoints when a fault needs that."""
    rank = job.rank
    with ExitStack() as stack:
        stack.callback(gc.collect)  # event loops and workers refer to each other, and hold the shared memory
        if not stack.enter_context(claiming(cpu for share in job.layout.worker_cpus or () for cpu in share)):
            log.info("Another run has pinned its workers to these CPUs, so the system will place ours.")
            job = dataclasses.replace(job, layout=dataclasses.replace(job.layout, worker_cpus=None))
        log_banner(job, settings)
        summaries = _open_run_folder(job, settings, stack) if rank.is_main else []
        runner = Runner(job, progress, _writers(job, settings, summaries, stack) if summaries else [[]], code.callback)
        try:
            with nullcontext() if rank.is_main else only_warnings(f"On rank {rank.index}: "):
                while not _run_processes(job, features, settings, runner, progress, signals):
                    job, lost = _rewind(job, progress, summaries)
                    frames = " / ".join(f"{own.env_steps:,}" for own in progress)
                    if signals.received or runner.stop_requested:
                        log.warning(f"The run was told to stop, so it ends at {frames} frames. {lost:,} were lost.")
                        break
                    log.warning(
                        f"Full restart {job.full_restarts}: training goes on from {frames} frames. "
                        f"{lost:,} frames were lost."
                    )
                    gc.collect()  # frees the old shared memory before the new is allocated
        except RunError as error:
            log.debug("%s", error)  # for sf_log.txt; the caller shows it
            raise
        finally:
            if runner.digest:
                log.info("Weights digest: %s", runner.digest)


def _run_processes(
    job: Job, features: Features, settings: Settings, runner: Runner, progress: list[Progress], signals: StopSignals
) -> bool:
    """Start the job's processes and supervise them. Returns false if they stopped in order to be restarted."""
    config = job.config
    listeners = [*features.listeners(job, progress, runner.send, signals), *[ConfigKeeper(settings)] * job.rank.is_main]
    silence_limit = config.recovery.heartbeat_reporting_interval
    with closing(open_host(features.wire(job), config.layout.serial_mode, silence_limit, make_transport(job))) as host:
        try:
            runner.run(host, listeners, signals)
        except RestartRun:
            return False
    return True


def _rewind(job: Job, progress: list[Progress], summaries: list[Summaries]) -> tuple[Job, int]:
    """Take the run back to each policy's latest checkpoint. Returns the job that starts there, and the frames lost."""
    policies = [
        dataclasses.replace(policy, start=starting_point_for_restart(policy.folder, policy.start))
        for policy in job.policies
    ]
    lost = sum(max(0, own.env_steps - policy.start.env_steps) for own, policy in zip(progress, policies, strict=True))
    for policy, own, writer in zip(policies, progress, summaries, strict=True):
        _set_aside_later_checkpoints(policy)
        own.rewind(policy.start.env_steps, policy.start.rating)
        writer.discard_after(policy.start.env_steps)
    return dataclasses.replace(job, policies=policies, full_restarts=job.full_restarts + 1), lost


def _open_run_folder(job: Job, settings: Settings, stack: ExitStack) -> list[Summaries]:
    """Bring the run folder to where training starts from, and open each policy's summaries."""
    settings.folder.write_config(settings.to_save())
    for policy in job.policies:
        _set_aside_later_checkpoints(policy)
    return [
        stack.enter_context(closing(Summaries(each.folder.summaries, each.start.env_steps))) for each in job.policies
    ]


def _set_aside_later_checkpoints(policy: PolicyJob) -> None:
    for directory in (policy.folder.checkpoints, policy.folder.pool):
        CheckpointStore(directory).set_aside_after(policy.start.env_steps)


def _writers(job: Job, settings: Settings, summaries: list[Summaries], stack: ExitStack) -> list[list[SummaryWriter]]:
    """Return where each policy's metrics go: its summaries, and W&B if that is wanted."""
    if not job.config.wandb.with_wandb:
        return [[own] for own in summaries]
    about = settings.folder, job.config.location.experiment, settings.to_share(), len(summaries)
    on_wandb = stack.enter_context(wandb_summaries(job.config.wandb, *about))
    return [[own, remote] for own, remote in zip(summaries, on_wandb, strict=True)]
