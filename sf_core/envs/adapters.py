"""Each kind of env, made to fill its own slots of a batch and to reset itself."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from sf_core.envs.episodes import LIFE_LOST, REPORTED_KEYS, Episode, episode_record
from sf_core.envs.observations import Arrays
from sf_core.envs.spec import EnvSpec
from sf_core.envs.tensors import NumpyCalls

log = logging.getLogger(__name__)

Finished = list[tuple[int, Episode]]  # with the slot that played each


@dataclass(frozen=True)
class StepOutputs:
    """Where a step writes its results, a row per slot. They are views of shared memory, so nothing is copied twice."""

    obs: Arrays  # what to act on next: after an episode's end, the first observation of the next one
    final_obs: Arrays  # written only where an episode was truncated
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    idle: np.ndarray  # whose agents do not act next

    @classmethod
    def allocate(cls, spec: EnvSpec, width: int) -> "StepOutputs":
        flags = np.zeros((4, width), bool)
        return cls(spec.allocate(width), spec.allocate(width), np.zeros(width, np.float32), *flags)


def batch_size_of(env: Any) -> int | None:
    """How many slots a vector or batched env has. None for a single env."""
    for holder in (env, getattr(env, "unwrapped", env)):
        if hasattr(holder, "num_envs") and (
            hasattr(holder, "single_observation_space") or getattr(holder, "num_envs") > 1  # noqa: B009
        ):
            return int(holder.num_envs)
    return None


def holder_of(method: str, env: Any) -> Any:
    """The outermost of an env's wrappers that has the method, or else the env itself."""
    while not hasattr(env, method) and hasattr(env, "env"):
        env = env.env
    return env


class Adapter(ABC):
    game_over = False  # whether the last step ended a game of several agents

    def __init__(self, env: Any, spec: EnvSpec, first_slot: int) -> None:
        self.env, self._calls, self._spec = env, NumpyCalls(env), spec
        self._slot, self.slots = first_slot, slice(first_slot, first_slot + spec.slots)

    @abstractmethod
    def reset(self, seed: int, into: StepOutputs) -> None: ...

    @abstractmethod
    def step(self, action: Any, out: StepOutputs, finished: Finished) -> None:
        """`out` arrives cleared: valid, and with no episode ended."""

    @abstractmethod
    def forget_scores(self) -> None:
        """Leave the episodes that are under way unscored."""

    def call(self, method: str, arguments: tuple[Any, ...]) -> None:
        env = holder_of(method, self.env)
        if hasattr(env, method) or not hasattr(env, "call"):
            getattr(env, method)(*arguments)
        else:
            env.call(method, *arguments)  # a vector env passes it on to its own


class SingleEnv(Adapter):
    def reset(self, seed: int, into: StepOutputs) -> None:
        self._score, self._steps, self._scored = 0.0, 0, True
        self._write(self._spec.read(*self._calls.first_reset(seed)), into.obs)

    def step(self, action: Any, out: StepOutputs, finished: Finished) -> None:
        observation, reward, terminated, truncated, info = self._calls.step(action)
        slot = self._slot
        out.rewards[slot] = reward
        self._score += float(reward)
        self._steps += 1
        if terminated or info.get(LIFE_LOST):
            out.terminated[slot] = True
        elif truncated:
            out.truncated[slot] = True
            self._write(self._spec.read(observation, info, acts=False), out.final_obs)
        if terminated or truncated:
            if self._scored:
                finished.append((slot, episode_record(self._score, self._steps * self._spec.frameskip, info)))
            self._score, self._steps, self._scored = 0.0, 0, True
            observation, info = self._calls.reset()
        for key, value in self._spec.read(observation, info).items():
            out.obs[key][slot] = value

    def forget_scores(self) -> None:
        self._scored = self._steps == 0

    def _write(self, inputs: Arrays, into: Arrays) -> None:
        for key, value in inputs.items():
            into[key][self._slot] = value


class VectorEnvs(Adapter):
    """A Gymnasium vector env in any autoreset mode, or another batched env, which is taken to reset at once."""

    def __init__(self, env: Any, spec: EnvSpec, first_slot: int) -> None:
        super().__init__(env, spec, first_slot)
        usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
        self._mode = AutoresetMode(getattr(env, "metadata", {}).get("autoreset_mode", usual))
        self._leading = (spec.slots,)
        self._warned = False

    def reset(self, seed: int, into: StepOutputs) -> None:
        self._scores, self._steps = np.zeros(self._leading), np.zeros(self._leading, np.int64)
        self._scored, self._resetting = np.ones(self._leading, bool), np.zeros(self._leading, bool)
        observation, info = self._calls.first_reset(seed)
        self._write(self._spec.read(observation, info, self._leading), into.obs)

    def step(self, action: Any, out: StepOutputs, finished: Finished) -> None:
        acted_on = self._latest
        observation, rewards, terminated, truncated, info = self._calls.step(action)
        real = ~self._resetting
        rewards, terminated, truncated = (np.reshape(each, self._leading) for each in (rewards, terminated, truncated))
        ended = np.logical_or(terminated, truncated) & real
        truncated = ended & np.logical_not(terminated)
        # The step that only resets is an episode of its own, never learned from, so memory restarts after it too.
        out.terminated[self.slots], out.truncated[self.slots] = (ended & ~truncated) | ~real, truncated
        if LIFE_LOST in info:
            out.terminated[self.slots] |= info[LIFE_LOST] & ~truncated
        out.valid[self.slots] = real
        out.rewards[self.slots] = rewards = np.where(real, rewards, 0)
        self._scores += rewards
        self._steps += real

        has_reset = self._mode is AutoresetMode.SAME_STEP
        inputs = self._spec.read(observation, info, self._leading, True if has_reset else ~ended)
        if truncated.any():
            final = self._final_inputs(info, truncated, acted_on) if has_reset else inputs
            self._write(final, out.final_obs, truncated)
        self._write(inputs, out.obs)
        if ended.any():
            self._score_episodes(ended, info.get("final_info", info), finished)
            if self._mode is AutoresetMode.DISABLED:
                observation, info = self._calls.reset(options={"reset_mask": ended})
                self._write(self._spec.read(observation, info, self._leading, ended), out.obs, ended)
        self._resetting = ended & (self._mode is AutoresetMode.NEXT_STEP)

    def forget_scores(self) -> None:
        self._scored = self._steps == 0

    def _write(self, inputs: Arrays, into: Arrays, chosen: np.ndarray | slice = slice(None)) -> None:
        self._latest = into  # the last write of a step is of what will be acted on
        for key, value in inputs.items():
            into[key][self.slots][chosen] = value[chosen]

    def _final_inputs(self, info: Mapping[str, Any], truncated: np.ndarray, acted_on: Arrays) -> Arrays:
        final = info.get("final_obs", info.get("final_observation"))
        if final is not None and not (isinstance(final, np.ndarray) and final.dtype == object):
            return self._spec.read(final, {}, self._leading, acts=False)
        inputs = {key: array[self.slots].copy() for key, array in acted_on.items()}
        if final is not None:
            for slot in truncated.nonzero()[0]:
                for key, value in self._spec.read(final[slot], {}, acts=False).items():
                    inputs[key][slot] = value
        elif not self._warned:
            self._warned = True
            log.warning(
                "The env truncates episodes without giving info['final_obs'], so the observation before the last "
                "stands in for it. Add it, for exact values."
            )
        return inputs

    def _score_episodes(self, ended: np.ndarray, info: Any, finished: Finished) -> None:
        """`info` is a dict of arrays, or a dict for each slot."""
        if isinstance(info, Mapping):
            info = {key: value for key, value in info.items() if str(key).lstrip("_") in REPORTED_KEYS}
        (slots,) = (ended & self._scored).nonzero()
        scores, frames = self._scores[slots].tolist(), (self._steps[slots] * self._spec.frameskip).tolist()
        for slot, score, length in zip(slots.tolist(), scores, frames, strict=True):
            own = {} if not len(info) else _info_of(slot, info) if isinstance(info, Mapping) else info[slot] or {}
            finished.append((self._slot + slot, episode_record(score, length, own)))
        self._scores[ended], self._steps[ended], self._scored[ended] = 0, 0, True


def _info_of(slot: int, info: Mapping[str, Any]) -> dict[str, Any]:
    """A vector env's info has an array for each key, and under "_key" which slots gave one."""
    return {
        key: _info_of(slot, value) if isinstance(value, Mapping) else value[slot] if np.ndim(value) else value
        for key, value in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][slot])
    }
