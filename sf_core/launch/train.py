"""One training run, from its settings to its last line."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sf_core.envs.registry import is_label, name_of
from sf_core.envs.seeds import restoring_torch_generator
from sf_core.envs.signature import short_hash
from sf_core.errors import RunError, require_extra
from sf_core.files import FolderInUse, locked
from sf_core.launch.checks import warn_of_unused_flags
from sf_core.launch.outcome import log_outcome, log_scores, result_of, score_agent
from sf_core.launch.preparation import prepare_job
from sf_core.models.custom import Custom
from sf_core.models.devices import limited_to
from sf_core.monitor.banner import log_banner
from sf_core.monitor.diagnosis import Diagnosis
from sf_core.monitor.display import Display, ProgressBar
from sf_core.monitor.time_report import TimeReport, bottleneck_advice
from sf_core.process_state import collect_garbage
from sf_core.processes.event_loop import Timer
from sf_core.processes.hosts import Host, open_host
from sf_core.processes.machine import claiming
from sf_core.processes.supervisor import RestartRun
from sf_core.results import TrainResult
from sf_core.settings.identity import changes_the_env, check_finished_run, close_stage
from sf_core.settings.loading import Settings
from sf_core.settings.sharing import shared_settings
from sf_core.stopping import StopSignals
from sf_core.storage.checkpointer import starting_point_for_restart
from sf_core.storage.checkpoints import CheckpointStore
from sf_core.storage.logs import log_to_file, only_warnings
from sf_core.storage.summaries import CurveReader, Curves, Summaries, SummaryWriter
from sf_core.storage.wandb import wandb_summaries
from sf_core.training.job import Job, PolicyJob, UserCode
from sf_core.training.progress import Progress
from sf_core.training.runner import Runner, RunnerListener, Send, saved_episodes
from sf_core.training.wiring import Feature, Wiring, make_transport
from sf_core.workers.messages import Sampled

if TYPE_CHECKING:
    from sf_core.distributed.rendezvous import Rendezvous

log = logging.getLogger(__name__)


CHECK_SECONDS = 0.1


class ConfigKeeper(RunnerListener):
    """Locks the folder again and writes the config there, once a learner's next checkpoint has brought it back.

    If another run has taken its name meanwhile, both go to a folder beside it.
    """

    def __init__(self, settings: Settings, locks: contextlib.ExitStack) -> None:
        self._settings = settings
        self._locks = locks
        self._folder = settings.folder
        self._timer = Timer(CHECK_SECONDS, self._restore_if_lost)
        self._stamp: int | None = None  # This is the config's time stamp when it was last found to be ours.

    def on_tick(self) -> None:
        self._timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        self._restore_if_lost()

    def _restore_if_lost(self) -> None:
        settings = self._settings
        with contextlib.suppress(FileNotFoundError):
            if (stamp := self._folder.config.stat().st_mtime_ns) == self._stamp:
                return
            self._stamp = stamp
        self._folder = settings.folder.home_of(settings.run_id)
        if self._folder.config.exists() or not self._folder.has_checkpoints:
            return
        with contextlib.suppress(FolderInUse):  # This run still holds the lock if the config alone was deleted.
            self._locks.enter_context(locked(self._folder.lock, "trainer"))
        dataclasses.replace(settings, folder=self._folder).save()
        log.warning(
            "%s was deleted or moved during the run. Its config.json and checkpoints are now written to %s, but the "
            "log and the curves are not.",
            settings.folder.path,
            self._folder.path,
        )


def run_training(
    settings: Settings, code: UserCode, signals: StopSignals, rendezvous: "Rendezvous | None"
) -> TrainResult:
    """Prepare the job, take the run folder, and train until a budget is spent or something stops the run."""
    folder = settings.folder
    is_main = rendezvous is None or rendezvous.rank.is_main
    if settings.config.layout.transport == "signal_slot":
        require_extra("signal-slot", "signal_slot", "--transport=signal_slot")
    if is_main:
        if settings.config.wandb.with_wandb:
            require_extra("wandb", "wandb", "--with_wandb")
        folder.check_fit_for_training()
    signals.interrupt_if_received()
    # One thread, because OpenMP's others hang in a process that was forked after using them.
    with restoring_torch_generator(), limited_to(1):
        job, settings, features, changed = prepare_job(settings, code, signals, rendezvous)
    signals.interrupt_if_received()

    run = job.config.run
    progress = [_progress_at_start(job, policy, changes_the_env(settings, changed)) for policy in job.policies]
    is_finished = all(of_policy.budget_spent for of_policy in progress)
    if is_finished:
        check_finished_run(settings, changed)
    with _holding(job, settings) if is_main else nullcontext(), ExitStack() as stack:
        remote: list[SummaryWriter] = []
        if not is_finished or any(feature.has_work_left(job) for feature in features):
            if is_main:
                close_stage(settings, changed, len(job.policies))
            settings = dataclasses.replace(settings, code_signatures=_code_signatures(job, code))
            remote = _train(job, features, settings, code, progress, signals, stack)
            if is_main:
                log_outcome(job, progress, settings.resolved.given)
        elif is_main:
            with suppress(FileNotFoundError):
                os.utime(folder.config)  # This makes it the latest run.
            log.info(
                f"{folder.path} has reached its budget of {run.train_for_env_steps:,} frames. To train on, raise "
                "--train_for_env_steps; to train a new agent, add --experiment=NAME or --restart_behavior=restart."
            )
        if not is_main:
            return result_of(folder, Curves({}), progress, signals.received)

        folders = [job.folder_of(policy) for policy in range(len(progress))]
        for policy, of_policy in enumerate(progress):
            points = score_agent(job, folders[policy], of_policy, code, signals)
            if remote:
                remote[policy].write(points)
        curves = [CurveReader(each.summaries).read() for each in folders]
        advises = not is_label(run.env) and not code.custom.names and folders[0].has_checkpoints
        log_scores(folders[0], curves, advises, job.spec)
        result = result_of(folders[0], curves[0], progress, signals.received)
        stack.close()  # W&B prints as it finishes
        log.info(
            "Collected %s, FPS: %.1f", str(dict(enumerate(of_policy.env_steps for of_policy in progress))), result.fps
        )
    return result


def _progress_at_start(job: Job, policy: PolicyJob, has_other_env: bool) -> Progress:
    run = job.config.run
    start = policy.start
    progress = Progress(start.env_steps, run.train_for_env_steps, run.train_for_seconds, job.config.saving.stats_avg)
    if start.checkpoint and job.config.location.load_checkpoint_kind == "latest" and not has_other_env:
        progress.record_sampling(Sampled(0, saved_episodes(policy.folder)))
    return progress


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
def _holding(job: Job, settings: Settings) -> Iterator[None]:
    """Lock the run folder against other runs, and log to its file."""
    folder = settings.folder
    config = job.config
    with folder.claimed(config.run.restart_behavior, Path(config.location.train_dir)):
        resumes = settings.had_checkpoints and any(policy.start.checkpoint for policy in job.policies)
        if folder.has_checkpoints and not resumes:
            raise FolderInUse(f"Another trainer has just saved an agent in {folder.path}. Choose another --experiment.")
        with log_to_file(folder.log) if config.saving.log_to_file else nullcontext():
            yield


def _train(
    job: Job,
    features: Sequence[Feature],
    settings: Settings,
    code: UserCode,
    progress: list[Progress],
    signals: StopSignals,
    outer: ExitStack,
) -> list[SummaryWriter]:
    """Train until the run is over, restarting its processes from the latest checkpoints when a fault needs that.

    Returns each policy's writer to W&B, if any. They stay open, like any further lock, until `outer` closes.
    """
    rank = job.rank
    with ExitStack() as stack:
        stack.callback(collect_garbage)  # Event loops and workers refer to each other, and hold the shared memory.
        if not stack.enter_context(claiming(cpu for share in job.layout.worker_cpus or () for cpu in share)):
            log.info("Another run has pinned its workers to these CPUs, so the system will place ours.")
            job = dataclasses.replace(job, layout=dataclasses.replace(job.layout, worker_cpus=None))
        log_banner(job, settings)
        if rank.is_main:
            warn_of_unused_flags(job, settings)
        summaries = _open_run_folder(job, settings, progress, stack) if rank.is_main else []
        remote = _open_wandb(job, settings, outer) if summaries and job.config.wandb.with_wandb else []
        writers = [[each, *remote[policy : policy + 1]] for policy, each in enumerate(summaries)]
        runner = Runner(job, progress, writers or [[]], code.callback)
        keepers = [ConfigKeeper(settings, outer)] if rank.is_main else []
        try:
            with nullcontext() if rank.is_main else only_warnings(f"On rank {rank.index}: "):
                while not _run_processes(job, features, keepers, runner, progress, signals):
                    job, lost = _rewind(job, progress, summaries)
                    frames = " / ".join(f"{each.env_steps:,}" for each in progress)
                    if signals.received or runner.stop_requested:
                        log.warning(f"The run was told to stop, so it ends at {frames} frames. {lost:,} were lost.")
                        break
                    log.warning(
                        f"Full restart {job.full_restarts}: training goes on from {frames} frames. "
                        f"{lost:,} frames were lost."
                    )
                    collect_garbage()  # This frees the old shared memory before the new is allocated.
        except RunError as error:
            log.debug("%s", error)  # This is for sf_log.txt. The caller shows the error.
            raise
        finally:
            if runner.digest:
                log.info("Weights digest: %s", runner.digest)
    return remote


def _run_processes(
    job: Job,
    features: Sequence[Feature],
    keepers: list[ConfigKeeper],
    runner: Runner,
    progress: list[Progress],
    signals: StopSignals,
) -> bool:
    """Start the job's processes and supervise them. Returns false if they stopped in order to be restarted."""
    host, listeners = _start_processes(job, features, progress, runner.send)
    with closing(host):
        listeners += [*_monitors(job, progress, signals), *keepers]
        try:
            runner.run(host, listeners, signals)
        except RestartRun:
            return False
    return True


def _start_processes(
    job: Job, features: Sequence[Feature], progress: list[Progress], send: Send
) -> tuple[Host, list[RunnerListener]]:
    """Wire the job and its features, and return the host of their processes with the features' listeners.

    The wiring stays in this function, so that the traceback of a failed run does not keep the shared memory.
    """
    wiring = Wiring(job)
    listeners = []
    for feature in features:
        feature.attach(wiring)
        listeners += feature.listeners(job, progress, send)
    host = open_host(
        list(wiring.event_loops.values()),
        serial=job.config.layout.serial_mode,
        silence_limit=job.config.recovery.heartbeat_reporting_interval,
        transport=make_transport(job),
    )
    return host, listeners


def _monitors(job: Job, progress: list[Progress], signals: StopSignals) -> Iterator[RunnerListener]:
    """Yield the listeners that show the run to its user."""
    console = job.config.console
    yield Display(progress, may_draw=job.rank.is_main and not console.hides_log)
    if job.rank.is_main and console.progress_bar:
        yield ProgressBar(progress)
    yield TimeReport(bottleneck_advice(job), signals)
    if job.rank.is_main:
        yield Diagnosis(job, progress)


def _rewind(job: Job, progress: list[Progress], summaries: list[Summaries]) -> tuple[Job, int]:
    """Take the run back to each policy's latest checkpoint. Returns the job that starts there, and the frames lost."""
    if (home := job.folder_of(0).path) != job.policies[0].folder.path:
        raise RunError(
            f"The run cannot restart, because another run has taken its folder. Resume it from {home}, or from where "
            "you moved it."
        )
    policies = [
        dataclasses.replace(policy, start=starting_point_for_restart(policy.folder, policy.start))
        for policy in job.policies
    ]
    lost = sum(
        max(0, of_policy.env_steps - policy.start.env_steps)
        for of_policy, policy in zip(progress, policies, strict=True)
    )
    for policy, of_policy, writer in zip(policies, progress, summaries, strict=True):
        _set_aside_later_checkpoints(policy)
        of_policy.rewind(policy.start.env_steps)
        writer.discard_after(policy.start.env_steps)
    return dataclasses.replace(job, policies=policies, full_restarts=job.full_restarts + 1), lost


def _open_run_folder(job: Job, settings: Settings, progress: list[Progress], stack: ExitStack) -> list[Summaries]:
    """Bring the run folder to where training starts from, and open each policy's summaries."""
    settings.save()
    for policy, of_policy in zip(job.policies, progress, strict=True):
        if not of_policy.recent_episodes:
            policy.folder.episodes.unlink(missing_ok=True)
    for policy in job.policies:
        _set_aside_later_checkpoints(policy)
    return [
        stack.enter_context(closing(Summaries(each.folder.summaries, each.start.env_steps))) for each in job.policies
    ]


def _set_aside_later_checkpoints(policy: PolicyJob) -> None:
    for directory in (policy.folder.checkpoints, policy.folder.pool):
        CheckpointStore(directory).set_aside_after(policy.start.env_steps)


def _open_wandb(job: Job, settings: Settings, stack: ExitStack) -> list[SummaryWriter]:
    """Show what W&B will get, and return each policy's writer to it."""
    shared = shared_settings(settings)
    log.info(f"Weights & Biases gets the run's name, its curves and {shared}.")
    writers = wandb_summaries(
        job.config.wandb,
        settings.folder,
        name=job.config.location.experiment,
        settings=shared.values,
        policies=len(job.policies),
    )
    return list(stack.enter_context(writers))
