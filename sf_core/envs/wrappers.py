"""Looking through an env's wrappers, and making those that other libraries use mean the same here.

Methods are replaced on the wrappers themselves, because a new layer between two would hide one from the other.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from sf_core.envs.own_returns import is_pettingzoo, report_own_returns
from sf_core.errors import UsageError

# The attributes in which wrappers keep the env that they wrap.
INNER = ("env", "venv", "vec_env", "par_env", "aec_env", "envs", "vec_envs")

# By the flag that does their job: the wrappers that standardise, and those that commonly clip the result.
NORMALIZERS: dict[str, tuple[type, ...]] = {
    "normalize_input": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "normalize_returns": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
TRANSFORMS: dict[str, tuple[type, ...]] = {
    "normalize_input": (wrappers.TransformObservation, wrappers.vector.TransformObservation),
    "normalize_returns": (
        *(wrappers.TransformReward, wrappers.vector.TransformReward),
        *(wrappers.ClipReward, wrappers.vector.ClipReward),
    ),
}
RECORD_SCORES = ("RecordEpisodeStatistics", "Monitor")  # by convention, the env's own rewards are what these see


def layers_of(env: Any, every_copy: bool = False) -> list[Any]:
    """List the env and everything that it wraps. Of a vector env's copies, by default only the first is followed."""
    return list(_layers(env, None if every_copy else 1, set()))


def _layers(held: Any, copies: int | None, seen: set[int]) -> Iterator[Any]:
    for env in held[:copies] if isinstance(held, list | tuple) else [held]:
        if hasattr(env, "__dict__") and id(env) not in seen:
            seen.add(id(env))
            yield env
            for name in INNER:
                yield from _layers(vars(env).get(name), copies, seen)


def chain_of(env: Any) -> list[Any]:
    """List Gymnasium's wrappers from the outside in, and then the env or vector env that they wrap."""
    chain = [env]
    while isinstance(chain[-1], gym.Wrapper | VectorWrapper):
        chain.append(chain[-1].env)
    return chain


def adapted(env: Any, normalizing_flags: Collection[str] | None, own: Any = None) -> Any:
    """Have an env report its own return beside any rewards that its wrappers change, and turn off their normalisers.

    `normalizing_flags` are those of NORMALIZERS that are on, or None to keep the wrappers' statistics running. `own` is
    a layer outside which every wrapper counts as one for learning.
    """
    chain = chain_of(env)
    chain[-1] = _with_adapted_copies(chain[-1], normalizing_flags)
    if len(chain) > 1:
        chain[-2].env = chain[-1]
    if normalizing_flags is not None:
        _turn_off_normalizers(chain, normalizing_flags)

    layers = list(itertools.takewhile(is_pettingzoo, layers_of(env))) or chain
    inner = [
        layer
        for depth, (wrapper, layer) in enumerate(itertools.pairwise(layers))
        if _changes_rewards(wrapper) or layer is own or (depth and type(wrapper).__name__ in RECORD_SCORES)
    ]
    if inner:
        report_own_returns(layers[0], inner[-1])
    return chain[0]


def _changes_rewards(wrapper: Any) -> bool:
    """Judge by the class, or by its name, since PettingZoo and SuperSuit have no base class for such wrappers."""
    return isinstance(wrapper, gym.RewardWrapper | VectorRewardWrapper) or "reward" in type(wrapper).__name__.lower()


def _with_adapted_copies(env: Any, normalizing_flags: Collection[str] | None) -> Any:
    if isinstance(env, AsyncVectorEnv) and _may_need_adapting(env):
        env.close()  # its copies are in other processes, so they are made again
        makers = [functools.partial(_make_adapted, make, normalizing_flags) for make in env.env_fns]
        return AsyncVectorEnv(makers, env.shared_memory, env.copy, autoreset_mode=env.autoreset_mode)
    held = vars(env) if isinstance(env, VectorEnv) else {}
    if isinstance(env, SyncVectorEnv):
        env.envs = [adapted(copy, normalizing_flags) for copy in env.envs]
    elif "vec_envs" in held:  # this and the next are SuperSuit's
        env.vec_envs = [adapted(copy, normalizing_flags) for copy in env.vec_envs]
    elif "par_env" in held:
        env.par_env = adapted(env.par_env, normalizing_flags)
    return env


def _may_need_adapting(env: AsyncVectorEnv) -> bool:
    names = env.call("__str__")[0].lower()
    words = ("reward", "normalize", *map(str.lower, RECORD_SCORES))
    return any(word in names for word in words) or env.call("has_wrapper_attr", "reward")[0]


def _make_adapted(make: Callable[[], Any], normalizing_flags: Collection[str] | None) -> Any:
    return adapted(make(), normalizing_flags)


def _turn_off_normalizers(chain: list[Any], normalizing_flags: Collection[str]) -> None:
    """Make Gymnasium's normalisers pass their values on unchanged, since no checkpoint would hold their statistics.

    One that is frozen already is a fixed function, and stays. Another library's is refused.
    """
    for flag, kinds in NORMALIZERS.items():
        for depth, layer in enumerate(chain):
            if not (isinstance(layer, kinds) and vars(layer)["_update_running_mean"]):
                continue
            if flag not in normalizing_flags:
                raise UsageError(f"No checkpoint would hold {type(layer).__name__}'s statistics. Set --{flag}=True.")
            setattr(layer, "update_running_mean", False)  # noqa: B010
            for statistics in _running_statistics(layer):
                statistics.mean, statistics.var = statistics.mean * 0, statistics.var * 0 + 1
            for outer in chain[:depth]:
                if type(outer) in TRANSFORMS[flag]:
                    _turn_off_clipping(outer, layer)

    for layer in layers_of(chain[0])[:-1]:
        is_frozen = not (getattr(layer, "update_running_mean", True) and getattr(layer, "training", True))
        if _running_statistics(layer) and not is_frozen:
            raise UsageError(
                f"{type(layer).__name__} keeps running statistics that no checkpoint would hold, so the saved agent "
                "would meet another env. Leave it out: --normalize_input and --normalize_returns do that job."
            )


def _turn_off_clipping(transform: Any, normalizer: Any) -> None:
    """Turn off a transform that only clips standardised values, since it would now clip raw ones."""
    holder = getattr(transform, "wrapper", transform)  # a vector's ClipReward holds the single one
    shape = transform.observation_space.shape if "Observation" in type(transform).__name__ else ()
    for small in (np.full(shape, -0.9), np.full(shape, 0.9)):
        if np.shape(result := holder.func(small)) != shape or not np.allclose(result, small):
            raise UsageError(
                f"{type(transform).__name__} works on what {type(normalizer).__name__} gives, whose statistics no "
                "checkpoint would hold. Leave both out: --normalize_input and --normalize_returns standardise."
            )
    holder.func = _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _running_statistics(layer: Any) -> list[Any]:
    """List the objects with a mean, a variance and a count that a wrapper holds, as normalisers of any library do."""
    held = [each for value in vars(layer).values() for each in (value.values() if type(value) is dict else [value])]
    objects = (each for each in (layer, *held) if not isinstance(each, type | ModuleType | gym.Env) or each is layer)
    return [
        each
        for each in objects
        if {"mean", "var", "count"} <= {str(name).removeprefix("running_") for name in getattr(each, "__dict__", ())}
    ]
