"""What a process and the runner say to each other, over a channel that only the two of them hold."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sf_core.algo.population import Hyperparameters
from sf_core.envs.episodes import Episode
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RankLost, RunError, UsageError
from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.sampling.matchmaker import PlayerResult


@dataclass(frozen=True)
class Heartbeat:
    starting: str | None = None  # how far start-up has come; None once it is over
    seconds: dict[str, float] = field(default_factory=dict)  # where the process's time has gone


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Connected:
    """The socket that came with a `Connect` has arrived."""


@dataclass(frozen=True)
class Probed:
    spec: EnvSpec


@dataclass(frozen=True)
class Sampled:
    steps: int
    episodes: list[Episode]
    policy: int = 0


@dataclass(frozen=True)
class RanksSynced:
    """What all ranks have sampled since their learners last met."""

    sampled: Sampled
    concluded: bool  # whether any has asked to end the run


@dataclass(frozen=True)
class GameResults:
    games: list[list[PlayerResult]]


@dataclass(frozen=True)
class Updated:
    env_steps: int
    stats: dict[str, float]
    to_be_evaluated: bool = False
    policy: int = 0


@dataclass(frozen=True)
class OpponentAdded:
    """A version has joined a policy's pool."""

    policy: int
    env_steps: int
    rating: float


@dataclass(frozen=True)
class WeightsExported:
    recipient: int
    succeeded: bool


@dataclass(frozen=True)
class Evaluated:
    env_steps: int  # that the weights were trained for
    episodes: list[tuple[int, Episode]]  # since the last report, with the game of each
    complete: bool
    policy: int = 0


@dataclass(frozen=True)
class Digested:
    digest: str  # of the final weights


@dataclass(frozen=True)
class Finished:
    seconds: dict[str, float]  # where the process's time went


@dataclass(frozen=True)
class Failed:
    cause: str  # follows "The NAME "
    # recovered: the process has dealt with it. crash, signal: the process is over. final, usage: no restart would help.
    # peers: nor would it, but that is to be expected while all ranks are stopping.
    kind: Literal["recovered", "crash", "signal", "final", "usage", "peers"] = "crash"


def describe_failure(error: BaseException) -> Failed:
    if isinstance(error, UsageError):
        return Failed(str(error), "usage")
    if isinstance(error, RunError):
        return Failed(f"stopped. {error}", "peers" if isinstance(error, RankLost) else "final")
    return Failed("failed:\n" + "".join(traceback.format_exception(error)).rstrip())


FromLearner = Updated | RanksSynced | OpponentAdded | WeightsExported | Digested
Report = Heartbeat | Logged | Connected | Probed | Sampled | GameResults | FromLearner | Evaluated | Finished | Failed
Reporter = Callable[[Report], None]


@dataclass(frozen=True)
class ForLearner:
    policy: int


@dataclass(frozen=True)
class Save(ForLearner):
    kind: Literal["latest", "milestone"]


@dataclass(frozen=True)
class SaveIfBest(ForLearner):
    score: float


@dataclass(frozen=True)
class SetRating(ForLearner):
    rating: float


@dataclass(frozen=True)
class ExportWeights(ForLearner):
    """Leave a checkpoint for another policy to take."""

    recipient: int


@dataclass(frozen=True)
class SetHyperparameters(ForLearner):
    hyperparameters: Hyperparameters
    inherits: bool


@dataclass(frozen=True)
class ShareStats(ForLearner):
    sampled: Sampled


@dataclass(frozen=True)
class RequestStop(ForLearner):
    """End the run on every rank, at the same update."""


@dataclass(frozen=True)
class ShapeRewards:
    policy: int
    scheme: Any


@dataclass(frozen=True)
class CallEnvs:
    method: str
    arguments: CloudpickleWrapper[tuple[Any, ...]]


@dataclass(frozen=True)
class Connect:
    peer: str  # a socket to it comes attached


@dataclass(frozen=True)
class Stop:
    pass


Command = ForLearner | ShapeRewards | CallEnvs | Connect | Stop
