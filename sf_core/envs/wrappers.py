"""Warnings about env wrappers and methods that other libraries support and this one does not."""

import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from sf_core.envs.spec import EnvSpec

log = logging.getLogger(__name__)

# The attributes in which wrappers keep the env that they wrap.
INNER = ("env", "venv", "vec_env", "par_env", "aec_env", "envs", "vec_envs")


def warn_of_ignored_conventions(env: Any, spec: EnvSpec) -> None:
    """Warn of normalising wrappers, which no checkpoint saves, and of an `action_masks()` method, never called."""
    layers = layers_of(env)
    for layer in filter(_keeps_running_statistics, layers):
        log.warning(
            "%s keeps running statistics that no checkpoint holds, so a resumed or played agent meets another env, and "
            "scores may be scaled. Leave it out: --normalize_input and --normalize_returns do that job, and are saved.",
            type(layer).__name__,
        )
    if not spec.masks and spec.actions.choices and any(hasattr(type(layer), "action_masks") for layer in layers):
        log.warning(
            "The env's action_masks() is not called, so no action is masked. "
            "Give its result as info['action_mask'], from reset and from step."
        )


def layers_of(env: Any) -> list[Any]:
    """List the env and everything that it wraps. Of a vector env, only the first sub-env is followed."""
    return list(_layers(env, set()))


def _layers(env: Any, seen: set[int]) -> Iterator[Any]:
    env = env[0] if isinstance(env, list | tuple) and env else env
    if hasattr(env, "__dict__") and id(env) not in seen:
        seen.add(id(env))
        yield env
        for name in INNER:
            yield from _layers(vars(env).get(name), seen)


def _keeps_running_statistics(layer: Any) -> bool:
    """Detect a normalising wrapper of Gymnasium or Stable-Baselines3 by an object with a mean, variance and count."""
    held = [each for value in vars(layer).values() for each in (value.values() if type(value) is dict else [value])]
    objects = (each for each in (layer, *held) if not isinstance(each, type | ModuleType))
    names = ({str(name).removeprefix("running_") for name in getattr(each, "__dict__", ())} for each in objects)
    return any({"mean", "var", "count"} <= own for own in names)
