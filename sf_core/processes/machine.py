"""What this process has of the machine: its CPUs, memory, file descriptors and rank. This imports no PyTorch."""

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

import psutil

from sf_core.errors import UsageError
from sf_core.process_state import shared_between_threads

CLAIM_NAME = "\0sample-forge/cpu"  # A name in Linux's abstract namespace is a lock with no file. Nothing listens on it.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3  # Both come from glibc's malloc.h.

BASE_DESCRIPTORS = 40
DESCRIPTORS_PER_PROCESS = 8  # Both count the runner's, since it holds the most.
MOST_DESCRIPTORS = 65_536  # Some programs loop over every possible descriptor.

LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Cpus:
    """The ids of the CPUs that a process may run on, and how many of them it can keep busy."""

    allowed: tuple[int, ...]
    usable: int  # A container's quota makes this fewer than are allowed.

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
    return {ancestor for group in groups for ancestor in (group, *group.parents)}


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Return the tightest CPU quota on our control group or its ancestors, in CPUs. It is infinite if there is none."""
    quota = math.inf
    for group in control_groups(membership):
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / "cpu.cfs_quota_us", root / "cpu" / group / "cpu.cfs_period_us"]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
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
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # This is the most that it accepts.
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def allow_most_descriptors() -> float:
    """Raise the soft limit on open files towards the hard one, and return it."""
    try:
        import resource
    except ImportError:
        return math.inf
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY:
        return math.inf
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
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
        with contextlib.suppress(ValueError):  # The caller has lowered the hard limit meanwhile.
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def require_descriptors(processes: int) -> None:
    """Raise the limit on open files, and raise UsageError if it is still too low for this many processes."""
    needed = BASE_DESCRIPTORS + DESCRIPTORS_PER_PROCESS * processes
    allowed = allow_most_descriptors()
    if needed > allowed:
        raise UsageError(
            f"This run needs at least {needed} open files, and the hard limit is {allowed}. "
            "Raise it (ulimit -n, or Docker's --ulimit nofile), or lower --num_workers."
        )


def free_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Return the bytes of free memory and swap, or the tightest limit of a control group if that is less."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    for group in control_groups(membership):
        for file in (root / group / "memory.max", root / "memory" / group / "memory.limit_in_bytes"):
            # The file may be missing, or say "max".
            with contextlib.suppress(OSError, ValueError):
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


@dataclass(frozen=True)
class Rank:
    """One trainer's place in a distributed run. The defaults describe a run with a single rank."""

    index: int = 0
    size: int = 1
    local_index: int = 0  # This counts among the ranks of this host.
    local_size: int = 1  # It is too low where the launcher does not say.
    address: tuple[str, int] = ("", 0)  # The ranks meet at the store with this address.
    hosts_store: bool = False
    may_restart: bool = False

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone reads and writes the run folder."""
        return self.index == 0

    @classmethod
    def detect(cls) -> "Rank":
        """Read the rank from torchrun's environment variables, if they are set."""
        if not all(name in os.environ for name in LAUNCH_VARIABLES):
            return cls()
        index = _number("RANK")
        size = _number("WORLD_SIZE")
        local_index = _number("LOCAL_RANK")
        local_size = _number("LOCAL_WORLD_SIZE", 1)
        if not 0 <= index < size:
            raise UsageError(f"RANK is {index} and WORLD_SIZE is {size}. Unset them, or start this with torchrun.")
        return cls(
            index,
            size,
            local_index,
            local_size,
            (os.environ["MASTER_ADDR"], _number("MASTER_PORT")),
            hosts_store=index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            # Nodes that come and go restart the others, whatever --max-restarts is.
            may_restart=_number("TORCHELASTIC_MAX_RESTARTS") > 0 or size > local_size,
        )


def _number(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise UsageError(f"{name} is not a number. Unset it, or start this with torchrun.") from None
