"""What the author of an env uses: the family that names it, and the context that it is built in."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sf_core.config import sample_factory
from sf_core.config.algorithm import Values
from sf_core.errors import UsageError

BASIC_PRESET = "basic"


@dataclass(frozen=True)
class NoOptions:
    """Envs without flags"""


def _file_alone(path: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes()}


@dataclass(frozen=True)
class EnvFamily:
    """A set of named envs with their constructor, flags and default hyperparameters.

    A package registers one under the entry point `sample_forge.env_families`.
    """

    names: Sequence[str]
    make: Callable[[str, Any, str | None], Any]  # (name, options, render_mode)
    options: type = NoOptions  # This is a frozen dataclass of flags, whose docstring is the family's title.
    defaults: Values = field(default_factory=dict)
    # It maps an observation's key to its encoder's name in a checkpoint.
    encoder_names: Mapping[str, str] = field(default_factory=dict)
    # It is given an id that Gymnasium lacks, and may import what registers it.
    register: Callable[[str], None] | None = None
    # By name: values, or a function of (name, options) that gives them. Each overrides `defaults`, except
    # "sample_factory", which every family has, and which starts from Sample Factory's defaults instead.
    presets: Mapping[str, Values | Callable[[str, Any], Values]] = field(default_factory=dict)
    # By an env's name, or by `suffix`: values that override `defaults` there, unless one of `presets` is chosen.
    env_defaults: Mapping[str, Values] = field(default_factory=dict)
    # A name with this ending, such as ".cfg", is the path of a file that describes one of the family's envs.
    suffix: str = ""
    # Given such a path, it returns the contents of that file and of those that it needs, by name. A run keeps them.
    files: Callable[[Path], Mapping[str, bytes]] = _file_alone

    def is_file(self, name: str) -> bool:
        return bool(self.suffix) and name.lower().endswith(self.suffix)

    @property
    def preset_names(self) -> list[str]:
        return sorted({*self.presets, BASIC_PRESET, sample_factory.PRESET})

    def defaults_under(self, preset: str, name: str, options: Any) -> dict[str, object]:
        """Return the flag defaults for the env `name`, with `preset` applied if it is not empty."""
        if preset and preset not in self.preset_names:
            raise UsageError(f"This env's family has no --preset={preset}. It has: {', '.join(self.preset_names)}.")
        is_theirs = preset == sample_factory.PRESET
        base = sample_factory.DEFAULTS if is_theirs else self.defaults
        of_the_env = self.env_defaults.get(self.suffix if self.is_file(name) else name, {})
        overrides = self.presets.get(preset, {} if is_theirs else of_the_env)
        return {**base, **(overrides(name, options) if callable(overrides) else overrides)}


@dataclass(frozen=True)
class EnvContext:
    """The indices, seed and device of one env in a run."""

    worker_index: int = 0
    slot_index: int = 0  # This counts among the envs of its worker.
    env_index: int = 0  # This counts among all the envs of the run.
    seed: int = 0  # Its first reset is given this seed.
    training: bool = False  # It is false in the start-up check, evaluation and playback.
    device: str = "cpu"  # An env that lives on a GPU should use this one, such as "cuda:1".
    probing: bool = False  # It is true in the start-up check, which plays at random.


_current = ContextVar("env_context", default=EnvContext())  # noqa: B039


def env_context() -> EnvContext:
    """Return the context of the env that is being built. Call it in the env's constructor or factory."""
    return _current.get()


@contextlib.contextmanager
def building(context: EnvContext) -> Iterator[None]:
    """Make `env_context()` return `context` inside the block."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
