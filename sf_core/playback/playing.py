"""Playing episodes with a policy, one after another."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from sf_core.envs.episodes import Episode, episode_record
from sf_core.playback.policy import Policy


class Screen(Protocol):
    """Somewhere that frames go: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


def play_episodes(
    env: gym.Env, policy: Policy, screen: Screen | None, seed: int, deterministic: bool, stop: Callable[[int], bool]
) -> Iterator[Episode]:
    """Yield finished episodes until `stop`, given the frames played so far, says so."""
    frames = 0
    while True:
        obs, _ = env.reset(seed=seed if frames == 0 else None)
        state, score, started_at, done = None, 0.0, frames, False
        while not done:
            if stop(frames):
                return
            action, state = policy.act(obs, state, deterministic)
            obs, reward, terminated, truncated, info = env.step(action)
            score, frames, done = score + float(reward), frames + policy.spec.frameskip, terminated or truncated
            if screen is not None:
                rendered: Any = env.render()
                for frame in rendered:
                    screen.show(frame)
        yield episode_record(score, frames - started_at, info)
