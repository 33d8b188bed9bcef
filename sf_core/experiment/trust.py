"""Checks on saved values that could run code or name a file. A run may be untrusted, so they must be typed again."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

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


def without_paths(arguments: Any) -> Any:
    """Copy nested values, replacing each string that may be a path with WITHHELD."""
    if isinstance(arguments, dict):
        return {name: without_paths(value) for name, value in arguments.items()}
    if isinstance(arguments, list):
        return [without_paths(value) for value in arguments]
    return WITHHELD if isinstance(arguments, str) and not _PLAIN_TEXT.fullmatch(arguments) else arguments
