"""From an env's name to a way of making it."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

import gymnasium as gym

from sf_core.envs.family import EnvFamily
from sf_core.envs.gymnasium_envs import GymnasiumOptions, make_from_callable, make_registered
from sf_core.errors import UsageError, did_you_mean

ENTRY_POINT_GROUP = "sample_forge.env_families"

Env = str | Callable[..., Any]  # a name, or what makes one

# It has no names: it takes every env that no other family does.
GYMNASIUM = EnvFamily((), lambda name, options, mode: env_factory(name, options, mode)(), GymnasiumOptions)


_offered: list[EnvFamily] = []


@contextlib.contextmanager
def offering(family: EnvFamily) -> Iterator[None]:
    """Meanwhile, a family that was made at run time wins over the installed ones."""
    _offered.insert(0, family)
    try:
        yield
    finally:
        _offered.remove(family)


@functools.cache
def installed_families() -> tuple[EnvFamily, ...]:
    return (GYMNASIUM, *(entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)))


def installed_options() -> list[type]:
    return [family.options for family in installed_families()]


def family_of(name: str) -> EnvFamily:
    """The family that makes `name`. This imports no module that the name mentions."""
    return next((family for family in (*_offered, *installed_families()) if name in family.names), GYMNASIUM)


def name_of(env: Any) -> str:
    """What a run's config calls the env. Code is never stored, so a callable leaves only a label."""
    if isinstance(env, str):
        return env
    if not callable(env):
        raise UsageError(
            f"env must be a name, or a function or class that makes an env, not {type(env).__name__}. "
            "Each worker builds its own: pass `lambda: MyEnv()`."
        )
    return f"<{getattr(getattr(env, 'func', env), '__name__', type(env).__name__).strip('<>')}>"


def is_label(name: str) -> bool:
    return name.startswith("<")


def env_factory(env: Env, options: Any, render_mode: str | None = None) -> Callable[[], Any]:
    """A callable that makes the env in any process. Refuses an unknown name."""
    if isinstance(env, str) and (family := family_of(env)) is not GYMNASIUM:
        return functools.partial(family.make, env, options, render_mode)
    found = _look_up(env) if isinstance(env, str) else env
    if callable(found):
        return functools.partial(make_from_callable, found, options, render_mode)
    return functools.partial(make_registered, self_contained(found), options, render_mode)


def self_contained(spec: gym.envs.registration.EnvSpec) -> gym.envs.registration.EnvSpec:
    """A worker's __main__ is not the user's, so "__main__:MyEnv" must travel as the class itself."""
    for role in ("entry_point", "vector_entry_point"):
        if isinstance(entry := getattr(spec, role), str) and entry.startswith("__main__:"):
            spec = copy.copy(spec)
            setattr(spec, role, _attribute(sys.modules["__main__"], entry.partition(":")[2]) or entry)
    return spec


def _attribute(module: object, dotted_name: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)


def _look_up(name: str) -> Any:
    """The spec that Gymnasium has under the id, or else the module's function or class of that name."""
    module_name, _, env_id = name.rpartition(":")
    module = _import(module_name, name) if module_name else None
    if env_id not in gym.registry and module and callable(found := _attribute(module, env_id)):  # it may be called Pong
        return found
    for family in installed_families():
        if family.register and env_id not in gym.registry:
            family.register(env_id)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if env_id in gym.registry or versions:  # as in Gymnasium, an id without a version means the newest
        return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0)

    known = [*(each for family in installed_families() for each in family.names), *gym.registry]
    hint = did_you_mean(env_id, dict.fromkeys(known), "Give one of our env names, or a Gymnasium id.")
    if not module_name and "-v" in env_id:
        hint += f" If a package registers it, name that too: --env=PACKAGE:{env_id}."
    if len(installed_families()) == 1:
        hint += " Our own envs are found only once sample-forge is installed: run `pip install -e .` in its folder."
    raise UsageError(f"Unknown env {name!r}. {hint}")


def _import(module: str, name: str) -> Any:
    if module.endswith(".py") or not all(part for part in module.split(".")) or "/" in module:
        raise UsageError(f"--env={name} must begin with a module's name, not a file's: my_package.my_module:make_env.")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"--env={name} cannot be imported: {error}. Install it or put it on PYTHONPATH.") from None
