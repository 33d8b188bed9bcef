"""Envs that return whatever a test wants them to."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GOOD = np.zeros(2, np.float32)


def env_with(reset=(GOOD, {}), step=(GOOD, 0.0, False, False, {}), **attributes):
    members = {
        "observation_space": spaces.Box(-1, 1, (2,)),
        "action_space": spaces.Discrete(2),
        "reset": reset if callable(reset) else lambda self, *, seed=None, options=None: reset,
        "step": lambda self, action: step,
    }
    return type("Mine", (gym.Env,), members | attributes)
