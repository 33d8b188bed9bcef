"""Where trials run: what a sweep and a search need of any back end, and the one for this machine."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sf_core.processes.machine import Cpus
from sf_core.processes.spawning import HAS_FORK_SERVER, UNKNOWN_STATUS, Process
from sf_core.tuning.trial import Trial

log = logging.getLogger(__name__)


POLL_SECONDS = 0.02


class Backend(ABC):
    """Runs trials, up to `lanes` at a time."""

    lanes: int

    @property
    @abstractmethod
    def pending(self) -> int:
        """The number of trials that were submitted, and that `poll` has not returned yet."""

    @abstractmethod
    def submit(self, trials: Sequence[Trial]) -> None:
        """Have the trials run, each when there is room."""

    @abstractmethod
    def poll(self) -> list[Trial]:
        """Wait briefly, and return the trials that have ended since the last call."""

    @abstractmethod
    def cancel(self, trial: Trial) -> None:
        """Tell a running trial to save and end. `poll` returns it once it has."""

    @abstractmethod
    def close(self) -> None:
        """Cancel every pending trial."""


class _Running(NamedTuple):
    trial: Trial
    process: "subprocess.Popen[bytes] | Process"
    guard: "subprocess.Popen[bytes]"


class LocalBackend(Backend):
    """Gives each lane its share of the CPUs, and one of any `gpus`. There are `most` lanes, but no more than `runs`."""

    def __init__(self, most: int | None, runs: int, gpus: Sequence[str]) -> None:
        cpus = Cpus.detect()
        self._gpus = gpus
        self.lanes = min(runs, most or len(self._gpus) or cpus.usable)
        self._cpus = Cpus(
            cpus.allowed[: cpus.usable], cpus.usable
        )  # Each run sizes itself by the CPUs that it is given.
        self._waiting: deque[Trial] = deque()
        self._running: dict[int, _Running] = {}
        log.info("Running %d at a time", self.lanes)

    @property
    def pending(self) -> int:
        return len(self._waiting) + len(self._running)

    def submit(self, trials: Sequence[Trial]) -> None:
        self._waiting += trials

    def poll(self) -> list[Trial]:
        for lane in [lane for lane in range(self.lanes) if lane not in self._running][: len(self._waiting)]:
            gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[lane % len(self._gpus)]} if self._gpus else {}
            trial = self._waiting.popleft()
            with _confined_to(self._cpus.part(lane, self.lanes).allowed):
                process = trial.fork(gpu) if HAS_FORK_SERVER and not trial.script else trial.start(gpu)
            self._running[lane] = _Running(trial, process, _guard(process.pid))
        time.sleep(POLL_SECONDS)
        return [self._reap(lane) for lane, run in list(self._running.items()) if run.process.poll() is not None]

    def cancel(self, trial: Trial) -> None:
        for run in self._running.values():
            if run.trial is trial:
                run.process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        """Tell the running trials to save, and wait for them."""
        self._waiting.clear()
        for run in self._running.values():
            run.process.send_signal(signal.SIGTERM)
        for lane in list(self._running):
            self._reap(lane)

    def _reap(self, lane: int) -> Trial:
        trial, process, guard = self._running.pop(lane)
        status = process.wait()
        # If the fork server has died, the run cannot be followed, so its guard stops it.
        guard.communicate(b"" if status == UNKNOWN_STATUS else b"\n")
        trial.record(status)
        return trial


def _guard(pid: int) -> "subprocess.Popen[bytes]":
    """Start a shell that sends the run SIGTERM if this process dies in any way. A line of input ends it harmlessly."""
    quiet = subprocess.DEVNULL
    script = f"read line || kill -TERM {pid}"
    return subprocess.Popen(
        script, shell=True, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def visible_gpus() -> list[str]:
    """List the usable GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    from sf_core.models.devices import usable_gpus

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [named.split(",")[gpu.index] if named else str(gpu.index) for gpu in usable_gpus("auto")]


@contextlib.contextmanager
def _confined_to(cpus: Sequence[int]) -> Iterator[None]:
    """Set the CPU affinity temporarily, so that a process started meanwhile inherits it."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
