"""What the runner and the workers send each other: the model's factory, reports and commands.

What a callback has set on the envs is also stored, so that a resume can set it again. A checkpoint maps each method's
name to its latest arguments as JSON, or to None if they are not plain values.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sf_core.config import keywords
from sf_core.config.sections import ModelConfig
from sf_core.envs.infos import Episode
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.files import MOST_PICKLE_BYTES
from sf_core.learning.algorithm import UpdateStats
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.cores import RecurrentCore
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU
from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.processes.messages import Command, Report
from sf_core.sampling.episode_order import RolloutEpisodes
from sf_core.sampling.matchmaker import PlayerResult
from sf_core.settings.trust import may_hold_a_path

SHAPING = "set_reward_shaping for the policy"
MOST_BYTES = MOST_PICKLE_BYTES // 8  # This limits one call.


@dataclass(frozen=True)
class ModelFactory:
    """All that is needed to build a model. It is sent to processes in place of the model itself."""

    spec: EnvSpec
    config: ModelConfig
    custom: CloudpickleWrapper[CustomParts]
    device: torch.device = CPU
    precision: torch.dtype = torch.float32
    fused_rnn: bool = True
    tf32: bool = False

    def build(self) -> ActorCritic:
        """Build a model on the CPU, to be moved to `device` by its user."""
        model = ActorCritic(self.spec, self.config, self.precision, self.custom.value)
        for core in model.modules():
            if isinstance(core, RecurrentCore):
                core.fused = self.fused_rnn
        return model

    @functools.cached_property
    def template(self) -> ActorCritic:
        """The runner's one copy, for its shapes alone."""
        return self.build().to("meta")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "template"}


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
    env_log: dict[str, float]  # These are the means of what the envs logged meanwhile.


@dataclass(frozen=True)
class GameResults(Report):
    """Games of several agents have ended."""

    games: list[list[PlayerResult]]


@dataclass(frozen=True)
class Updated(Report):
    """A learner has learned from a batch."""

    env_steps: int
    stats: UpdateStats
    policy: int = 0
    buffers: tuple[int, ...] = ()  # It has taken these since its last report, in order.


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
class StoreEnvCall(ForLearner):
    """Have later checkpoints store this call of the envs, in its `stored_form`."""

    name: str
    arguments: str | None


@dataclass(frozen=True)
class ShapeRewards(Command):
    """Set the reward shaping of every agent that a policy plays."""

    policy: int
    scheme: Any
    number: int = 0  # The runner counts the calls that it sends.


@dataclass(frozen=True)
class CallEnvs(Command):
    """Call a method of every training env."""

    method: str
    arguments: CloudpickleWrapper[tuple[Any, ...]]
    number: int = 0


EnvCall = CallEnvs | ShapeRewards


@dataclass(frozen=True)
class EnvCallMade(Report):
    """A rollout worker's envs have accepted the call of this number, so a checkpoint may store it."""

    number: int


def stored_form(call: EnvCall) -> tuple[str, str | None]:
    """Return a call's name and arguments, as a checkpoint holds them."""
    name, arguments = (
        (call.method, list(call.arguments.value)) if isinstance(call, CallEnvs) else (SHAPING, [call.scheme])
    )
    try:
        text = json.dumps(keywords.encode(arguments))
    except (UsageError, RecursionError):
        return name, None
    return name, text if len(text) <= MOST_BYTES else None


def restored_calls(stored: Mapping[str, Any], policy: int, is_own: bool) -> list[EnvCall]:
    """Rebuild a policy's stored calls. Those of another user's run may not name a private method or a file."""
    calls: list[EnvCall] = []
    for name, text in stored.items():
        if text is None:
            continue
        try:
            encoded = json.loads(text)
            arguments = tuple(keywords.decode(encoded))
            is_plain = not (name.startswith("_") or may_hold_a_path(encoded))
            wrapped = CloudpickleWrapper(arguments, f"An argument of {name}")
            calls.append(ShapeRewards(policy, *arguments) if name == SHAPING else CallEnvs(name, wrapped))
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise UsageError(
                "The checkpoint's calls of the envs are malformed. Start from it with --warm_start."
            ) from None
        if not (is_own or is_plain):
            raise UsageError(
                f"This run is from elsewhere, and would call its envs' {name!r:.60} with {text:.100}. "
                "Start a new run from its weights with --warm_start."
            )
    return calls
