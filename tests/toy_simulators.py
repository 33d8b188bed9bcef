"""Stand-ins for five simulators of robots. Each has its library's interface and rules, around one small task.

A copy is shown a target, and is paid 1 less its action's distance from it. So the best action is the observation, and
the best episode of `LIMIT` steps scores `LIMIT`.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import sf_core

LIMIT = 6
COPIES = 32
UNBOUNDED = spaces.Box(-math.inf, math.inf, (1,))

built = []  # This process has built these.


class Task:
    """It returns the same tensors and the same dict from every step, as the real ones do."""

    max_episode_length = LIMIT

    def start(self, num_envs):
        assert not built, "A process can build only one simulator."
        built.append(self)
        self.num_envs, self.device, self.is_closed = num_envs, sf_core.env_context().device, False
        self.targets, self.rewards = (torch.zeros(num_envs, *shape, device=self.device) for shape in ([1], []))
        self.clock, self.extras = torch.zeros(num_envs, dtype=torch.long, device=self.device), {}

    def restart(self):
        self.targets.uniform_(-0.8, 0.8)
        self.clock.zero_()

    def advance(self, actions):
        assert actions.device == self.targets.device and actions.shape == self.targets.shape and not self.is_closed
        self.errors = (actions - self.targets).abs()[:, 0]
        self.rewards.copy_(1 - self.errors)
        self.targets.uniform_(-0.8, 0.8)
        self.clock += 1
        timed_out = self.clock >= LIMIT
        self.clock *= ~timed_out
        return timed_out

    def close(self):
        self.is_closed = True


class IsaacLab(Task, gym.Env):
    def __init__(self, num_envs=COPIES):
        self.start(num_envs)
        self.metadata, self.episode_length_buf = {"autoreset_mode": AutoresetMode.SAME_STEP}, self.clock
        self.single_observation_space = spaces.Dict(policy=UNBOUNDED, critic=UNBOUNDED)
        self.single_action_space = UNBOUNDED

    def observe(self):
        return {"policy": self.targets, "critic": -self.targets}

    def reset(self, seed=None, options=None):
        self.restart()
        return self.observe(), self.extras

    def step(self, actions):
        timed_out = self.advance(actions)
        self.extras["log"] = {"Metrics/error": self.errors.mean(), "Curriculum/level": 3}
        return self.observe(), self.rewards, timed_out & False, timed_out, self.extras


@dataclasses.dataclass
class Box:
    shape: tuple
    low: float = -math.inf
    high: float = math.inf
    dtype: str = "float32"


@dataclasses.dataclass
class Dict:
    spaces: dict


class Mjlab(Task):
    """It has spaces of its own classes, and is no Gymnasium env."""

    reset, step = IsaacLab.reset, IsaacLab.step

    def __init__(self, num_envs=COPIES, render_mode=None):
        self.start(num_envs)
        self.episode_length_buf, self.render_mode = self.clock, render_mode
        self.single_observation_space = Dict({"actor": Box((1,)), "critic": Box((1,))})
        self.single_action_space = Box((1,))

    def observe(self):
        return {"actor": self.targets, "critic": -self.targets}

    def render(self):
        return torch.full((32, 32, 3), 200, dtype=torch.uint8).numpy()


class ManiSkill(Task, gym.vector.VectorEnv):
    """This is as in that library's vector wrapper, with bounded actions, final observations and successes."""

    _max_episode_steps = LIMIT

    def __init__(self, num_envs=COPIES):
        self.start(num_envs)
        self.metadata, self.elapsed_steps = {"autoreset_mode": AutoresetMode.SAME_STEP}, self.clock
        self.single_observation_space, self.single_action_space = UNBOUNDED, spaces.Box(-2, 2, (1,))

    def reset(self, seed=None, options=None):
        self.restart()
        return self.targets, {}

    def step(self, actions):
        timed_out = self.advance(actions)
        final = {"final_observation": self.targets, "final_info": {"success": self.errors < 0.3}}
        return self.targets, self.rewards, timed_out & False, timed_out, final | {"_final_info": timed_out}


class TensorDict(Mapping):
    def __init__(self, **tensors):
        self.tensors = tensors

    def __getitem__(self, key):
        return self.tensors[key]

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


class Playground(Task):
    """This is as in its wrapper for rsl_rl: it has no spaces, no seed and no clock, and its dones are floats."""

    num_actions = 1

    def __init__(self, num_envs=COPIES):
        self.start(num_envs)

    def get_observations(self):
        return TensorDict(state=self.targets, privileged_state=-self.targets)

    def reset(self):
        self.restart()
        return self.get_observations()

    def step(self, actions):
        timed_out = self.advance(actions.clamp(-1, 1)).float()
        extras = {"time_outs": timed_out, "log": {"/Metrics/error": self.errors}}
        return self.get_observations(), self.rewards, timed_out, extras


class Genesis(Playground):
    """Its start sets PyTorch's defaults for the whole process, and it relies on them."""

    def __init__(self, num_envs=COPIES):
        torch.set_default_dtype(torch.float64)
        torch.set_default_device(sf_core.env_context().device)
        self.start(num_envs)
        self.episode_length_buf = self.clock

    def get_observations(self):
        assert torch.get_default_dtype() is torch.float64 and torch.empty(0).device == self.targets.device
        return TensorDict(policy=self.targets)

    def step(self, actions):
        timed_out = self.advance(actions)
        self.extras.update(time_outs=timed_out.float(), episode={"Metrics/error": self.errors.mean()})
        return self.get_observations(), self.rewards, timed_out, self.extras


class Fragile(ManiSkill):
    """It does `fault` at its 40th step in training, once in the run."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0 if sf_core.env_context().training else -math.inf

    def step(self, actions):
        result = super().step(actions)
        self.steps += 1
        with contextlib.suppress(FileExistsError):
            if self.steps == 40:
                os.mkdir("has failed")  # noqa: PTH102
                self.fault(self)
        return result
