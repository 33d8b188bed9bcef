"""An env of your own that reports statistics of its episodes: python -m sf_examples.episode_statistics"""

from typing import Any

import gymnasium as gym
import numpy as np

import sf_core


class Corridor(gym.Env):
    """Walk right to the door, with two steps to spare. In a long corridor, random play never gets there."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self) -> None:
        self.length = 3

    def set_length(self, length: int) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.door = self.length
        self.position = 0
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position += int(action)
        self.steps += 1
        arrived = self.position == self.door
        # Read at an episode's last step, and drawn as policy_stats/avg_arrived and policy_stats/avg_distance.
        info = {"episode_extra_stats": {"arrived": arrived, "distance": self.position}}
        progress = np.array([self.position / self.door], np.float32)
        return progress, float(arrived), arrived or self.steps == self.door + 2, False, info


if __name__ == "__main__":
    result = sf_core.train(Corridor, save_best_metric="arrived", train_for_env_steps=60_000, experiment="statistics")
