"""Cheap envs whose size can be chosen. The peer's Python imports this too, so it needs only Gymnasium."""

import gymnasium as gym
import numpy as np

EPISODE_STEPS = 200


class Sensors(gym.Env):
    """Random readings of several sensors, as a Dict or as one Box. The action must tell the first one's sign."""

    def __init__(self, keys: int, as_box: bool = False) -> None:
        self.action_space = gym.spaces.Discrete(2)
        self._names = [] if as_box else [f"sensor_{index:04d}" for index in range(keys)]
        parts = {name: gym.spaces.Box(-1, 1, (2,)) for name in self._names}
        self.observation_space = gym.spaces.Dict(parts) if parts else gym.spaces.Box(-1, 1, (2 * keys,))
        self._readings = np.random.default_rng(0).uniform(-1, 1, (1000, keys, 2)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._start = int(self.np_random.integers(len(self._readings) - EPISODE_STEPS))
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        reward = float(action == (self._readings[self._start + self._steps, 0, 0] > 0))
        self._steps += 1
        return self._observe(), reward, False, self._steps == EPISODE_STEPS, {}

    def _observe(self):
        readings = self._readings[self._start + self._steps]
        return dict(zip(self._names, readings, strict=True)) if self._names else readings.ravel()


gym.register("Sensors-v0", Sensors, disable_env_checker=True)
