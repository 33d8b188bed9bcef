"""One run of a sweep or a search: its command, its code, and the record of whether it has finished."""

import contextlib
import gc
import io
import json
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from sf_core.envs.registry import is_label
from sf_core.errors import UsageError
from sf_core.files import writing_errors
from sf_core.processes.cloudpickled import CloudpickleWrapper, SentRegistry
from sf_core.processes.fork_server import WITH_RUNNER
from sf_core.processes.spawning import Process, Start, fork_server, lend_server, start_process
from sf_core.stopping import STOP_SIGNALS
from sf_core.storage.folder import read_settings_file, write_settings_file

# The search path comes first, because unpickling may import the user's modules.
RECEIVER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from sf_core.tuning.trial import run_packed
sys.exit(run_packed(sys.stdin.buffer))
"""

BUDGETS = frozenset({"train_for_env_steps", "train_for_seconds"})


def packed(code: Mapping[str, Any]) -> bytes:
    """Return what `RECEIVER` reads: the keywords of `sf_core.main`, and the env ids that are registered here."""
    return pickle.dumps(sys.path) + pickle.dumps((SentRegistry(), CloudpickleWrapper(dict(code), "Your code")))


def run_packed(stream: BinaryIO) -> int:
    """Train with what follows the search path in `packed`, and the arguments after that. Return the exit status.

    If the user's code has run here, it exits in the usual way instead, since that may have left files to flush.
    """
    registry, code = pickle.load(stream)
    registry.register()
    sys.argv[1:] = ["train", *pickle.load(stream)]
    status = pkgutil.resolve_name("sf_core:main")(**code.value)  # The command line is in a higher layer than this.
    is_serial = "--serial_mode=True" in sys.argv
    passed = {keyword for keyword, value in code.value.items() if callable(value)}
    if is_serial or passed - {"env", "eval_env"}:  # Otherwise envs run in other processes, and it only slows the exit.
        gc.unfreeze()  # Nothing that the fork server's frozen objects refer to would be closed at the exit.
    if is_serial or passed:
        sys.exit(status)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    return status


def _run_forked(link: socket.socket, server: int, work: bytes) -> int:
    from sf_core.envs.seeds import seed_global_generators, seed_or_random

    seed_global_generators(seed_or_random(None))  # A callback would otherwise draw the same numbers in every run.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # The fork server blocks them.
    sys.path[:] = pickle.load(stream := io.BytesIO(work))
    with fork_server(borrowed=server):
        return run_packed(stream)


@dataclass(frozen=True)
class Trial:
    """One training run. `script` is the module that trains it, or None for `sample-forge train` with `code`."""

    name: str
    flags: dict[str, Any]  # These are as JSON holds them.
    script: str | None
    code: bytes = field(repr=False)  # This comes from `packed`.

    @property
    def folder(self) -> Path:
        return Path(self.flags["train_dir"], self.flags["experiment"])

    @property
    def output(self) -> Path:
        """The file that gets the run's stdout and stderr."""
        return self.folder / "sweep_output.txt"

    @property
    def finished(self) -> bool:
        """Whether it has ended successfully with the same budget. With a larger budget, it trains further."""
        record = self.recorded()
        same = all(record.get("flags", {}).get(name) == self.flags.get(name) for name in BUDGETS)
        return same and record.get("status") == 0

    @property
    def last_words(self) -> str:
        """The last line of its output, which says why if it has failed."""
        with contextlib.suppress(OSError, IndexError):
            return self.output.read_text(errors="replace").strip().splitlines()[-1].removeprefix("Error: ")
        return "It printed nothing."

    def recorded(self) -> dict[str, Any]:
        """Read the flags and exit status from sweep.json. The result is empty if that is missing or malformed."""
        with contextlib.suppress(UsageError):
            record = read_settings_file(self.folder / "sweep.json", json.loads)
            if isinstance(record, dict) and isinstance(record.get("flags"), dict):
                return record
        return {}

    def record(self, status: int | None) -> None:
        """Write the flags and the exit status, which is None while it runs, to sweep.json."""
        write_settings_file(self.folder / "sweep.json", {"flags": self.flags, "status": status})

    def start(self, variables: Mapping[str, str] | None = None) -> "subprocess.Popen[bytes]":
        """Start the run as a new program, with further environment `variables`, and record the trial as running."""
        arguments = ["-m", self.script, *self._arguments()] if self.script else ["-c", RECEIVER]
        environment = {**os.environ, **(variables or {})}
        with self._starting() as output, tempfile.TemporaryFile() as work:
            work.write(self._work())
            work.seek(0)
            command = [sys.executable, *arguments]
            return subprocess.Popen(command, stdin=work, stdout=output, stderr=output, env=environment)

    def fork(self, variables: Mapping[str, str]) -> Process:
        """Do the same for a run without a script, as a child of the fork server, which has imported all it needs."""
        with self._starting() as output:
            how = Start(WITH_RUNNER, variables, output.fileno())
            return start_process(f"run {self.name}", _run_forked, lend_server(), self._work(), how=how)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[BinaryIO]:
        """Record the trial as running, and open the file for its output."""
        self.record(None)
        if self.output.is_symlink():
            self.output.unlink()
        with writing_errors(self.folder, "Choose another --train_dir."), self.output.open("ab") as file:
            yield file

    def _work(self) -> bytes:
        return self.code + pickle.dumps(list(self._arguments()))

    def _arguments(self) -> Iterator[str]:
        for name, value in self.flags.items():
            if name in ("env", "eval_env") and is_label(value):  # It comes as code.
                continue
            if isinstance(value, list):
                yield from (f"--{name}", *map(str, value))
            else:
                yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
