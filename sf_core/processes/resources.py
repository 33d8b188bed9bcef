"""Checks that the machine and its container have the memory and file descriptors that a run needs."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

from sf_core.errors import UsageError
from sf_core.process_state import shared_between_threads
from sf_core.processes.cpus import control_groups

BASE_DESCRIPTORS, DESCRIPTORS_PER_PROCESS = 40, 8  # in the runner, which holds the most
MOST_DESCRIPTORS = 65_536  # some programs loop over every possible one


def allow_most_descriptors() -> float:
    """Raise the soft limit on open files towards the hard one, and return it."""
    try:
        import resource
    except ImportError:
        return math.inf
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY:
        return math.inf
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@shared_between_threads
def restoring_descriptor_limit() -> Iterator[None]:
    """Restore the limit on open files on exit."""
    try:
        import resource
    except ImportError:
        yield
    else:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        yield
        with contextlib.suppress(ValueError):  # the caller has lowered the hard limit meanwhile
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def require_descriptors(processes: int) -> None:
    """Raise the limit on open files, and raise UsageError if it is still too low for this many processes."""
    needed, allowed = BASE_DESCRIPTORS + DESCRIPTORS_PER_PROCESS * processes, allow_most_descriptors()
    if needed > allowed:
        raise UsageError(
            f"This run needs at least {needed} open files, and the hard limit is {allowed}. "
            "Raise it (ulimit -n, or Docker's --ulimit nofile), or lower --num_workers."
        )


def free_memory(
    root: Path = Path("/sys/fs/cgroup"),
    membership: Path = Path("/proc/self/cgroup"),
    meminfo: Path = Path("/proc/meminfo"),
) -> float:
    """Return the bytes of free memory and swap, or the tightest limit of a control group if that is less."""
    free = math.inf
    with contextlib.suppress(OSError):
        sizes = re.findall(r"^(?:MemAvailable|SwapFree): +(\d+) kB", meminfo.read_text(), re.MULTILINE)
        free = 1024 * sum(map(int, sizes)) or math.inf
    for group in control_groups(membership):
        for file in (root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                free = min(free, int(file.read_text()))
    return free


def free_address_space() -> float:
    """Return the bytes that this process may still map under `ulimit -v`."""
    with contextlib.suppress(ImportError, OSError):
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            return max(0, limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize())
    return math.inf


def require_memory(needed: int) -> None:
    """Raise UsageError if `needed` bytes of rollout buffers do not fit in free memory."""
    for free, what in ((free_memory(), "of memory is free"), (free_address_space(), "is left under ulimit -v")):
        if needed > free:
            raise UsageError(
                f"The trajectories need {needed / 2**20:,.0f} MiB of shared memory, and {free / 2**20:,.0f} MiB "
                f"{what}. Lower --num_envs_per_worker, --rollout or --batch_size, or make the observations smaller."
            )
