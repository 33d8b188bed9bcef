"""Two of the suite's envs in units far from 1. Importing this registers them."""

import gymnasium as gym
import numpy as np


class InUnits(gym.Wrapper):
    """Multiplies an env's observations and rewards. It is a plain wrapper, so scores are in the new units too."""

    def __init__(self, env: gym.Env, obs_unit: float, reward_unit: float) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        self._obs_unit = obs_unit
        self._reward_unit = reward_unit

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        return obs * self._obs_unit, info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs * self._obs_unit, reward * self._reward_unit, *rest


gym.register("TinyRewardPendulum-v1", lambda: InUnits(gym.make("Pendulum-v1"), 1.0, 1e-6))
gym.register("HugeObservationCartPole-v1", lambda: InUnits(gym.make("CartPole-v1"), 1e9, 1.0))
