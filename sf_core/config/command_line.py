"""Flags as a command line and as help, both derived from the sections."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from sf_core.config.flags import Flag, check_known_flags, flags_of
from sf_core.config.sample_factory import NO_EFFECT, expand_prefix
from sf_core.errors import UsageError

FamilyDefaults = Mapping[str, Mapping[str, object]]  # The keys are the families' titles.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. --help-all describes every flag.")


def parse_flags(
    arguments: Sequence[str],
    program: str,
    description: str,
    sections: Sequence[type],
    family_defaults: FamilyDefaults,
    unlisted: Sequence[type] = (),
    common: Collection[str] = (),
) -> dict[str, Any]:
    """Return the flags that were typed, as text, or print the help and exit.

    Those of `unlisted` sections are accepted but left out of the help. If some are `common`, a plain `--help` shows
    only those.
    """
    # argparse's abbreviations could become ambiguous when a flag is added, and break a saved command line.
    parser = _Parser(program, allow_abbrev=False, add_help=False)
    _add_help_options(parser)
    known = flags_of(*reversed((*sections, *unlisted)))  # Of two with one name, the first wins.
    for flag in known.values():
        _add_flag(parser, flag)
    for name in NO_EFFECT.keys() - known.keys():
        parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS)

    typed, extras = parser.parse_known_args([_spelled_out(argument, known) for argument in arguments])
    if "help" in typed:
        print(_help(program, description, sections, family_defaults, common, typed.help), end="")
        parser.exit()
    check_known_flags((extra.lstrip("-").partition("=")[0] for extra in extras if extra.startswith("--")), known)
    if extras:
        raise UsageError(f"Unexpected argument {extras[0]!r}. Flags are written --name=value.")
    return vars(typed)


def _help(
    program: str,
    description: str,
    sections: Sequence[type],
    family_defaults: FamilyDefaults,
    common: Collection[str],
    word: str | None,
) -> str:
    """Format the help for the flags with `word` in their name or topic, or for the common ones if it is None."""
    titles = "; ".join(dict.fromkeys(str(section.__doc__) for section in sections))
    is_brief = word is None and bool(common)
    epilog = f"These are the common flags. The topics for --help WORD are: {titles}." if is_brief else None
    parser = argparse.ArgumentParser(program, f"{program} [--flag=value ...]", description, epilog, add_help=False)
    _add_help_options(parser)
    listed: set[str] = set()
    for section in sections:
        group = parser.add_argument_group(section.__doc__)
        for name, flag in flags_of(section).items():
            is_shown = name in common if is_brief else (word or "").lower() in f"{section.__doc__} {name}".lower()
            if is_shown and name not in listed:
                listed.add(name)
                _add_flag(group, flag, f"{flag.help} {describe_default(flag, family_defaults)}")
    if not listed:
        raise UsageError(f"No flag or topic has {word!r} in its name. The topics are: {titles}.")
    return parser.format_help()


def _add_help_options(parser: argparse.ArgumentParser) -> None:
    shared: dict[str, Any] = {"dest": "help", "default": argparse.SUPPRESS}
    about_word = "Show this help, or the flags with WORD in their topic or name."
    parser.add_argument("-h", "--help", nargs="?", metavar="WORD", help=about_word, **shared)
    parser.add_argument("--help-all", action="store_const", const="", help="Show every flag.", **shared)


def _add_flag(group: argparse._ActionsContainer, flag: Flag, help: str = "") -> None:
    names = filter(None, (flag.short, f"--{flag.name}"))
    group.add_argument(*names, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **argument_shape(flag))


def describe_default(flag: Flag, family_defaults: FamilyDefaults) -> str:
    """Format a flag's default, followed by those of the env families that differ."""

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


def _spelled_out(argument: str, known: Collection[str]) -> str:
    name, equals, value = argument.removeprefix("--").partition("=")
    return f"--{expand_prefix(name)}{equals}{value}" if argument.startswith("--") and name not in known else argument


def argument_shape(flag: Flag) -> dict[str, Any]:
    """Return argparse's options for how many values a flag takes, and how they are shown."""
    if flag.type in (bool, bool | None):
        return {"nargs": "?", "const": "True", "metavar": "True|False"}
    if any(get_origin(kind) is dict for kind in get_args(flag.type)):
        return {"nargs": "*", "action": "extend", "metavar": "NAME=VALUE"}
    if any(get_origin(kind) is tuple for kind in (flag.type, *get_args(flag.type))):
        return {"nargs": "*", "metavar": "VALUE"}
    return {"metavar": "|".join(get_args(flag.type)) if get_origin(flag.type) is Literal else "VALUE"}
