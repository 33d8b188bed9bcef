"""Playing one env's episodes, one after another, perhaps onto a screen."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import Episode
from sf_core.experiment.lineup import Lineup
from sf_core.sampling.evaluation import Evaluation, share_out


class Screen(Protocol):
    """Somewhere that frames go: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


class Shown:
    """After each step, and so before any reset, shows the env's frame, or those that it has collected."""

    def __init__(self, env: Any, screen: Screen) -> None:
        self.env, self._screen = env, screen

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        frames: Any = self.env.render()
        for frame in frames if isinstance(frames, list) else [frames]:
            self._screen.show(frame)
        return result


def play_episodes(
    envs: EnvBatch, lineup: Lineup, count: int | None, deterministic: bool, seed: int, stop: Callable[[int], bool]
) -> Iterator[Episode]:
    """Yield `count` episodes, or endless ones, until `stop`, given the frames played so far, says so."""
    quotas = share_out(count, envs.spec.games) if count else [math.inf] * envs.spec.games
    models = [entrant.model if entrant else None for entrant in lineup.entrants]
    evaluation, frames = Evaluation(envs, models, quotas, deterministic, seed, lineup.seating), 0
    while not evaluation.done and not stop(frames):
        yield from (episode for _, episode in evaluation.step())
        frames += envs.spec.games * envs.spec.frameskip
