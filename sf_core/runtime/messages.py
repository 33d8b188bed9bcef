"""What a process and the runner say to each other, over a channel that only the two of them hold."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sf_core.envs.episodes import Episode
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.runtime.portable import Portable


@dataclass(frozen=True)
class Heartbeat:
    starting: str | None = None  # how far start-up has come; None once it is over
    seconds: dict[str, float] = field(default_factory=dict)  # where the process's time has gone


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Probed:
    spec: EnvSpec


@dataclass(frozen=True)
class Sampled:
    steps: int
    episodes: list[Episode]


@dataclass(frozen=True)
class Updated:
    env_steps: int
    stats: dict[str, float]
    to_be_evaluated: bool = False


@dataclass(frozen=True)
class Evaluated:
    env_steps: int  # that the weights were trained for
    episodes: list[tuple[int, Episode]]  # since the last report, with the slot of each
    complete: bool


@dataclass(frozen=True)
class Finished:
    seconds: dict[str, float]  # where the process's time went


@dataclass(frozen=True)
class Failed:
    cause: str  # follows "The NAME "
    # mended: the process has dealt with it. crash, signal: the process is over. final, usage: no restart would help.
    kind: Literal["mended", "crash", "signal", "final", "usage"] = "crash"


def describe_failure(error: BaseException) -> Failed:
    if isinstance(error, UsageError):
        return Failed(str(error), "usage")
    if isinstance(error, RunError):
        return Failed(f"stopped. {error}", "final")
    return Failed("failed:\n" + "".join(traceback.format_exception(error)).rstrip())


Report = Heartbeat | Logged | Probed | Sampled | Updated | Evaluated | Finished | Failed
Reporter = Callable[[Report], None]


@dataclass(frozen=True)
class Save:
    kind: Literal["latest", "milestone"]


@dataclass(frozen=True)
class SaveIfBest:
    score: float


@dataclass(frozen=True)
class CallEnvs:
    method: str
    arguments: Portable[tuple[Any, ...]]


@dataclass(frozen=True)
class Connect:
    peer: str  # a socket to it comes attached


@dataclass(frozen=True)
class Stop:
    pass


Command = Save | SaveIfBest | CallEnvs | Connect | Stop
