"""Flags as a command line and as help, both derived from the sections."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from sf_core.config.flags import Flag, flags_of
from sf_core.config.resolve import check_known_flags
from sf_core.config.sample_factory import NO_EFFECT, expand_prefix
from sf_core.errors import UsageError

FamilyDefaults = Mapping[str, Mapping[str, object]]  # by the family's title


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. --help describes every flag.")


def parse_flags(
    arguments: Sequence[str],
    program: str,
    description: str,
    sections: Sequence[type],
    family_defaults: FamilyDefaults,
    unlisted: Sequence[type] = (),
) -> dict[str, Any]:
    """The flags that were typed, as text. Those of `unlisted` sections are accepted but left out of the help."""
    # argparse's abbreviations could become ambiguous when a flag is added, and break a saved command line.
    parser = _Parser(program, f"{program} [--flag=value ...]", description, allow_abbrev=False)
    known: set[str] = set()
    for section in dict.fromkeys((*sections, *unlisted)):
        group = parser.add_argument_group(section.__doc__) if section in sections else parser
        for flag in flags_of(section).values():
            if flag.name not in known:
                known.add(flag.name)
                described = f"{flag.help} {describe_default(flag, family_defaults)}".replace("%", "%%")
                help = described if section in sections else argparse.SUPPRESS
                names = filter(None, (flag.short, f"--{flag.name}"))
                group.add_argument(*names, default=argparse.SUPPRESS, help=help, **argument_shape(flag))
    for name in NO_EFFECT.keys() - known:
        parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)

    typed, extras = parser.parse_known_args([_spelled_out(argument, known) for argument in arguments])
    check_known_flags((extra.lstrip("-").partition("=")[0] for extra in extras if extra.startswith("--")), known)
    if extras:
        raise UsageError(f"Unexpected argument {extras[0]!r}. Flags are written --name=value.")
    return vars(typed)


def describe_default(flag: Flag, family_defaults: FamilyDefaults) -> str:
    def show(value: object) -> str:
        return " ".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value)

    if flag.default is None or flag.default == "":
        return ""
    tuned = [
        f"; {title}: {show(values[flag.name])}"
        for title, values in family_defaults.items()
        if values.get(flag.name, flag.default) != flag.default
    ]
    return f"[{show(flag.default)}{''.join(tuned)}]"


def _spelled_out(argument: str, known: set[str]) -> str:
    name, equals, value = argument.removeprefix("--").partition("=")
    return f"--{expand_prefix(name)}{equals}{value}" if argument.startswith("--") and name not in known else argument


def argument_shape(flag: Flag) -> dict[str, Any]:
    if flag.type is bool:
        return {"nargs": "?", "const": "True", "metavar": "True|False"}
    if any(get_origin(kind) is dict for kind in get_args(flag.type)):
        return {"nargs": "*", "action": "extend", "metavar": "NAME=VALUE"}
    if any(get_origin(kind) is tuple for kind in (flag.type, *get_args(flag.type))):
        return {"nargs": "*", "metavar": "VALUE"}
    return {"metavar": "|".join(get_args(flag.type)) if get_origin(flag.type) is Literal else "VALUE"}
