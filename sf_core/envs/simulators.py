"""What simulators of robots need beyond Gymnasium's contract.

A *simulator* is a batched env that gives tensors. It may take minutes to start, and a process may be unable to build a
second, even once the first is closed.
"""

import contextlib
import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from sf_core.envs.arrays import is_tensor, to_numpy
from sf_core.envs.infos import LOG
from sf_core.errors import EnvFault

# A tensor of the steps that each copy has taken in its episode, and the time limit: rsl_rl's names, and ManiSkill's.
CLOCKS = {"episode_length_buf": "max_episode_length", "elapsed_steps": "_max_episode_steps"}

_spares: ContextVar[list[Any] | None] = ContextVar("spare_simulators", default=None)


class RslRlEnv:
    """Gives Gymnasium's vector interface to an env in rsl_rl's convention.

    Such an env has no spaces and no seed, and its step returns observations, rewards, dones and extras.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.can_reset = hasattr(env, "reset")  # If not, our `reset` leaves the episodes as they are.
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = _space_of(self.reset()[0])
        self.single_action_space = spaces.Box(-math.inf, math.inf, (env.num_actions,))

    def __getattr__(self, name: str) -> Any:
        if name == "unwrapped":  # What it wraps may have other spaces.
            return self
        return getattr(self.env, name)

    @staticmethod
    def fits(env: Any) -> bool:
        """Return whether it is a batch with `num_actions` that lacks the spaces or the seed of Gymnasium's envs."""
        if not all(hasattr(env, name) for name in ("num_envs", "num_actions", "step")):
            return False
        has_spaces = any(hasattr(env, name) for name in ("single_observation_space", "observation_space"))
        return not (has_spaces and takes_seed(env))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            importlib.import_module("torch").manual_seed(seed)
        result = self.env.reset() if self.can_reset else None
        observation = result[0] if isinstance(result, tuple) else result
        return _as_dicts(self.env.get_observations() if observation is None else observation), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        result = self.env.step(actions)
        if len(result) != 4 or not isinstance(result[3], Mapping):
            raise EnvFault(
                "The env has num_actions and no spaces or no seed, as in rsl_rl, so its step must return 4 values: "
                "observations, rewards, dones and a dict of extras."
            )
        observation, rewards, dones, extras = result
        info = dict(extras)
        if "episode" in info:  # This is an older name for the log.
            info[LOG] = {**info.pop("episode"), **info.get(LOG, {})}
        ended = dones != 0
        return _as_dicts(observation), rewards, ended, ended & False, info


def takes_seed(env: Any) -> bool:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except (AttributeError, TypeError):
        return False
    return True


def _as_dicts(observation: Any) -> Any:
    """Turn a TensorDict into plain dicts."""
    if not hasattr(observation, "items"):
        return observation
    return {key: _as_dicts(value) for key, value in observation.items()}


def _space_of(observation: Any) -> spaces.Space:
    """Describe one copy's observation, from a batch of them."""
    if isinstance(observation, dict):
        return spaces.Dict({key: _space_of(value) for key, value in observation.items()})
    batch = np.asarray(to_numpy(observation))
    if batch.dtype == np.uint8:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    return spaces.Box(-math.inf, math.inf, batch.shape[1:])


def make_conforming(make_env: Callable[[], Any]) -> Any:
    """Make an env, and if it is one that only resembles a Gymnasium vector env, wrap it so that it behaves as one."""
    ours = TorchDefaults.read()
    try:
        env = make_env()
        env = RslRlEnv(env) if RslRlEnv.fits(env) else _resetting_itself(env)
    finally:
        # Genesis sets these for the whole process, which would move our tensors too.
        if (its_own := TorchDefaults.read()) != ours:
            ours.apply()
    for name in ("reset", "step") if its_own != ours else ():
        setattr(env, name, functools.partial(_call_with_defaults, getattr(env, name), its_own, ours))
    return env


class TorchDefaults(NamedTuple):
    """The device and dtype of PyTorch's new tensors."""

    device: Any  # It is None if none has been set. Even naming the CPU slows every call.
    dtype: Any

    @classmethod
    def read(cls) -> "TorchDefaults":
        torch = importlib.import_module("torch")
        # PyTorch 2.7's `get_default_device` fails once a device has been unset, and none tells unset from the CPU.
        setting = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return cls(setting and setting.device, torch.get_default_dtype())

    def apply(self) -> None:
        torch = sys.modules["torch"]
        torch.set_default_device(self.device)
        torch.set_default_dtype(self.dtype)


def _call_with_defaults(
    method: Callable[..., Any], its_own: TorchDefaults, ours: TorchDefaults, *arguments: Any, **keywords: Any
) -> Any:
    its_own.apply()
    try:
        return method(*arguments, **keywords)
    finally:
        ours.apply()


def _resetting_itself(env: Any) -> Any:
    """Put an env of ManiSkill's, which is a batch that never resets a copy, in that library's wrapper that does."""
    library = sys.modules.get("mani_skill.envs.sapien_env")
    if not (library and isinstance(env, gym.Env) and isinstance(env.unwrapped, library.BaseEnv)):
        return env
    wrappers = importlib.import_module("mani_skill.vector.wrappers.gymnasium")
    layer = env
    while isinstance(layer, gym.Wrapper):
        if type(layer).__name__ == "CPUGymWrapper":  # This makes it a single env.
            return env
        layer = layer.env
    return wrappers.ManiSkillVectorEnv(env)


def spread_clocks(layers: list[Any], random: np.random.Generator) -> bool:
    """Start each copy's first episode at a random step, so that time limits do not all come at once.

    `layers` is an env and all that it wraps. Returns whether it has a clock to set.
    """

    def find(name: str) -> Any:
        return next((value for layer in layers if (value := getattr(layer, name, None)) is not None), None)

    for clock_name, limit_name in CLOCKS.items():
        clock = find(clock_name)
        limit = find(limit_name)
        if is_tensor(clock) and limit is not None and np.isfinite(limits := to_numpy(limit)).all():
            # No copy may end at its first step, which is how one that never resets looks.
            clock.copy_(clock.new_tensor(np.floor(random.random(tuple(clock.shape)) * (limits - 1))))
            return True
    return False


@contextlib.contextmanager
def reusing_simulators() -> Iterator[None]:
    """Inside the block, a simulator that is done with stays open, and serves in place of the next env to be built."""
    spares: list[Any] = []
    token = _spares.set(spares)
    try:
        yield
    finally:
        _spares.reset(token)
        for simulator in spares:
            close_env(simulator, is_simulator=False)


def build_env(make_env: Callable[[], Any]) -> Any:
    """Return a spare simulator, or else a new env."""
    return spares.pop() if (spares := _spares.get()) else make_env()


def close_env(env: Any, is_simulator: bool) -> None:
    """Close an env, or keep it as a spare simulator."""
    if is_simulator and (spares := _spares.get()) is not None:
        spares.append(env)
    else:
        getattr(env, "close", lambda: None)()
