"""Detecting, dividing and pinning the CPUs that this process may use, and tuning its memory allocator."""

import contextlib
import ctypes
import errno
import math
import os
import platform
import socket
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

CLAIM_NAME = "\0sample-forge/cpu"  # in Linux's abstract namespace, so a lock with no file. Nothing listens on it
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Cpus:
    """The ids of the CPUs that a process may run on, and how many of them it can keep busy."""

    allowed: tuple[int, ...]
    usable: int  # fewer than are allowed under a container's quota

    @classmethod
    def detect(cls) -> "Cpus":
        """Read this process's CPU affinity and its control group's quota."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        return cls(tuple(sorted(allowed)), max(1, math.ceil(min(len(allowed), cgroup_quota()))))

    def part(self, index: int, parts: int) -> "Cpus":
        """Return share `index` of `parts` equal shares. With fewer CPUs than parts, the shares overlap."""
        count = max(1, len(self.allowed) // parts)
        first = index * count % len(self.allowed)
        return Cpus(self.allowed[first : first + count], max(1, self.usable // parts))

    def shares(self, workers: int, reserved: int) -> list[tuple[int, ...]]:
        """Divide the CPUs among workers, leaving the equivalent of `reserved` usable ones to the other processes."""
        skipped = len(self.allowed) * min(reserved, self.usable - 1) // self.usable
        pool = self.allowed[skipped:]
        if workers >= len(pool):
            # More workers than were planned for spread over every CPU, round robin.
            pool = pool if workers == len(pool) else self.allowed[::-1]
            return [(pool[worker % len(pool)],) for worker in range(workers)]
        return [pool[worker * len(pool) // workers : (worker + 1) * len(pool) // workers] for worker in range(workers)]


def control_groups(membership: Path) -> set[Path]:
    """Return this process's control groups and all their ancestors, read from the `membership` file."""
    groups = [Path()]
    with contextlib.suppress(OSError):
        groups += [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()]
    return {ancestor for own in groups for ancestor in (own, *own.parents)}


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Return the tightest CPU quota on our control group or its ancestors, in CPUs. It is infinite if there is none."""
    quota = math.inf
    for group in control_groups(membership):
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / "cpu.cfs_quota_us", root / "cpu" / group / "cpu.cfs_period_us"]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limit, period = map(int, " ".join(file.read_text() for file in files).split())
                quota = min(quota, limit / period if limit > 0 else math.inf)
    return quota


@contextlib.contextmanager
def claiming(cpus: Iterable[int]) -> Iterator[bool]:
    """Try to reserve these CPUs for the block. Yield False if another run has pinned workers to any of them."""
    with contextlib.ExitStack() as claims:
        free = True
        try:
            for cpu in sorted(set(cpus)):
                claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"{CLAIM_NAME}/{cpu}")
        except OSError as error:
            free = error.errno != errno.EADDRINUSE
            claims.close()
        yield free


def pin_to(cpus: Sequence[int]) -> None:
    """Restrict this process to `cpus`. Simulators that it starts inherit this, and so share its cache."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
        wake_without_preempting()


def wake_without_preempting() -> None:
    """Use batch scheduling for this thread and those that it starts, so that waking up preempts no other process.

    A sender that is preempted still holds the lock that the receiver needs.
    """
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def release_freed_memory() -> None:
    """Return freed heap memory to the system, such as what only start-up needed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse.

    Each update frees and allocates the same large tensors, and returning their pages would cost a page fault each.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
