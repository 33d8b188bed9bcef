"""The reports and commands of the rollout workers and the learner."""

from dataclasses import dataclass
from typing import Any, Literal

from sf_core.envs.episodes import Episode
from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.processes.messages import Command, Report
from sf_core.sampling.episode_order import RolloutEpisodes
from sf_core.sampling.matchmaker import PlayerResult


@dataclass(frozen=True)
class Sampled(Report):
    """Steps that a policy has taken, and episodes that now count towards its scores."""

    steps: int
    episodes: list[Episode]
    policy: int = 0


@dataclass(frozen=True)
class Filled(Report):
    """A rollout worker has filled a buffer, with this many steps of a policy."""

    policy: int
    buffer: int
    steps: int
    episodes: RolloutEpisodes


@dataclass(frozen=True)
class GameResults(Report):
    """Games of several agents have ended."""

    games: list[list[PlayerResult]]


@dataclass(frozen=True)
class Updated(Report):
    """A learner has learned from a batch."""

    env_steps: int
    stats: dict[str, float]
    policy: int = 0
    buffers: tuple[int, ...] = ()  # that it has taken since its last report, in order


@dataclass(frozen=True)
class Digested(Report):
    """A hash of the learner's final weights, by which runs and ranks can be compared."""

    digest: str


@dataclass(frozen=True)
class ForLearner(Command):
    """A command for the learner of one policy."""

    policy: int


@dataclass(frozen=True)
class Save(ForLearner):
    """Write a checkpoint."""

    kind: Literal["latest", "milestone"]


@dataclass(frozen=True)
class SaveIfBest(ForLearner):
    """Write a checkpoint if this score is the best so far."""

    score: float


@dataclass(frozen=True)
class ShapeRewards(Command):
    """Set the reward shaping of every agent that a policy plays."""

    policy: int
    scheme: Any


@dataclass(frozen=True)
class CallEnvs(Command):
    """Call a method of every training env."""

    method: str
    arguments: CloudpickleWrapper[tuple[Any, ...]]
