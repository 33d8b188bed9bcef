"""Checks on saved values that could run code or name a file. A run may be untrusted, so they must be typed again."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from sf_core.envs.named_wrappers import NamedWrapper
from sf_core.envs.registry import is_label
from sf_core.errors import UsageError

WITHHELD = "<withheld: it may be a local path>"

_PLAIN_TEXT = re.compile(r"[\w -]*")


def check_code_was_typed(envs: Mapping[str, str]) -> None:
    """Raise UsageError if a saved env name stands for Python code or imports a module. Pass only untyped flags."""
    for name, value in envs.items():
        if is_label(value):
            raise UsageError(
                f"This run's {name} is Python code, {value}, and code is never stored in a run. "
                f"Pass it again as {name}=, or name it with --{name}=module:function."
            )
        if ":" in value:
            raise UsageError(
                f"This run's {name} imports a Python module. If you trust it, type --{name}={value!r} again."
            )


def check_paths_were_typed(arguments: Mapping[str, Any]) -> None:
    """Raise UsageError if a saved value holds text that may be a path. Pass only untyped flags."""
    for name, value in arguments.items():
        if without_paths(value) != value:
            text = shlex.quote(value if isinstance(value, str) else json.dumps(value))
            raise UsageError(
                f"This run's {name} may name a file. If you trust it, type --{name}={text} again, with your own paths."
            )


def check_wrappers_were_typed(wrappers: Sequence[str]) -> None:
    """Raise UsageError if saved wrappers import a module or may name a file. Call it only if the flag is not typed."""
    imports = any(NamedWrapper.parse(each).module for each in wrappers)
    if imports or any(WITHHELD in each for each in wrappers_without_paths(wrappers)):
        raise UsageError(
            f"This run's wrappers {'import a Python module' if imports else 'may name a file'}. "
            f"If you trust them, type --env_wrappers {shlex.join(wrappers)} again."
        )


def wrappers_without_paths(wrappers: Sequence[str]) -> list[str]:
    """Copy wrappers, with WITHHELD in place of all the arguments of any that may name a file."""

    def shown(text: str) -> str:
        wrapper = NamedWrapper.parse(text)
        given = [list(wrapper.arguments), wrapper.keywords]
        is_plain = without_paths(given) == given and wrapper.name != "RecordVideo"  # a plain word is its folder
        return text if is_plain else f"{text.partition('(')[0]}({WITHHELD!r})"

    return [shown(text) for text in wrappers]


def without_paths(arguments: Any) -> Any:
    """Copy nested values, replacing each string that may be a path with WITHHELD."""
    if isinstance(arguments, dict):
        return {name: without_paths(value) for name, value in arguments.items()}
    if isinstance(arguments, list | tuple | set):
        return type(arguments)(map(without_paths, arguments))
    is_text = isinstance(arguments, str | bytes)
    return WITHHELD if is_text and not _PLAIN_TEXT.fullmatch(str(arguments)) else arguments
