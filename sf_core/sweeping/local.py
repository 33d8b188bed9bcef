"""Running trials side by side on this machine, each on CPUs and a GPU of its own."""

import contextlib
import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from sf_core.processes.cpus import Cpus
from sf_core.sweeping.trial import Trial

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


def run_locally(trials: Sequence[Trial], most: int | None, must_stop: Callable[[], bool]) -> Iterator[Trial]:
    """Run the trials, at most `most` at a time, and yield each as it ends.

    When `must_stop` returns True or the generator is closed, running trials are told to save and are waited for.
    """
    cpus, gpus = Cpus.detect(), [] if all(each.flags.get("device") == "cpu" for each in trials) else visible_gpus()
    lanes = min(len(trials), most or len(gpus) or cpus.usable)
    usable = Cpus(cpus.allowed[: cpus.usable], cpus.usable)  # each run sizes itself by the CPUs that it is given
    log.info("Running %d at a time", lanes)
    waiting, running = deque(trials), dict[int, tuple[Trial, subprocess.Popen[bytes]]]()
    guards: dict[int, subprocess.Popen[bytes]] = {}
    try:
        while (waiting or running) and not must_stop():
            for lane in [lane for lane in range(lanes) if lane not in running][: len(waiting)]:
                gpu = {"CUDA_VISIBLE_DEVICES": gpus[lane % len(gpus)]} if gpus else {}
                with _confined_to(usable.part(lane, lanes).allowed):
                    running[lane] = waiting[0], waiting.popleft().start(os.environ | gpu)
                guards[lane] = _guard(running[lane][1])
            time.sleep(POLL_SECONDS)
            for lane, (trial, process) in list(running.items()):
                if process.poll() is not None and not must_stop():
                    del running[lane]
                    guards.pop(lane).communicate(b"\n")
                    trial.record(process.returncode)
                    yield trial
    finally:
        for _, process in running.values():
            process.terminate()
        for guard in guards.values():
            guard.communicate(b"\n")
        for trial, process in running.values():
            trial.record(process.wait())


def _guard(run: "subprocess.Popen[bytes]") -> "subprocess.Popen[bytes]":
    """Start a shell that sends the run SIGTERM if this process dies in any way. A line of input ends it harmlessly."""
    quiet = subprocess.DEVNULL
    script = f"read line || kill -TERM {run.pid}"
    return subprocess.Popen(
        script, shell=True, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def visible_gpus() -> list[str]:
    """List the usable GPUs, as CUDA_VISIBLE_DEVICES would name them."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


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
