"""Env families: envs that share a constructor, flags and tuned defaults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sf_core.errors import UsageError


@dataclass(frozen=True)
class NoOptions:
    """Envs without flags"""


@dataclass(frozen=True)
class EnvFamily:
    """A package announces one under the entry point `sample_forge.env_families`."""

    names: Sequence[str]
    make: Callable[[str, Any, str | None], Any]  # (name, options, render_mode)
    options: type = NoOptions  # a frozen dataclass of flags; its docstring is the family's title
    defaults: Mapping[str, object] = field(default_factory=dict)
    encoder_names: Mapping[str, str] = field(default_factory=dict)  # observation key: its encoder's checkpoint name
    register: Callable[[str], None] | None = None  # given an id that Gymnasium lacks, may import what registers it
    presets: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # by name; each wins over `defaults`

    def defaults_under(self, preset: str) -> dict[str, object]:
        if preset and preset not in self.presets:
            known = f"It has: {', '.join(self.presets)}." if self.presets else "It has none, so leave the flag out."
            raise UsageError(f"This env's family has no --preset={preset}. {known}")
        return {**self.defaults, **self.presets.get(preset, {})}
