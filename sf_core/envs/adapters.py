"""Adapters that give single and vector envs one interface: write into a batch's arrays, and reset automatically."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from sf_core.envs.infos import (
    FINAL_OBSERVATION_KEYS,
    INFO_KEYS,
    LIFE_LOST,
    REPORTED_KEYS,
    TIME_LIMIT_KEYS,
    Episode,
    Info,
    episode_record,
    first_of,
    gathered,
    info_of,
    only,
    to_numpy,
)
from sf_core.envs.observations import PLAIN_KEY, Arrays, ObservationField
from sf_core.envs.spaces import MASK_KEY, map_leaves
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import layers_of
from sf_core.errors import EnvFault

log = logging.getLogger(__name__)


MASK_METHOD = "action_masks"

MOST_REPEATED_ENDS = 20  # A copy that ends on this many consecutive steps is taken not to reset itself.

FinishedEpisodes = list[tuple[int, Episode]]  # (batch index, episode) of each episode that ended


class NumpyCalls:
    """An env's `reset` and `step`, in NumPy. An env that returns tensors gets actions as tensors on their device."""

    def __init__(self, env: Any, asks_for_masks: bool = False) -> None:
        self._env = _MasksInInfo(env, ask) if asks_for_masks and (ask := _mask_method(env)) else env
        self.step: Callable[[Any], Any] = self._env.step
        self._device: torch.device | None = None

    def first_reset(self, seed: int) -> Any:
        """Reset with a seed, and detect whether the env uses tensors."""
        result = self._env.reset(seed=seed)
        map_leaves(self._note_device, result[0] if isinstance(result, tuple) else result)
        return self._to_numpy(result)

    def reset(self, **arguments: Any) -> Any:
        return self._to_numpy(self._env.reset(**arguments))

    def _note_device(self, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            self._device = leaf.device
            self.step = self._step_with_tensors

    def _as_tensor(self, leaf: Any) -> Any:
        return torch.as_tensor(leaf, device=self._device) if isinstance(leaf, np.ndarray | np.generic) else leaf

    def _step_with_tensors(self, action: Any) -> Any:
        return self._to_numpy(self._env.step(map_leaves(self._as_tensor, action)))

    def _to_numpy(self, result: Any) -> Any:
        if self._device is None or not isinstance(result, tuple):
            return result
        *values, info = result
        if isinstance(info, Mapping):  # The rest of it may be large, and on a GPU.
            info = only(INFO_KEYS, info)
        return to_numpy((*values, info))


class _MasksInInfo:
    """An env's `reset` and `step`, with the result of its `action_masks()` as the info's mask, if that has none."""

    def __init__(self, env: Any, ask: Callable[[], Any]) -> None:
        self._env = env
        self._ask = ask

    def reset(self, **arguments: Any) -> Any:
        return self._with_mask(self._env.reset(**arguments))

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        # An episode that has ended may have no mask.
        has_ended = any(isinstance(end, bool | np.bool_) and end for end in result[2:4])
        return result if has_ended else self._with_mask(result)

    def _with_mask(self, result: Any) -> Any:
        *values, info = result
        return (*values, {MASK_KEY: to_numpy(self._ask()), **info}) if isinstance(info, Mapping) else result


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return what calls `action_masks()`, the convention of MaskablePPO, on an env or on each copy of a vector env."""
    for layer in layers_of(env):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            has_method = all(layer.call("has_wrapper_attr", MASK_METHOD))
            return (lambda: np.stack(layer.call(MASK_METHOD))) if has_method else None  # noqa: B023
        if callable(method := getattr(layer, MASK_METHOD, None)):
            return method
    return None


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
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray  # It is false for a step that must not be learned from.
    idle: np.ndarray  # It is true for an agent that does not act in the next step.

    @classmethod
    def allocate(cls, spec: EnvSpec, width: int) -> "StepOutputs":
        flags = np.zeros((4, width), bool)
        return cls(spec.allocate(width), spec.allocate(width), np.zeros(width, np.float32), *flags)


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

    def __init__(self, env: Any, spec: EnvSpec, first_index: int) -> None:
        self.env = env
        self._calls = NumpyCalls(env, spec.mask_in_info)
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


class VectorEnvs(Adapter):
    """The adapter for a Gymnasium vector env in any autoreset mode, or another batched env (same-step autoreset)."""

    def __init__(self, env: Any, spec: EnvSpec, first_index: int) -> None:
        super().__init__(env, spec, first_index)
        self._declared_mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
        self._mode = AutoresetMode(self._declared_mode or usual)
        self._leading = (spec.num_agents,)

    def reset(self, seed: int, into: StepOutputs) -> None:
        self._scores = np.zeros(self._leading)
        self._scored = np.ones(self._leading, bool)
        self._steps = 0
        self._began = np.zeros(self._leading, np.int64)  # This holds the step at which each episode began.
        self._ends, self._repeated_ends = np.zeros((2, *self._leading), np.int64)
        self._may_not_reset = not self._declared_mode and self._mode is AutoresetMode.SAME_STEP
        self._resetting: np.ndarray | None = None  # The next step of these indices only resets them.
        observation, info = self._calls.first_reset(seed)
        self._write(self._spec.read(observation, gathered(info), self._leading), into.obs)

    def step(self, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        """Each NumPy call counts with a fast env, so a step in which no episode ends makes few."""
        acted_on = self._latest
        observation, rewards, terminated, truncated, given = self._calls.step(action)
        info = gathered(given)
        if MASK_KEY in info:
            refuse_unexpected_mask(self._spec, info)
        final = first_of(FINAL_OBSERVATION_KEYS, info)
        if not self._declared_mode and (final is not None or info is not given):
            self._mode = AutoresetMode.SAME_STEP  # SuperSuit keeps the conventions from before Gymnasium 1.0.
        rewards = self._each(rewards)
        terminated = self._each(terminated)
        ended = np.logical_or(terminated, self._each(truncated))
        if self._resetting is not None:
            rewards = self._skip_resets(self._resetting, rewards, ended, out)
        out.rewards[self.indices] = rewards
        self._scores += rewards
        self._steps += 1
        if LIFE_LOST in info:
            out.terminated[self.indices] |= self._each(info[LIFE_LOST]).astype(bool)
        if not np.count_nonzero(ended):
            self._write(self._spec.read(observation, info, self._leading), out.obs)
            return

        truncated = ended & np.logical_not(terminated)
        if (timed_out := first_of(TIME_LIMIT_KEYS, info)) is not None:
            truncated |= ended & self._each(timed_out).astype(bool)
        np.copyto(out.terminated[self.indices], ~truncated, where=ended)
        out.truncated[self.indices] = truncated
        if self._may_not_reset and final is None:
            self._check_resets(ended, truncated)
        has_reset = self._mode is AutoresetMode.SAME_STEP
        inputs = self._spec.read(observation, info, self._leading, True if has_reset else ~ended)
        if np.count_nonzero(truncated):
            finals = self._final_inputs(final, truncated, acted_on) if has_reset else inputs
            self._write(finals, out.final_obs, truncated)
        self._write(inputs, out.obs)
        self._score_episodes(ended, info.get("final_info", info), finished)
        if self._mode is AutoresetMode.NEXT_STEP:
            (self._resetting,) = ended.nonzero()
        elif self._mode is AutoresetMode.DISABLED:
            observation, info = self._calls.reset(options={"reset_mask": ended})
            self._write(self._spec.read(observation, gathered(info), self._leading, ended), out.obs, ended)

    def forget_scores(self) -> None:
        self._scored = self._began >= self._steps

    def _check_resets(self, ended: np.ndarray, truncated: np.ndarray) -> None:
        """Raise EnvFault if a copy that has played a longer episode keeps ending at every step."""
        at_once = (self._steps - self._began == 1)[ended]
        if (at_once & (self._began[ended] == 0)).any():  # The env does have episodes of one step.
            self._may_not_reset = False
            return
        self._ends[ended] += 1
        self._repeated_ends[ended] = (self._repeated_ends[ended] + 1) * at_once
        ever_since_the_first = self._repeated_ends == self._ends - 1
        if ((self._repeated_ends >= MOST_REPEATED_ENDS) & (truncated | ever_since_the_first)).any():
            raise EnvFault(
                "A copy of the env ends its episode at every step, so it does not seem to reset itself. Have step "
                "reset the copies that end, or say how it does in metadata['autoreset_mode']."
            )

    def _skip_resets(self, indices: np.ndarray, rewards: np.ndarray, ended: np.ndarray, out: StepOutputs) -> np.ndarray:
        """Count a reset-only step as an invalid one-step episode, so that the RNN state resets after it too.

        Returns the rewards without those of such steps.
        """
        rewards = rewards.copy()
        self._resetting = None
        rewards[indices] = 0
        ended[indices] = False
        out.terminated[self.indices][indices] = True
        out.valid[self.indices][indices] = False
        return rewards

    def _write(self, inputs: Arrays, into: Arrays, chosen: np.ndarray | None = None) -> None:
        self._latest = into  # A step's last write is the observation to act on next.
        for key, value in inputs.items():
            if chosen is None:
                into[key][self.indices] = value
            else:
                into[key][self.indices][chosen] = value[chosen]

    def _each(self, values: Any) -> np.ndarray:
        if type(values) is np.ndarray and values.shape == self._leading:
            return values
        return np.asarray(to_numpy(values)).reshape(self._leading)

    def _final_inputs(self, final: Any, truncated: np.ndarray, acted_on: Arrays) -> Arrays:
        """Read the final observations of truncated episodes. `final` is a batch, or has one or None per agent."""
        is_one_by_one = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
        if final is not None and not is_one_by_one:
            return self._spec.read(final, {}, self._leading, acts=False)
        inputs = {key: array[self.indices].copy() for key, array in acted_on.items()}
        for index in truncated.nonzero()[0]:
            if final is None or final[index] is None:
                log.warning(
                    "The env truncates episodes without giving info['final_obs'], so the observation before the last "
                    "stands in for it. Add it, for exact values."
                )
                continue
            for key, value in self._spec.read(final[index], {}, acts=False).items():
                inputs[key][index] = value
        return inputs

    def _score_episodes(
        self, ended: np.ndarray, info: Info | Sequence[Info | None], finished: FinishedEpisodes
    ) -> None:
        """Append the episodes that ended to `finished`. `info` is a dict of arrays, or one dict per agent."""
        info = only(REPORTED_KEYS, info) if isinstance(info, Mapping) else info
        (indices,) = (ended & self._scored).nonzero()
        scores = self._scores[indices].tolist()
        starts = self._began[indices].tolist()
        for index, score, began in zip(indices.tolist(), scores, starts, strict=True):
            length = (self._steps - began) * self._spec.frameskip
            entry = (
                {} if not len(info) else info_of(index, len(ended), info) if isinstance(info, Mapping) else info[index]
            )
            finished.append((self._first_index + index, episode_record(score, length, entry or {})))
        self._scores[ended] = 0
        self._scored[ended] = True
        self._began[ended] = self._steps + (self._mode is AutoresetMode.NEXT_STEP)
