"""Playing one env's episodes, one after another, perhaps onto a screen."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import Episode
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.evaluation import Evaluation, share_out


class Screen(Protocol):
    """Somewhere that frames go: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


class Shown(gym.Wrapper):
    """After each step, and so before any reset, shows the frames that an rgb_array_list env has collected."""

    def __init__(self, env: gym.Env, screen: Screen) -> None:
        super().__init__(env)
        self._screen = screen

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        frames: Any = self.env.render()
        for frame in frames:
            self._screen.show(frame)
        return result


def play_episodes(
    envs: EnvBatch, model: ActorCritic, count: int | None, deterministic: bool, seed: int, stop: Callable[[int], bool]
) -> Iterator[Episode]:
    """Yield `count` episodes, or endless ones, until `stop`, given the frames played so far, says so."""
    quotas = share_out(count, envs.width) if count else [math.inf] * envs.width
    evaluation, frames = Evaluation(envs, model, quotas, deterministic, seed), 0
    while not evaluation.done and not stop(frames):
        yield from (episode for _, episode in evaluation.step())
        frames += envs.width * envs.spec.frameskip
