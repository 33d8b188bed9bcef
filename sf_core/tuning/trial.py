"""One run of a sweep or a search: its command, its code, and the record of whether it has finished."""

import contextlib
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sf_core.envs.registry import is_label
from sf_core.errors import UsageError
from sf_core.files import writing_errors
from sf_core.processes.cloudpickled import CloudpickleWrapper, SentRegistry
from sf_core.storage.folder import read_settings_file, write_settings_file

# The search path comes first, because unpickling may import the user's modules.
RECEIVER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
registry, code = pickle.load(sys.stdin.buffer)
registry.register()
sys.argv += pickle.load(sys.stdin.buffer)
import sf_core
sys.exit(sf_core.main(**code.value))
"""

BUDGETS = frozenset({"train_for_env_steps", "train_for_seconds"})
LONGEST_ARGUMENT = 30_000  # The system limits arguments, so longer ones follow the code on standard input.


def packed(code: Mapping[str, Any]) -> bytes:
    """Return what `RECEIVER` reads: the keywords of `sf_core.main`, and the env ids that are registered here."""
    return pickle.dumps(sys.path) + pickle.dumps((SentRegistry(), CloudpickleWrapper(dict(code), "Your code")))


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

    def start(self, environment: Mapping[str, str] | None = None) -> "subprocess.Popen[bytes]":
        """Start the training process, and record the trial as running."""
        self.record(None)
        arguments = list(self._arguments())
        too_long = [] if self.script else [each for each in arguments if len(each) > LONGEST_ARGUMENT]
        command = [sys.executable, *(["-m", self.script] if self.script else ["-c", RECEIVER, "train"])]
        command += [each for each in arguments if each not in too_long]
        if self.output.is_symlink():
            self.output.unlink()
        with (
            writing_errors(self.folder, "Choose another --train_dir."),
            self.output.open("ab") as file,
            tempfile.TemporaryFile() as code,
        ):
            code.write(self.code + pickle.dumps(too_long))
            code.seek(0)
            return subprocess.Popen(command, stdin=code, stdout=file, stderr=file, env=environment)

    def _arguments(self) -> Iterator[str]:
        for name, value in self.flags.items():
            if name in ("env", "eval_env") and is_label(value):  # It comes as code.
                continue
            if isinstance(value, list):
                yield from (f"--{name}", *map(str, value))
            else:
                yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
