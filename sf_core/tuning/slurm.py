"""Running trials as Slurm jobs, through submitit."""

import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import submitit

from sf_core.config.commands import SlurmConfig
from sf_core.errors import RunError, UsageError
from sf_core.stopping import blocking
from sf_core.tuning.backends import Backend
from sf_core.tuning.trial import Trial

log = logging.getLogger(__name__)

MOST_REQUEUES = 1000  # A job is requeued when it runs out of time. A sweep's runs have a budget, so they end anyway.
SAVING_SECONDS = 60  # A job saves this long before its time is up.
LINGERING_SECONDS = 60
USERS_OWN_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_")
POLL_SECONDS = 0.1
LONGEST_POLL_SECONDS = 30.0  # This is the longest time between two questions to the controller.


class Job:
    """The callable that runs one trial on a Slurm node."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        if self._trial.finished:
            return
        with blocking(signal.SIGUSR2):  # Slurm's warning goes to every process, and would kill those before they save
            self._process = self._trial.start()
        if (status := self._wait()) == 128 + signal.SIGTERM:
            time.sleep(LINGERING_SECONDS)  # Slurm sent that, and does not requeue a job that has ended by itself
        if status:  # Otherwise Slurm would record the job as completed.
            raise RunError(f"The run ended with status {status}. See {self._trial.output}.")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Have the run save and stop, and return the job to requeue.

        submitit calls this from a signal handler when Slurm warns that the job's time is nearly up.
        """
        if self._process:
            self._process.terminate()
            self._wait()
        return submitit.helpers.DelayedSubmission(Job(self._trial))

    def _wait(self) -> int:
        assert self._process is not None
        while (status := self._process.poll()) is None:  # `wait` holds a lock, which the signal handler would need
            time.sleep(POLL_SECONDS)
        self._trial.record(status)
        return status


class SlurmBackend(Backend):
    """Submits each group of trials as a job array. A trial has ended once it has left the queue."""

    def __init__(self, lanes: int, config: SlurmConfig, folder: Path) -> None:
        self.lanes = lanes
        self._config = config
        self._folder = folder / "slurm"
        self._queued: dict[str, Trial] = {}  # The keys are job ids.
        self._submitted_at = time.monotonic()
        self._asked_at = self._submitted_at

    @property
    def pending(self) -> int:
        return len(self._queued)

    def submit(self, trials: Sequence[Trial]) -> None:
        jobs = _submit(trials, self.lanes, self._config, self._folder)
        self._queued |= zip(jobs, trials, strict=True)
        self._submitted_at = time.monotonic()
        self._asked_at = self._submitted_at
        log.info("Submitted Slurm job %s, whose own logs are in %s", jobs[0].partition("_")[0], self._folder)

    def poll(self) -> list[Trial]:
        time.sleep(POLL_SECONDS)
        if not self._queued or time.monotonic() - self._asked_at < min(
            LONGEST_POLL_SECONDS, 1 + (self._asked_at - self._submitted_at) / 30
        ):
            return []
        self._asked_at = time.monotonic()
        present = _in_queue(self._arrays())
        return [self._queued.pop(job) for job in list(self._queued) if present is not None and job not in present]

    def cancel(self, trial: Trial) -> None:
        subprocess.run(["scancel", *(job for job, each in self._queued.items() if each is trial)])

    def close(self) -> None:
        if arrays := self._arrays():
            subprocess.run(["scancel", *arrays])
            log.info("Cancelled Slurm job %s", " ".join(arrays))
            self._queued.clear()

    def _arrays(self) -> list[str]:
        return list(dict.fromkeys(job.partition("_")[0] for job in self._queued))


def _submit(trials: Sequence[Trial], most: int, config: SlurmConfig, folder: Path) -> list[str]:
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise UsageError("--backend=slurm finds no sbatch, srun or squeue. Run it on a login node, or leave it out.")
    if "%" in str(folder):
        raise UsageError(f"Slurm reads the % in {folder} as a pattern. Choose another --train_dir or --experiment.")
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MOST_REQUEUES)
    executor.update_parameters(
        job_name="sample-forge",
        partition=config.slurm_partition,
        cpus_per_task=config.slurm_cpus_per_job,
        srun_args=[f"--cpus-per-task={config.slurm_cpus_per_job}"],  # Since 22.05, srun does not inherit it.
        gpus_per_node=config.slurm_gpus_per_job or None,
        time=config.slurm_timeout,
        signal_delay_s=SAVING_SECONDS,
        array_parallelism=most,
        additional_parameters={"requeue": True, **(config.slurm_options or {})},
    )
    chosen = {name: value for name, value in os.environ.items() if name.startswith(USERS_OWN_VARIABLES)}
    try:
        with submitit.helpers.clean_env():  # This command may run in a job, whose resources ours must not claim.
            os.environ.update(chosen)
            return [job.job_id for job in executor.submit_array([Job(trial) for trial in trials])]
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs: {str(error).strip()}. Change the --slurm_ flags.") from None


def _in_queue(arrays: Sequence[str]) -> set[str] | None:
    """Return the ids of the arrays' queued and running jobs, or None if the controller did not answer.

    submitit would ask sacct, which needs a database that not every cluster has.
    """
    answer = subprocess.run(
        ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={','.join(arrays)}"], capture_output=True
    )
    forgotten = b"Invalid job id" in answer.stderr
    return set(answer.stdout.decode().split()) if answer.returncode == 0 or forgotten else None
