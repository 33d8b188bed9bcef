"""The one shape that the sampler sees: a batch of agent slots that step together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sf_core.envs.episodes import Episode, episode_record
from sf_core.envs.observations import Arrays
from sf_core.envs.spec import EnvSpec


@dataclass(frozen=True)
class StepOutputs:
    """Where a step writes its results, a row per slot. They are views of shared memory, so nothing is copied twice."""

    obs: Arrays  # what to act on next: after an episode's end, the first observation of the next one
    final_obs: Arrays  # written only where an episode was truncated
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray


@dataclass
class _Slot:
    env: gym.Env
    observation: Any = None
    reward: float = 0.0
    steps: int = 0
    scored: bool = True  # an episode that began with random play is not the policy's score


class EnvBatch:
    """Gymnasium envs, a slot each, that reset themselves."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._slots: list[_Slot] = []

    def add(self, make_env: Callable[[], gym.Env], seed: int, random_steps: int) -> None:
        slot = _Slot(make_env())
        self._slots.append(slot)
        slot.observation, _ = slot.env.reset(seed=seed)
        slot.env.action_space.seed(seed)
        for _ in range(random_steps):
            slot.observation, _, terminated, truncated, _ = slot.env.step(slot.env.action_space.sample())
            slot.scored = bool(terminated or truncated)
            if slot.scored:
                slot.observation, _ = slot.env.reset()

    def observe(self, into: Arrays) -> None:
        for row, slot in enumerate(self._slots):
            self._spec.observations.write(slot.observation, into, row)

    def step(self, actions: Sequence[np.ndarray] | np.ndarray, out: StepOutputs) -> list[Episode]:
        episodes = []
        decode, write = self._spec.actions.decode, self._spec.observations.write
        for row, slot in enumerate(self._slots):
            slot.observation, reward, terminated, truncated, info = slot.env.step(decode(actions[row]))
            slot.reward += float(reward)
            slot.steps += 1
            truncated = truncated and not terminated
            out.rewards[row], out.terminated[row], out.truncated[row] = reward, terminated, truncated
            if truncated:
                write(slot.observation, out.final_obs, row)
            if terminated or truncated:
                if slot.scored:
                    episodes.append(episode_record(slot.reward, slot.steps * self._spec.frameskip, info))
                slot.observation, _ = slot.env.reset()
                slot.reward, slot.steps, slot.scored = 0.0, 0, True
            write(slot.observation, out.obs, row)
        out.valid[:] = True
        return episodes

    def close(self) -> None:
        for slot in self._slots:
            slot.env.close()
