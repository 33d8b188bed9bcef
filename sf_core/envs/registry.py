"""From an env's name to a way of making it. Families announce themselves through an entry point."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

import gymnasium as gym

from sf_core.errors import UsageError, did_you_mean

ENTRY_POINT_GROUP = "sample_forge.env_families"


@dataclass(frozen=True)
class NoOptions:
    """The options of a family that has no flags of its own."""


@dataclass(frozen=True)
class EnvFamily:
    """Envs that share a constructor, flags and tuned defaults."""

    names: Sequence[str]
    make: Callable[[str, Any, str | None], gym.Env]  # (name, options, render_mode)
    options: type = NoOptions  # a frozen dataclass of flags
    defaults: Mapping[str, object] = field(default_factory=dict)
    encoder_names: Mapping[str, str] = field(default_factory=dict)  # observation key: its encoder's checkpoint name


@functools.cache
def installed_families() -> tuple[EnvFamily, ...]:
    return tuple(entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP))


def family_of(name: str) -> EnvFamily:
    """The family that makes `name`. This imports no module that the name mentions."""
    return next((family for family in installed_families() if name in family.names), _GYMNASIUM)


def env_factory(name: str, options: Any, render_mode: str | None = None) -> Callable[[], gym.Env]:
    """A callable that makes the env in any process. Refuses an unknown name."""
    family = family_of(name)
    if family is not _GYMNASIUM:
        return functools.partial(family.make, name, options, render_mode)
    # The spec travels with the factory, so an env registered only in this process works in the workers.
    return functools.partial(_make_from_spec, _gymnasium_spec(name), render_mode)


def _gymnasium_spec(name: str) -> gym.envs.registration.EnvSpec:
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(f"--env={name} cannot be imported: {error}. Install it or put it on PYTHONPATH.") from None
    if env_id not in gym.registry:
        known = [*(each for family in installed_families() for each in family.names), *gym.registry]
        hint = did_you_mean(env_id, known, "Give one of our env names, a Gymnasium id, or module:Id.")
        if not installed_families():
            hint += " Our own envs are found only once sample-forge is installed: run `pip install -e .` in its folder."
        raise UsageError(f"Unknown env {name!r}. {hint}")
    return gym.registry[env_id]


def _make_from_spec(spec: gym.envs.registration.EnvSpec, render_mode: str | None) -> gym.Env:
    # Not every constructor takes render_mode, so it is passed only when frames are wanted.
    return gym.make(spec) if render_mode is None else gym.make(spec, render_mode=render_mode)


_GYMNASIUM = EnvFamily((), lambda name, options, render_mode: env_factory(name, options, render_mode)())
