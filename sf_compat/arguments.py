"""A script's parser and its `cfg`. It has Sample Factory's defaults, and may add flags and change any default."""

import argparse
import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sf_core import UsageError, flag
from sf_core.config import sample_factory
from sf_core.config.command_line import argument_shape
from sf_core.config.commands import PLAYBACK_SECTIONS
from sf_core.config.flags import Flag, flags_of
from sf_core.processes.machine import Cpus
from sf_core.settings.algorithms import training_flags

TRAINING = training_flags()
PLAYBACK = flags_of(*reversed(PLAYBACK_SECTIONS))


@dataclass(frozen=True)
class ForTheEnv:
    env_frameskip: int = flag(1, "Frames that the env makes each action last.", at_least=1)
    env_framestack: int = flag(1, "For the env to read.")
    pixel_format: str = flag("CHW", "For the env to read.")


@dataclass(frozen=True)
class OftenRead:
    """Flags without effect, whose values scripts look at."""

    batched_sampling: bool = flag(False, argparse.SUPPRESS)


class Cfg(argparse.Namespace):
    """Every flag as an attribute. One that the script sets after parsing counts as typed."""

    __slots__ = ("added_by_script", "as_parsed")  # This keeps them out of vars(cfg).
    as_parsed: dict[str, Any]
    added_by_script: set[str]

    def typed(self) -> dict[str, Any]:
        changed = {name: value for name, value in vars(self).items() if value != self.as_parsed.get(name, Cfg)}
        return self.cli_args | changed

    def untyped(self) -> dict[str, Any]:
        left_out = {"cli_args", *self.typed()}
        return {name: value for name, value in vars(self).items() if name not in left_out}


class Parser(argparse.ArgumentParser):
    def __init__(self, evaluation: bool) -> None:
        super().__init__(allow_abbrev=False, conflict_handler="resolve")  # A script's flag may have a name of ours.
        for name in sample_factory.NO_EFFECT:
            self.add_argument(f"--{name}", nargs="*", action=_Unused, help=argparse.SUPPRESS)
        self.add_flags((PLAYBACK if evaluation else {}) | TRAINING | flags_of(ForTheEnv, OftenRead))
        self.set_defaults(**stock_defaults())

    def add_flags(self, flags: Mapping[str, Flag]) -> None:
        for name, spec in flags.items():
            shape: dict[str, Any] = argument_shape(spec) | {
                "action": _Checked,
                "default": spec.default,
                "help": spec.help.replace("%", "%%"),
            }
            vars(self.add_argument(f"--{name}", **shape))["flag"] = spec


class _Unused(argparse.Action):
    """Accepts a flag that has no effect here."""

    def __call__(self, parser: argparse.ArgumentParser, into: argparse.Namespace, text: Any, _: Any = None) -> None:
        setattr(into, self.dest, text)


class _Checked(argparse.Action):
    flag: Flag

    def __call__(self, parser: argparse.ArgumentParser, into: argparse.Namespace, text: Any, _: Any = None) -> None:
        try:
            setattr(into, self.dest, as_scripts_have_it(self.flag.parse(text)))
        except UsageError as error:
            parser.error(str(error))


def added_by_script(parser: argparse.ArgumentParser) -> set[str]:
    """Return the flags that a script has declared itself. One may have a name of ours, and another meaning."""
    return {action.dest for action in parser._actions if not isinstance(action, _Checked | _Unused)}


def stock_defaults() -> dict[str, Any]:
    defaults = sample_factory.DEFAULTS | {"num_workers": Cpus.detect().usable}
    return {name: as_scripts_have_it(value) for name, value in defaults.items()}


def as_scripts_have_it(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def parse_sf_args(argv: Sequence[str] | None = None, evaluation: bool = False) -> tuple[Parser, argparse.Namespace]:
    """The parser, and the flags that it knows so far."""
    parser = Parser(evaluation)
    arguments = sys.argv[1:] if argv is None else argv
    return parser, parser.parse_known_args([each for each in arguments if each not in ("-h", "--help")])[0]


def parse_full_cfg(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> Cfg:
    cfg = parser.parse_args(argv, Cfg())
    # An attribute that is there already gets no default, so those that keep this very list were not typed.
    untyped: list[object] = []
    again = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(cfg), untyped)))
    cfg.cli_args = {name: getattr(cfg, name) for name, value in vars(again).items() if value is not untyped}
    cfg.as_parsed = {name: copy.copy(value) if isinstance(value, list) else value for name, value in vars(cfg).items()}
    cfg.added_by_script = added_by_script(parser)
    return cfg
