"""What identifies a process, and the messages between it and the runner, over a socket that only they hold."""

import enum
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from sf_core.errors import RankLost, RunError, SimulatorLost, UsageError, describe_shortage, is_cuda_error
from sf_core.processes.cloudpickled import SentException


class Role(enum.StrEnum):
    """What a process does. The values are the names that the log shows."""

    LEARNER = "learner"
    ROLLOUT = "rollout worker"
    INFERENCE = "inference worker"
    EVALUATOR = "evaluator"
    ENV_PROBE = "env probe"
    TRAINER = "trainer"  # In serial mode, this is every worker.


@dataclass(frozen=True)
class ProcessId:
    """A role, and an index among the processes of that role unless it has only one."""

    role: Role
    index: int | None = None

    def __str__(self) -> str:
        return str(self.role) if self.index is None else f"{self.role} {self.index}"


def learner_id(policy: int, policies: int) -> ProcessId:
    return ProcessId(Role.LEARNER, policy if policies > 1 else None)


class Report:
    """A message from a process to the runner."""


class Command:
    """A message from the runner to a process."""


Reporter = Callable[[Report], None]


@dataclass(frozen=True)
class Heartbeat(Report):
    """The process is alive."""

    starting: str | None = None  # It says how far start-up has come, and is None once that is over.
    seconds: dict[str, float] = field(default_factory=dict)  # It says where the process's time has gone.


@dataclass(frozen=True)
class Logged(Report):
    """A line for the run's log."""

    level: int
    text: str


@dataclass(frozen=True)
class Connected(Report):
    """The socket that came with a `Connect` has arrived."""


@dataclass(frozen=True)
class Finished(Report):
    """The process has stopped in good order."""

    seconds: dict[str, float]  # It says where the process's time went.


@dataclass(frozen=True)
class Failed(Report):
    """A fault. Its kind is one of these:

    - recovered: the process has dealt with it, and goes on.
    - crash: the process died or hung, or lost its GPU or its simulator.
    - signal: it was told to stop by someone other than the runner.
    - error: its code, or the user's, raised an exception.
    - usage, final: it raised `UsageError` or `RunError`, which no restart would cure.
    - rank_lost: another rank is gone, which is to be expected while all are stopping.
    """

    cause: str  # It follows "The NAME ".
    kind: Literal["recovered", "crash", "signal", "error", "usage", "final", "rank_lost"] = "crash"
    exception: SentException = field(default=SentException(None), compare=False)


def describe_failure(error: BaseException) -> Failed:
    if isinstance(error, UsageError):
        return Failed(str(error), "usage")
    if isinstance(error, RunError):
        return Failed(f"stopped. {error}", "rank_lost" if isinstance(error, RankLost) else "final")
    if isinstance(error, SimulatorLost):
        return Failed(f"lost {error}", "crash", SentException(error.__cause__))
    if shortage := describe_shortage(error):
        return Failed(f"stopped. {shortage}", "final", SentException(error))
    cause = "failed:\n" + "".join(traceback.format_exception(error)).rstrip()
    return Failed(cause, "crash" if is_cuda_error(error) else "error", SentException(error))


@dataclass(frozen=True)
class Connect(Command):
    """Use the attached socket for signals to and from `peer`."""

    peer: str


@dataclass(frozen=True)
class Stop(Command):
    """Save what must be kept, and exit."""
