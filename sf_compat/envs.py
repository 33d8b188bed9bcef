"""A script's own envs, and the two interfaces through which a run talks to them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sf_compat.arguments import Cfg
from sf_core import UsageError, env_context

EnvMaker = Callable[[str, Any, Any, str | None], gym.Env]

REGISTERED: dict[str, EnvMaker] = {}


def register_env(env_name: str, make_env_func: EnvMaker) -> None:
    """It is called as make_env_func(env_name, cfg, env_config, render_mode)."""
    REGISTERED[env_name] = make_env_func


class RewardShapingInterface:
    def get_default_reward_shaping(self) -> dict[str, Any] | None:
        raise NotImplementedError

    def set_reward_shaping(self, reward_shaping: dict[str, Any], agent_idx: int | slice) -> None:
        raise NotImplementedError


class TrainingInfoInterface:
    def __init__(self) -> None:
        self.training_info: dict[str, Any] = {}

    def set_training_info(self, training_info: dict[str, Any]) -> None:
        self.training_info = training_info


class EnvConfig(dict[str, int]):
    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ScriptEnv(gym.Wrapper):
    """Declares the frameskip that the script's env applies, and takes training info whether or not that env does."""

    def __init__(self, env: gym.Env, frameskip: int) -> None:
        super().__init__(env)
        self.metadata = {"frameskip": frameskip, **env.metadata}

    def set_training_info(self, training_info: dict[str, Any]) -> None:
        if self.env.has_wrapper_attr("set_training_info"):
            self.env.get_wrapper_attr("set_training_info")(training_info)


def make_script_env(make: EnvMaker, cfg: Cfg, name: str, options: Any, render_mode: str | None) -> gym.Env:
    place = env_context()
    env_config = EnvConfig(worker_index=place.worker_index, vector_index=place.slot_index, env_id=place.env_index)
    env = make(name, cfg, env_config, render_mode and "rgb_array")
    if not isinstance(env, gym.Env):
        raise UsageError(f"{name} must be a gymnasium.Env. Give any other kind to sf_core.train instead.")
    return ScriptEnv(env, cfg.env_frameskip)
