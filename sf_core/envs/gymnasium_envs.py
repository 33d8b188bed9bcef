"""Making the envs of the default family: Gymnasium ids, and the user's functions and classes."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sf_core.config.flags import flag
from sf_core.config.keywords import Keywords, decode
from sf_core.envs.context import building, env_context
from sf_core.envs.pools import Pool
from sf_core.envs.vector_options import VectorOptions
from sf_core.errors import UsageError

CANNOT_DRAW = (
    "The env is not set to draw. Let its factory take render_mode and keep it as an attribute, or use --no_render."
)


@dataclass(frozen=True)
class GymnasiumOptions(VectorOptions):
    """Gymnasium"""

    env_kwargs: Keywords | None = flag(None, "Arguments of the env's constructor: NAME=VALUE ..., or JSON.")
    eval_env_kwargs: Keywords | None = flag(
        None, "The same for evaluation during training. Default: --env_kwargs, unless --eval_env is given."
    )


def for_one_env(options: Any) -> Any:
    """Return the options with vectorisation off. Playback and evaluation use single envs, however training batched."""
    if isinstance(options, VectorOptions):
        return dataclasses.replace(options, env_agents=None, envpool=False)
    return options


def as_batch_of_one(options: Any) -> Any:
    """Return the options for a vector env of size 1, or None if training is not vectorised.

    This is for when the vector env differs from the single one.
    """
    if isinstance(options, VectorOptions) and (options.env_agents or options.envpool):
        return dataclasses.replace(options, env_agents=1)
    return None


def make_registered(spec: gym.envs.registration.EnvSpec, options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make a registered Gymnasium env: single, vectorised or from EnvPool, as `options` say."""
    arguments = decode(options.env_kwargs or {})
    if options.envpool:
        return Pool(spec.id, options, arguments)
    try:
        if spec.entry_point is None:
            return gym.make_vec(spec, options.env_agents or 1, **arguments)
        make = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        if options.env_agents and str(spec.vector_entry_point).startswith("ale_py"):
            return _make_ale_vector(spec, options.env_agents, arguments)
        if options.env_agents:
            spec = dataclasses.replace(spec, entry_point=_numbered(make, options.env_agents))
            return gym.make_vec(spec, options.env_agents, **arguments)
        if render_mode:  # not every constructor takes it, so it is passed only when frames are wanted
            modes = (getattr(make, "metadata", None) or {}).get("render_modes", ())
            arguments["render_mode"] = render_mode if render_mode in modes else "rgb_array"
        arguments.setdefault("disable_env_checker", True)  # our own check runs once, not in every env
        env = gym.make(dataclasses.replace(spec, order_enforce=False), **arguments)  # we always reset first
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{spec.id} needs a package that is missing: {' '.join(str(error).split())}") from None
    except TypeError as error:
        if render_mode and "unexpected keyword argument 'render_mode'" in str(error):
            raise UsageError(CANNOT_DRAW) from None
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in arguments):
            raise UsageError(f"--env_kwargs does not fit {spec.id}: {error.__cause__ or error}.") from None
        raise
    return _checked_to_draw(env) if render_mode else env


def make_from_callable(make: Callable[..., Any], options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make an env from the user's function or class, vectorised if `options.env_agents` is set."""
    arguments, signature = decode(options.env_kwargs or {}), inspect.signature(make)
    if options.envpool:
        raise UsageError("--envpool needs the id of an env that EnvPool has, not code. Use --env_agents alone.")
    own = signature.parameters.get("render_mode")
    if render_mode and (own or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())):
        arguments["render_mode"] = "rgb_array"
    elif own and own.default is own.empty:
        arguments.setdefault("render_mode", None)
    try:  # a decorator may take other arguments than the function that it wraps
        inspect.signature(make, follow_wrapped=False).bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"The env's factory cannot be called: {error}. Name its arguments in --env_kwargs, or wrap it in a "
            "function that needs none."
        ) from None
    if options.env_agents:
        return make_vector(functools.partial(make, **arguments), options.env_agents)
    return _checked_to_draw(make(**arguments)) if render_mode else make(**arguments)


def _make_ale_vector(spec: gym.envs.registration.EnvSpec, count: int, arguments: dict[str, Any]) -> Any:
    """Make ALE's vector env with its clipping of rewards in a wrapper, so that the score can be taken before it."""
    unclipped: dict[str, Any] = arguments | {"reward_clipping": False}
    env = gym.make_vec(spec, count, **unclipped)
    return gym.wrappers.vector.ClipReward(env, -1, 1) if arguments.get("reward_clipping", True) else env


def make_vector(make_env: Callable[[], Any], count: int) -> Any:
    """Make a vector env of `count` single envs, which it steps in turn."""
    return gym.vector.SyncVectorEnv([_numbered(make_env, count)] * count)


def _numbered(make: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Wrap `make` so that each of a vector env's `count` sub-envs gets its own index and seed in `env_context()`."""
    context, numbers = env_context(), itertools.count()

    def make_next(**arguments: Any) -> Any:
        number = next(numbers) % count
        index, index_in_worker = context.env_index * count + number, context.slot_index * count + number
        with building(
            dataclasses.replace(context, seed=context.seed + number, env_index=index, slot_index=index_in_worker)
        ):
            return make(**arguments)

    return make_next


def _checked_to_draw(env: Any) -> Any:
    if getattr(env, "render_mode", None) not in ("rgb_array", "rgb_array_list"):
        getattr(env, "close", lambda: None)()
        raise UsageError(CANNOT_DRAW)
    return env
