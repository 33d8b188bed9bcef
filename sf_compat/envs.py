"""Registration of a script's own envs, and Sample Factory's two optional env interfaces."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sf_compat.arguments import Cfg
from sf_core import env_context
from sf_core.envs.adapters import agent_count, holder_of

EnvMaker = Callable[[str, Any, Any, str | None], gym.Env]

REGISTERED: dict[str, EnvMaker] = {}


def register_env(env_name: str, make_env_func: EnvMaker) -> None:
    """Register an env factory, which is called as make_env_func(env_name, cfg, env_config, render_mode)."""
    REGISTERED[env_name] = make_env_func


class RewardShapingInterface:
    """Mixin for an env whose reward weights can be changed during training, as PBT does."""

    def get_default_reward_shaping(self) -> dict[str, Any] | None:
        raise NotImplementedError

    def set_reward_shaping(self, reward_shaping: dict[str, Any], agent_idx: int | slice) -> None:
        raise NotImplementedError


class TrainingInfoInterface:
    """Mixin for an env that follows training progress, in `training_info["approx_total_training_steps"]`."""

    def __init__(self) -> None:
        self.training_info: dict[str, Any] = {}

    def set_training_info(self, training_info: dict[str, Any]) -> None:
        self.training_info = training_info


class EnvConfig(dict[str, int]):
    """An env's `worker_index`, `vector_index` and `env_id`, readable as keys or as attributes."""

    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ScriptEnv:
    """Wraps a script's env to declare its frameskip, and to accept training info even if the env does not.

    It is not a gymnasium.Wrapper, because many scripts' envs are not a gymnasium.Env, or take no options in `reset`.
    """

    def __init__(self, env: Any, cfg: Cfg) -> None:
        self.env = env
        self.metadata = {"frameskip": cfg.env_frameskip, **(getattr(env, "metadata", None) or {})}
        if cfg.batched_sampling and (agents := agent_count(env) or 1) > 1:
            self.num_envs = agents  # So one array for all agents counts as a batch, and not as a list.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def set_training_info(self, training_info: dict[str, Any]) -> None:
        getattr(holder_of("set_training_info", self.env), "set_training_info", lambda info: None)(training_info)


def make_script_env(make: EnvMaker, cfg: Cfg, name: str, options: Any, render_mode: str | None) -> ScriptEnv:
    """Call a registered env factory with Sample Factory's arguments, and wrap the env."""
    cfg = copy.copy(cfg)
    vars(cfg).update(vars(options))  # Evaluation during training may have options of its own.
    place = env_context()
    env_config = EnvConfig(worker_index=place.worker_index, vector_index=place.slot_index, env_id=place.env_index)
    return ScriptEnv(make(name, cfg, env_config, render_mode and "rgb_array"), cfg)
