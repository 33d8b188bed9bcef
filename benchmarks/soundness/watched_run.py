"""A training command whose every process can be found, orphans included, and so told from anybody else's."""

import contextlib
import os
import re
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from sf_core.storage.checkpoints import UnreadableCheckpoint, read_checkpoint

ENDING_SECONDS, CLEARING_SECONDS = 60, 15
TRAIN = (sys.executable, "-m", "sf_core", "train")

Result = TypeVar("Result")


def wait_for(condition: Callable[[], Result], seconds: float) -> Result:
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def roles_in(log: str, runner: int) -> Callable[[int, str], str]:
    """What a process of that id and name does in the run."""
    started = re.findall(r"Started the ([a-z ]+?)(?: \d+)? as process (\d+)", log)
    roles = {int(pid): role for role, pid in started} | {runner: "runner"}
    return lambda pid, name: roles.get(pid, "engine" if name == "vizdoom" else "helper")


class WatchedRun:
    def __init__(self, folder: Path, flags: list[str], program: Sequence[str] = TRAIN) -> None:
        self.run_dir, self._output = folder / "train_dir" / "default_experiment", folder / "output.txt"
        self._mark, self._shared_before = uuid.uuid4().hex, set(Path("/dev/shm").iterdir())
        command, environment = [*program, *flags], os.environ | {"RUN_MARK": self._mark}
        with self._output.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
            )

    @property
    def output(self) -> str:
        return self._output.read_text()

    def frames(self) -> int:
        return max((int(path.stem.split("_")[2]) for path in self.run_dir.glob("checkpoint_p0/*.pth")), default=0)

    def learns_on(self, seconds: float) -> bool:
        before = self.frames()
        return wait_for(lambda: self.frames() > before, seconds)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RUN_MARK") == self._mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def processes_by_role(self) -> dict[str, list[psutil.Process]]:
        role_of, found = roles_in((self.run_dir / "sf_log.txt").read_text(), self.process.pid), defaultdict(list)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found[role_of(process.pid, process.name())].append(process)
        return found

    def own_memory_by_role(self) -> dict[str, float]:
        """MiB of proportional set size, less files: the share of those changes with what else is running."""
        sizes = {}
        for role, processes in self.processes_by_role().items():
            rollups = "".join(Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes)
            sizes[role] = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollups))) / 1024
        return sizes

    def check_the_end(self, statuses: set[int]) -> list[str]:
        """Wait for the run to end, and name all that is wrong with how it did."""
        problems = []
        if not wait_for(lambda: self.process.poll() is not None, ENDING_SECONDS):
            problems.append("hang")
        elif self.process.returncode not in statuses:
            problems.append("wrong exit status")
        if not wait_for(lambda: not self.processes(), CLEARING_SECONDS):
            problems.append("orphan")
        self.cleared_at = time.monotonic()
        self.kill_all()
        new = set(Path("/dev/shm").iterdir()) - self._shared_before  # another run's go by themselves
        if not wait_for(lambda: not any(path.exists() for path in new), CLEARING_SECONDS):
            problems.append("leftover file")
        try:
            for path in self.run_dir.glob("checkpoint_p0/*.pth"):
                read_checkpoint(path)
        except UnreadableCheckpoint:
            problems.append("unloadable run")
        if problems:
            print(f"Status {self.process.returncode}:\n{self.output[-2000:]}")
        return problems

    def kill_all(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
