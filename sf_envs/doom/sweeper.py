"""A script that cleans up after its parent process's Doom engines, however the parent ends.

An engine outlives a killed parent, and while it starts, its shared memory has names that nothing else would remove.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
ID_LENGTH = 10  # An engine's random id ends the name of each of its files.
STARTING = "starting"  # This file exists while an engine starts, and lists the shared files from before.


def shared_files() -> set[Path]:
    return set(SHARED_MEMORY.glob("ViZDoom*"))


def sweep(scratch: Path) -> None:
    """Kill the engines, and delete their leftover shared memory and `scratch`.

    `scratch` is the working directory of the parent's engines, and of nothing else.
    """
    deadline = time.monotonic() + 5
    while (engines := working_in(scratch)) and time.monotonic() < deadline:
        for pid in engines:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    if (scratch / STARTING).exists():
        new = shared_files() - set(map(Path, (scratch / STARTING).read_text().split()))
        time.sleep(0.1)  # Another process's new files are mapped by now, and ours no longer are.
        mapped = "".join(_memory_maps())
        for file in new:
            with contextlib.suppress(OSError):
                if file.stat().st_uid == os.getuid() and file.name[-ID_LENGTH:] not in mapped:
                    file.unlink()
    shutil.rmtree(scratch, ignore_errors=True)


def working_in(folder: Path) -> dict[int, list[str]]:
    """Return the command line of each process whose working directory is `folder`, by process id."""
    import psutil  # It is imported only now, since a sweeper waits for as long as the run lasts.

    found = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).cwd() == str(folder):
                found[pid] = process.cmdline()
    return found


def _memory_maps() -> Iterator[str]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield (process / "maps").read_text(errors="replace")


if __name__ == "__main__":
    sys.stdin.read()  # This returns when the parent closes it, or dies.
    sys.path[:] = sys.argv[2:]
    sweep(Path(sys.argv[1]))
