"""Envs whose best behaviour is known, and envs that fail. Use them as --env=toy_envs:NAME-v0."""

import ctypes
import json
import os
import secrets
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import sf_core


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
    """Commits the fault named by $FAULT, at the moment named by $FAULT_AT: "constructor", "reset" or a step count.

    With $FAULT_ONCE, only env 1 does, and only once in the run.
    """

    def __init__(self):
        self.total, self.index = 0, sf_core.env_context().env_index
        self.fail_at("constructor")

    def reset(self, *, seed=None, options=None):
        self.fail_at("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.total += 1
        obs, reward, *rest = super().step(action)
        fault = self.fail_at(str(self.total))
        return obs * np.float32("nan" if fault == "nan" else 1), np.inf if fault == "inf" else reward, *rest

    def fail_at(self, moment):
        log = Path(os.environ["FAULT_LOG"])
        if moment != os.environ["FAULT_AT"] or (os.environ.get("FAULT_ONCE") and (self.index != 1 or log.exists())):
            return None
        if not log.exists():
            log.write_text(str(time.time()))
        match os.environ["FAULT"]:
            case "raise":
                raise ZeroDivisionError("the env's own words")
            case "exit":
                os._exit(7)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(3600)
            case "hang in C":
                ctypes.PyDLL(None).sleep(3600)  # which keeps the interpreter's lock
            case "dawdle":
                time.sleep(1.5)
        return os.environ["FAULT"]


class Placed(Recall):
    """Notes its place, and tells its rank in each episode."""

    def __init__(self):
        super().__init__()
        if (context := sf_core.env_context()).training:
            Path(f"env {context.env_index}.json").write_text(json.dumps(context.seed))

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"episode_extra_stats": {"rank": int(os.environ.get("RANK", 0))}}


class Jittery(Recall):
    """Draws from the global generator, and with $JITTER sleeps at times that no seed decides."""

    def step(self, action):
        if "JITTER" in os.environ and secrets.randbelow(60) == 0:
            time.sleep(secrets.randbelow(10) / 1000)
        obs, *rest = super().step(action)
        return obs * np.float32(np.random.uniform(0.5, 1)), *rest


class Witness(Counter):
    """On closing, writes down its seed, the steps that it took and the threads that its process had."""

    total = 0

    def step(self, action):
        self.total += 1
        return super().step(action)

    def reset(self, **arguments):
        if not self.total:
            self.is_training = sf_core.env_context().training
        return super().reset(**arguments)

    def close(self):
        if self.is_training:
            Path(f"witness-{self.name}").write_text(f"{self.total} {torch.get_num_threads()}")


class Steady(gym.Env):
    """Pays 1 at every step, and ends after `length` of them: by truncation, or by termination."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, truncates=True, pay=1.0):
        self.length, self.truncates, self.pay = length, truncates, pay

    def set_pay(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        end = self.steps == self.length
        info = {"episode_extra_stats": {"steps": self.steps}}
        return np.ones(1, np.float32), self.pay, end and not self.truncates, end and self.truncates, info


class Aim(gym.Env):
    """Shows x for one step. Actions lie in 10 to 20. The best, 15 + 4 x, scores 0, and random ones about -0.55."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        assert action in self.action_space
        return self.x, -(float((action[0] - 15 - 4 * self.x[0]) / 5) ** 2), True, False, {}


class Strict(gym.Env):
    """Observes at random, insists that actions are in its space, and pays `score(action)` in one-step episodes."""

    def __init__(self, observation_space, action_space, score=lambda action: 0.0):
        self.observation_space, self.action_space, self.score = observation_space, action_space, score

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        return self.observation_space.sample(), float(self.score(action)), True, False, {}


class Masked(gym.Env):
    """Allows some of 6 actions at random and raises on another. Higher ones pay more. Its last mask allows nothing."""

    action_space = spaces.Discrete(6)

    def __init__(self, where="obs", stuck_at=None):
        self.where, self.stuck_at = where, stuck_at
        self.observation_space = spaces.Box(0, 5, (1,))
        if where == "obs":
            self.observation_space = spaces.Dict(time=self.observation_space, action_mask=spaces.MultiBinary(6))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.steps += 1
        best = action == self.mask.nonzero()[0][-1]
        obs, info = self.observe()
        return obs, float(best), False, self.steps == 4, info

    def observe(self):
        self.mask = (self.np_random.random(6) < 0.4).astype(np.int8)
        self.mask[self.np_random.integers(6)] = 1
        self.mask *= self.steps not in (4, self.stuck_at)
        time = np.array([self.steps], np.float32)
        if self.where == "obs":
            return {"time": time, "action_mask": self.mask.copy()}, {}
        return time, {"action_mask": self.mask.copy()}


class Lottery(Steady):
    """An episode lasts 1 step or 50, with even odds, and pays its length."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 50])
        return result


class Slow(Steady):
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)


for env_class in (Recall, Counter, Detour, Faulty, Jittery, Witness, Steady, Masked, Lottery, Slow, Aim):
    gym.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)


def frames():
    return Strict(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(2))


class Wage(gym.Env):
    """Pays `pay` at each of `length` steps, whatever the agent does, so every policy scores their product."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, pay=3.0, length=7, render_mode=None, **unused):
        self.pay, self.length, self.render_mode = pay, length, render_mode

    def set_pay(self, pay):
        self.pay = pay() if callable(pay) else pay

    def set_reward_shaping(self, scheme, agent_index):
        self.length = scheme["length"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.episode_pay = 0, float(np.mean(self.pay))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.episode_pay, self.steps >= self.length, False, {}

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8)
