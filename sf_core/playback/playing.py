"""Playing one env's episodes in turn, optionally showing their frames."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import Episode
from sf_core.envs.wrappers import chain_of
from sf_core.experiment.players import Players
from sf_core.experiment.scores import IF_ENDLESS
from sf_core.playback.frames import as_rgb
from sf_core.sampling.evaluation import Evaluation, share_out

log = logging.getLogger(__name__)

LONG_EPISODE_SECONDS = 15.0


class Screen(Protocol):
    """A destination for frames, uint8 [height, width, 3]: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


class _StepCounter:
    """Counts the steps of one layer of an env."""

    def __init__(self, layer: Any) -> None:
        self.steps = 0
        self._step, layer.step = layer.step, self.step

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self._step(action)


class Shown:
    """An env wrapper that sends the rendered frames to a screen after each step, and so before any reset.

    If a wrapper repeats the action and only the last frame is drawn, that frame is shown once for each repeat.
    """

    def __init__(self, env: Any, screen: Screen) -> None:
        self.env, self._screen = env, screen
        self._ticks = _StepCounter(chain[-1]) if len(chain := chain_of(env)) > 1 else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, action: Any) -> Any:
        before = self._ticks.steps if self._ticks else 0
        result = self.env.step(action)
        drawn: Any = self.env.render()
        frames = [as_rgb(frame) for frame in (drawn if self._gives_lists(drawn) else [drawn]) if frame is not None]
        ticks = self._ticks.steps - before if self._ticks else 1
        for frame in frames + frames[-1:] * (ticks - len(frames)):
            self._screen.show(frame)
        return result

    def _gives_lists(self, frames: Any) -> bool:
        """Return whether `render` gave a list of frames, and not one frame as a nested list."""
        return isinstance(frames, list) and not (frames and isinstance(frames[0], list))


def play_episodes(
    envs: EnvBatch, players: Players, count: int | None, deterministic: bool, seed: int, stop: Callable[[int], bool]
) -> Iterator[Episode]:
    """Yield `count` finished episodes, or endless ones if it is None.

    It ends early once `stop`, given the number of frames played so far, returns True.
    """
    quotas = share_out(count, envs.spec.games) if count else [math.inf] * envs.spec.games
    models = [player.model if player else None for player in players.loaded]
    evaluation, frames = Evaluation(envs, models, quotas, deterministic, seed, players.assignment), 0
    logged_at = time.monotonic()
    while not evaluation.done and not stop(frames):
        if episodes := [episode for _, episode in evaluation.step()]:
            yield from episodes
            logged_at = time.monotonic()
        elif count and time.monotonic() - logged_at > LONG_EPISODE_SECONDS:
            logged_at = time.monotonic()
            log.info(
                f"The episode goes on, after {frames:,} frames in all. {IF_ENDLESS} --max_num_frames stops sooner."
            )
        frames += envs.spec.games * envs.spec.frameskip
