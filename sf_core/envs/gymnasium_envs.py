"""The envs that belong to no family of their own: Gymnasium ids, and the user's functions and classes."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from sf_core.config.flags import Inherit, flag
from sf_core.errors import UsageError


@dataclass(frozen=True)
class VectorOptions:
    env_agents: int | None = flag(
        None, "Train on vector envs of this many each: the id's native one, if it has one. EnvPool's: 64.", at_least=1
    )
    envpool: bool = flag(False, "Train on EnvPool's version of the env. It needs the envpool extra.")
    envpool_num_threads: int | None = flag(
        None, "Threads of each pool. Default: its worker's CPUs.", inherit=Inherit.NEVER, at_least=1
    )
    envpool_thread_affinity_offset: int = flag(
        -1, "Pin a pool's threads to the CPUs from this one on. -1: no.", inherit=Inherit.NEVER, at_least=-1
    )


@dataclass(frozen=True)
class GymnasiumOptions(VectorOptions):
    """Gymnasium"""

    env_kwargs: dict[str, Any] | None = flag(None, "Arguments of the env's constructor: NAME=VALUE ..., or JSON.")
    eval_env_kwargs: dict[str, Any] | None = flag(
        None, "The same for evaluation during training. Default: --env_kwargs, unless --eval_env is given."
    )


def for_one_env(options: Any) -> Any:
    """Single envs are watched and evaluated, however they were batched for training."""
    if isinstance(options, VectorOptions):
        return dataclasses.replace(options, env_agents=None, envpool=False)
    return options


def make_registered(spec: gym.envs.registration.EnvSpec, options: GymnasiumOptions, render_mode: str | None) -> Any:
    arguments = dict(options.env_kwargs or {})
    if options.envpool:
        from sf_core.envs.pools import Pool

        return Pool(spec.id, options, arguments)
    try:
        if render_mode:  # not every constructor takes it, so it is passed only when frames are wanted
            arguments["render_mode"] = render_mode
        if options.env_agents or spec.entry_point is None:
            return gym.make_vec(spec, options.env_agents or 1, **arguments)
        arguments.setdefault("disable_env_checker", True)  # our own check runs once, not in every env
        return gym.make(spec, **arguments)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{spec.id} needs a package that is missing: {' '.join(str(error).split())}") from None
    except TypeError as error:
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in arguments):
            raise UsageError(f"--env_kwargs does not fit {spec.id}: {error.__cause__ or error}.") from None
        raise


def make_from_callable(make: Callable[..., Any], options: GymnasiumOptions, render_mode: str | None) -> Any:
    arguments = dict(options.env_kwargs or {})
    if options.envpool:
        raise UsageError("--envpool needs the id of an env that EnvPool has, not code. Use --env_agents alone.")
    if render_mode is None:
        if options.env_agents:
            return gym.vector.SyncVectorEnv([lambda: make(**arguments)] * options.env_agents)
        return make(**arguments)
    parameters = inspect.signature(make).parameters.values()
    if any(each.name == "render_mode" or each.kind is each.VAR_KEYWORD for each in parameters):
        arguments["render_mode"] = "rgb_array"
    env = make(**arguments)
    if getattr(env, "render_mode", None) not in ("rgb_array", "rgb_array_list"):
        raise UsageError(
            "The env is not set to draw. Let its factory take render_mode "
            "and keep it as an attribute, or use --no_render."
        )
    collects = env.render_mode == "rgb_array" and isinstance(env, gym.Env)
    return gym.wrappers.RenderCollection(env) if collects else env
