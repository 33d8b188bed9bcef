"""What a flag is: a dataclass field with help, limits and a rule for inheriting it from a saved run."""

import ast
import contextlib
import dataclasses
import enum
import functools
import json
import logging
import math
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from sf_core.config import keywords
from sf_core.errors import UsageError, did_you_mean

log = logging.getLogger(__name__)

Section = TypeVar("Section")

MOST_ITEMS = 64
NO_VALUE = ("None", "null", ["None"])


class Inherit(enum.Enum):
    """Whether a saved run's value applies when the flag is not typed again."""

    ALWAYS = enum.auto()
    SAME_ENV = enum.auto()  # As ALWAYS, but a warm start in another env leaves it behind.
    IF_TYPED = enum.auto()  # Otherwise the value was sized for the machine that ran it, and is sized afresh.
    NEVER = enum.auto()  # A run folder may come from a stranger.
    FIXED = enum.auto()  # The value always applies and cannot change, because the saved weights depend on it.


@dataclass(frozen=True)
class Flag:
    """A flag's declaration, as `flags_of` reads it from a section."""

    name: str
    type: Any
    default: Any
    help: str
    inherit: Inherit
    before: Any  # A family's flag may give the value that stands in for it in runs that did not store it.
    at_least: float | None
    above: float | None
    at_most: float | None
    short: str | None
    shared: bool  # A family's flag may say that its text is never private, and so may be published.
    replaces: str  # In evaluation during training, a family's flag may stand in for the one of this name.

    @property
    def is_inherited(self) -> bool:
        """Whether it describes the experiment, wherever that is run."""
        return self.inherit in (Inherit.ALWAYS, Inherit.SAME_ENV, Inherit.FIXED)

    def parse(self, value: object) -> Any:
        """Convert text from a command line, or a value from JSON or Python, and check it."""
        try:
            parsed = _convert(value, self.type)
            for item in parsed if isinstance(parsed, tuple) else (parsed,):
                self._check_limits(item)
        except UsageError:
            raise
        except ValueError as expected:
            raise UsageError(f"--{self.name} must be {expected}, not {value!r:.200}.") from None
        return parsed

    def _check_limits(self, number: Any) -> None:
        if number is None:
            return
        if self.at_least is not None and number < self.at_least:
            raise ValueError(f"at least {self.at_least}")
        if self.above is not None and number <= self.above:
            raise ValueError(f"above {self.above}")
        if self.at_most is not None and number > self.at_most:
            raise ValueError(f"at most {self.at_most}")


def flag(
    default: Any,
    help: str,
    *,
    inherit: Inherit = Inherit.ALWAYS,
    before: Any = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    short: str | None = None,
    shared: bool = False,
    replaces: str = "",
) -> Any:
    """Declare a field of a frozen dataclass as a flag of the same name."""
    limits = {"at_least": at_least, "above": above, "at_most": at_most}
    metadata = {"help": help, "inherit": inherit, "before": before, "short": short, **limits}
    metadata |= {"shared": shared, "replaces": replaces}
    return dataclasses.field(default=default, metadata=metadata)


def flags_of(*sections: type) -> dict[str, Flag]:
    """Return the sections' flags by name. Of two with one name, the later wins."""
    return {each.name: each for section in sections for each in _declared_in(section)}


@functools.cache
def _declared_in(section: type) -> list[Flag]:
    hints = get_type_hints(section)
    return [
        Flag(field.name, hints[field.name], field.default, **field.metadata) for field in dataclasses.fields(section)
    ]


def evaluation_flags(*sections: type) -> dict[str, str]:
    """Map each flag that applies only to evaluation during training to the flag that it replaces there."""
    return {name: each.replaces for name, each in flags_of(*sections).items() if each.replaces}


def build_section(section: type[Section], values: Mapping[str, object]) -> Section:
    """Make a section from the values that belong to it, and its own defaults."""
    return section(**{name: spec.parse(values[name]) for name, spec in flags_of(section).items() if name in values})


def _convert(value: object, kind: Any) -> Any:
    """Convert a value to a flag's type, or raise ValueError with a description of what was expected."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        is_none = value is None or (arguments[0] is not str and isinstance(value, str | list) and value in NO_VALUE)
        return None if is_none else _convert(value, arguments[0])
    if origin is Literal:
        if not any(re.fullmatch(re.escape(choice).replace(":N", r":(0|[1-9]\d?)"), str(value)) for choice in arguments):
            raise ValueError(f"one of {', '.join(arguments)}")
        return str(value)
    if origin is tuple:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > MOST_ITEMS:
            raise ValueError(f"at most {MOST_ITEMS} values")
        return tuple(_convert(item, arguments[0]) for item in items)
    if origin is dict:
        return _convert_arguments(value, keywords.encode if kind == keywords.Keywords else _as_json)
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise ValueError("True or False")
        return str(value).lower() == "true"
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError("text")
        return os.fspath(value)
    return _convert_number(value, kind)


def _convert_arguments(value: Any, encode: Callable[[Any], Any]) -> dict[str, Any]:
    """Convert NAME=VALUE pairs or a mapping into a dict that JSON can hold."""
    arguments: dict[str, Any] = {}
    try:
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, str):
                arguments.update(item)
            elif item.lstrip().startswith("{"):
                arguments.update(_literal(item))
            else:
                name, text = item.split("=", 1)
                arguments[name] = _literal(text)
        return {str(name): encode(each) for name, each in arguments.items()}
    except UsageError:
        raise
    except (RecursionError, TypeError, ValueError):
        raise ValueError("NAME=VALUE pairs or a JSON object, of numbers, text, booleans and lists") from None


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError):
            return read(text)
    return text


def _convert_number(value: object, kind: type) -> int | float:
    expected = ValueError("a whole number" if kind is int else "a finite number")
    try:
        number = Decimal(str(value))  # This reads 4e6 and 4_000_000 exactly.
    except InvalidOperation:
        raise expected from None
    if not number.is_finite() or not math.isfinite(number) or (kind is int and number != int(number)):
        raise expected
    return kind(number)


def check_known_flags(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise UsageError(f"Unknown flag --{name}. {did_you_mean(name, known, '--help-all lists them.', '--')}")


def without_unused(typed: Mapping[str, Any], reasons: Mapping[str, str]) -> dict[str, Any]:
    """Return the typed flags less those that can have no effect, and warn of each of those with its reason."""
    for name in sorted(typed.keys() & reasons.keys()):
        log.warning("--%s has no effect, because %s.", name, reasons[name])
    return {name: value for name, value in typed.items() if name not in reasons}
