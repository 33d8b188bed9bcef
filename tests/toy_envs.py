"""Envs whose best behaviour is known, and envs that fail. Use them as --env=toy_envs:NAME-v0."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Recall(gym.Env):
    """Shows a cue, then nothing. The fourth action earns 1 if it names the cue: 0.5 without memory, 1 with."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        done = self.steps == 4
        return np.array([0, self.steps == 3], np.float32), float(done and action == self.cue), done, False, {}

    def render(self):
        return np.full((45, 61, 3), 50 * self.steps, np.uint8)


class Counter(gym.Env):
    """Observes (seed, steps this episode) and pays the action. Episodes last 3 steps; odd seeds are truncated."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.steps = self.name if seed is None else seed, 0
        return np.array([self.name, 0], np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        end, odd = self.steps == 3, self.name % 2 == 1
        return np.array([self.name, self.steps], np.float32), float(action), end and not odd, end and odd, {}


class Detour(gym.Env):
    """Starts in A or B. A pays 0, moves to B and is truncated; B pays 1 and terminates. So V(A) is gamma."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(2))
        return self.place, {}

    def step(self, action):
        return 1, float(self.place), self.place == 1, self.place == 0, {}


class Faulty(Recall):
    """Commits the fault named by $FAULT, at the moment named by $FAULT_AT: "constructor", "reset" or a step count."""

    def __init__(self):
        self.total = 0
        self.fail_at("constructor")

    def reset(self, *, seed=None, options=None):
        self.fail_at("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.total += 1
        obs, reward, *rest = super().step(action)
        return obs * self.fail_at(str(self.total)), reward, *rest

    def fail_at(self, moment):
        if moment != os.environ["FAULT_AT"]:
            return np.float32(1)
        Path(os.environ["FAULT_LOG"]).write_text(str(time.time()))
        match os.environ["FAULT"]:
            case "raise":
                raise ZeroDivisionError("the env's own words")
            case "exit":
                os._exit(7)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(3600)
        return np.float32("nan")


class Witness(Counter):
    """On closing, writes down its seed, the steps that it took and the threads that its process had."""

    total = 0

    def step(self, action):
        self.total += 1
        return super().step(action)

    def close(self):
        if self.total:
            Path(f"witness-{self.name}").write_text(f"{self.total} {torch.get_num_threads()}")


for env_class in (Recall, Counter, Detour, Faulty, Witness):
    gym.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)
