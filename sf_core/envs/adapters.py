"""The interface that gives every kind of env one form, and the adapter for a single env.

An adapter writes into a batch's arrays, and resets its env automatically.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.arrays import Array, Device, to_numpy, zeros
from sf_core.envs.calls import EnvCalls
from sf_core.envs.infos import LIFE_LOST, TIME_LIMIT_KEYS, Episode, Info, episode_record, first_of
from sf_core.envs.observations import PLAIN_KEY, Arrays, ObservationField
from sf_core.envs.spaces import MASK_KEY
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault

FinishedEpisodes = list[tuple[int, Episode]]  # (batch index, episode) of each episode that ended


class Outcome(NamedTuple):
    """What became of the episodes in one step."""

    finished: FinishedEpisodes
    lost: Sequence[int]  # The episodes at these batch indices must not be learned from.


def as_reward(value: Any) -> float:
    """Convert a number, or a one-element array or tensor, to a float."""
    if isinstance(value, float | int | np.floating):
        return float(value)
    try:
        if not isinstance(value, str | bytes):
            return float(np.asarray(to_numpy(value)).item())
    except (TypeError, ValueError):
        pass
    raise EnvFault(f"The env's step gives {value!r:.60} as reward. Return a float.")


@dataclass(frozen=True)
class StepOutputs:
    """The arrays that an env step writes to, each [agents, ...].

    In training they are views of a rollout buffer, so nothing is copied twice.
    """

    obs: Arrays  # The agent acts on these next. After an episode's end, they begin the next episode.
    final_obs: Arrays  # These are written only where an episode was truncated.
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array  # It is false for a step that must not be learned from.
    idle: Array  # It is true for an agent that does not act in the next step.

    @classmethod
    def allocate(cls, spec: EnvSpec, width: int, device: Device = None) -> "StepOutputs":
        obs, final_obs = (spec.allocate(width, device=device) for _ in range(2))
        return cls(obs, final_obs, zeros((width,), np.float32, device), *zeros((4, width), bool, device))


def batch_size_of(env: Any) -> int | None:
    """Return the number of agents in a vector or batched env, or None for a single env."""
    for holder in (env, getattr(env, "unwrapped", env)):
        if hasattr(holder, "num_envs") and (
            hasattr(holder, "single_observation_space") or getattr(holder, "num_envs") > 1  # noqa: B009
        ):
            return int(holder.num_envs)
    is_multiagent = getattr(getattr(env, "unwrapped", env), "is_multiagent", True)
    return agents if is_multiagent and (agents := agent_count(env) or 0) > 1 else None


def agent_count(env: Any) -> int | None:
    """Return `num_agents` of a Sample Factory env, multi-agent or batched, or None if the env has none."""
    counts = (getattr(holder, "num_agents", None) for holder in (env, getattr(env, "unwrapped", env)))
    return next((int(count) for count in counts if isinstance(count, int | np.integer)), None)


def holder_of(method: str, env: Any) -> Any:
    """Return the outermost wrapper that has the method, or else the innermost env."""
    while not hasattr(env, method) and hasattr(env, "env"):
        env = env.env
    return env


class UnexpectedMask(EnvFault):
    """An env gives an action mask, and its spec has no place for one."""


def refuse_unexpected_mask(spec: EnvSpec, info: Info) -> None:
    if info[MASK_KEY] is not None and not spec.masks and spec.actions.choices:
        raise UnexpectedMask("The env gives an action_mask now, but gave none at first. Put one in reset's info too.")


class Adapter(ABC):
    """Steps one env and writes its results to the batch indices `indices`."""

    game_over = False  # It is true if the last step ended a multi-agent game.
    resets_itself = True  # If not, a single env waits for `reset` once its episode has ended.
    diverged: Sequence[int] = ()  # The last step lost the episodes of these copies, and the env goes on.

    def __init__(self, env: Any, spec: EnvSpec, first_index: int, device: Device = None) -> None:
        self.env = env
        self._calls = EnvCalls(env, spec.mask_in_info, device)
        self._spec = spec
        self._first_index = first_index
        self.indices = slice(first_index, first_index + spec.num_agents)

    @abstractmethod
    def reset(self, seed: int, into: StepOutputs) -> None:
        """Reset the env and write its first observations to `into`."""

    @abstractmethod
    def step(self, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        """Step the env, write the results to `out`, and append the episodes that ended to `finished`.

        The caller has cleared `out`: every row is valid, and none is terminated or truncated.
        """

    @abstractmethod
    def forget_scores(self) -> None:
        """Do not report the episodes now in progress when they end."""

    def catch_up(self) -> Iterator[Outcome]:
        """Yield the outcome of each step on a device since the last call. Such a step reports none itself."""
        yield from ()

    def take_log(self) -> dict[str, float]:
        """Return the means of what the env has logged since the last call."""
        return {}

    def call(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Call a method of the env, looking through its wrappers."""
        env = holder_of(method, self.env)
        if hasattr(env, method) or not hasattr(env, "call"):
            getattr(env, method)(*arguments)
        else:
            env.call(method, *arguments)  # A vector env forwards the call to its sub-envs.


class SingleEnv(Adapter):
    """The adapter for a Gymnasium env with one agent."""

    def __init__(self, env: Any, spec: EnvSpec, first_index: int) -> None:
        super().__init__(env, spec, first_index)
        field = spec.observations.fields[0]
        is_plain = type(field) is ObservationField and not field.path and not spec.masks
        self._plain_shape = field.shape if is_plain and field.shape == field.space.shape else None

    def reset(self, seed: int, into: StepOutputs) -> None:
        self._score = 0.0
        self._steps = 0
        self._scored = True
        self._write(self._spec.read(*self._calls.first_reset(seed)), into.obs)

    def step(self, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        observation, reward, terminated, truncated, info = self._calls.step(action)
        index = self._first_index
        reward = reward if type(reward) is float else as_reward(reward)
        out.rewards[index] = reward
        self._score += reward
        self._steps += 1
        if MASK_KEY in info:
            refuse_unexpected_mask(self._spec, info)
        if terminated and first_of(TIME_LIMIT_KEYS, info):
            terminated = False
            truncated = True
        if terminated or info.get(LIFE_LOST):
            out.terminated[index] = True
        elif truncated:
            out.truncated[index] = True
            self._write(self._spec.read(observation, info, acts=False), out.final_obs)
        if terminated or truncated:
            if self._scored:
                finished.append((index, episode_record(self._score, self._steps * self._spec.frameskip, info)))
            if not self.resets_itself:
                return
            self._score = 0.0
            self._steps = 0
            self._scored = True
            observation, info = self._calls.reset()
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            out.obs[PLAIN_KEY][index] = observation  # This vector needs no conversion, so the calls are spared.
        else:
            self._write(self._spec.read(observation, info), out.obs)

    def forget_scores(self) -> None:
        self._scored = self._steps == 0

    def _write(self, inputs: Arrays, into: Arrays) -> None:
        for key, value in inputs.items():
            into[key][self._first_index] = value
