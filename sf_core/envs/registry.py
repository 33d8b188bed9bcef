"""Resolving an env's name to its family and to a function that makes it."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.metadata import entry_points
from typing import Any

import gymnasium as gym

from sf_core.envs.family import EnvFamily
from sf_core.envs.gymnasium_envs import (
    GymnasiumOptions,
    VectorOptions,
    for_one_env,
    make_from_callable,
    make_registered,
    make_vector,
)
from sf_core.envs.wrappers import NamedWrapper, make_wrapped
from sf_core.errors import UsageError, did_you_mean

ENTRY_POINT_GROUP = "sample_forge.env_families"

Env = str | Callable[..., Any]  # This is an env's name, or a function or class that makes the env.

# It has no names: it takes every env that no other family does.
GYMNASIUM = EnvFamily((), lambda name, options, mode: _bare_factory(name, options, mode)(), GymnasiumOptions)


_temporary_families: list[EnvFamily] = []


@contextlib.contextmanager
def offering(family: EnvFamily) -> Iterator[None]:
    """Register a family for the duration of the block, ahead of the installed ones."""
    _temporary_families.insert(0, family)
    try:
        yield
    finally:
        _temporary_families.remove(family)


@functools.cache
def installed_families() -> tuple[EnvFamily, ...]:
    """Return the default family and those that packages register as entry points."""
    return (GYMNASIUM, *(entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)))


def installed_options() -> list[type]:
    """Return the flag dataclass of each installed family."""
    return [family.options for family in installed_families()]


def family_of(name: str) -> EnvFamily:
    """Return the family that makes `name`, without importing any module that the name mentions."""
    families = (*_temporary_families, *installed_families())
    return next((family for family in families if name in family.names or family.is_file(name)), GYMNASIUM)


def name_of(env: Any) -> str:
    """Return the env's name for the run's config.

    Code is never stored, so a callable gets a label such as "<MyEnv>".
    """
    if isinstance(env, str):
        return env
    if not callable(env):
        raise UsageError(
            f"env must be a name, or a function or class that makes an env, not {type(env).__name__}. "
            "Each worker builds its own: pass `lambda: MyEnv()`."
        )
    return f"<{getattr(getattr(env, 'func', env), '__name__', type(env).__name__).strip('<>')}>"


def is_label(name: str) -> bool:
    """Return whether `name` is the label of a callable, from which the env cannot be made again."""
    return name.startswith("<")


def env_factory(
    env: Env,
    options: Any,
    render_mode: str | None = None,
    wrappers: Sequence[str] = (),
    normalizing_flags: Collection[str] | None = None,
) -> Callable[[], Any]:
    """Return a callable that makes the env inside its wrappers, in any process. Raises UsageError for an unknown name.

    `normalizing_flags` is that of `wrappers.adapted`.
    """
    if wrappers and isinstance(options, VectorOptions) and options.env_agents and not options.envpool:
        single = env_factory(env, for_one_env(options), None, wrappers, normalizing_flags)
        return functools.partial(make_vector, single, options.env_agents)
    found = [
        (each, each.find(each.module and _import(each.module, f"--env_wrappers {each.text}")))
        for each in map(NamedWrapper.parse, wrappers)
    ]
    return functools.partial(make_wrapped, _bare_factory(env, options, render_mode), found, normalizing_flags)


def _bare_factory(env: Env, options: Any, render_mode: str | None) -> Callable[[], Any]:
    if isinstance(env, str) and (family := family_of(env)) is not GYMNASIUM:
        return functools.partial(family.make, env, options, render_mode)
    source = _look_up(env) if isinstance(env, str) else env
    if callable(source):
        return functools.partial(make_from_callable, source, options, render_mode)
    return functools.partial(make_registered, self_contained(source), options, render_mode)


def source_of(env: Env) -> Any:
    """Return the function or class that makes an env, or None if it is one of a family's."""
    if not isinstance(env, str):
        return env
    source = _look_up(env) if family_of(env) is GYMNASIUM else None
    return getattr(source, "entry_point", source)


def self_contained(spec: gym.envs.registration.EnvSpec) -> gym.envs.registration.EnvSpec:
    """Replace entry points such as "__main__:MyEnv" with the class itself, since a worker has another __main__."""
    for role in ("entry_point", "vector_entry_point"):
        if isinstance(entry := getattr(spec, role), str) and entry.startswith("__main__:"):
            spec = copy.copy(spec)
            setattr(spec, role, _attribute(sys.modules["__main__"], entry.partition(":")[2]) or entry)
    return spec


def _attribute(module: object, dotted_name: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)


def _look_up(name: str) -> Any:
    """Return the Gymnasium spec with this id, or else the function or class that "module:name" refers to."""
    module_name, _, env_id = name.rpartition(":")
    module = _import(module_name, f"--env={name}") if module_name else None
    # A function may have a name that looks like an id, such as Pong.
    if env_id not in gym.registry and module and callable(found := _attribute(module, env_id)):
        return found
    for family in installed_families():
        if family.register and env_id not in gym.registry:
            family.register(env_id)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if env_id in gym.registry or versions:  # As in Gymnasium, an id without a version means the newest.
        return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0)

    known = [*(each for family in installed_families() for each in family.names), *gym.registry]
    hint = did_you_mean(env_id, dict.fromkeys(known), "Give one of our env names, or a Gymnasium id.")
    if not module_name and "-v" in env_id:
        hint += f" If a package registers it, name that too: --env=PACKAGE:{env_id}."
    if len(installed_families()) == 1:
        hint += " Our own envs are found only once sample-forge is installed: run `pip install -e .` in its folder."
    raise UsageError(f"Unknown env {name!r}. {hint}")


def _import(module: str, flag: str) -> Any:
    if module.endswith(".py") or not all(part for part in module.split(".")) or "/" in module:
        raise UsageError(f"{flag} must begin with a module's name, not a file's: my_package.my_module:make_env.")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{flag} cannot be imported: {error}. Install it or put it on PYTHONPATH.") from None
