"""Checks on saved values that could run code or name a file. They must be typed again, unless they are the user's own.

A run's config holds a signature for each such value that its user typed. The key is kept outside every run.
"""

import contextlib
import hmac
import json
import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sf_core.config.keywords import is_array
from sf_core.envs.registry import is_label
from sf_core.envs.wrappers import NamedWrapper
from sf_core.errors import UsageError
from sf_core.storage.folder import RunFolder

SIGNATURES_KEY = "signatures"
WITHHELD = "<withheld>"  # This stands for a value that was not published.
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
        text = shlex.quote(value if isinstance(value, str) else json.dumps(value))
        if WITHHELD in text:
            raise UsageError(f"This run's {name} was not all published. Type --{name}={text} with your own values.")
        if may_hold_a_path(value):
            raise UsageError(
                f"This run's {name} may name a file. If you trust it, type --{name}={text} again, with your own paths."
            )


def check_wrappers_were_typed(wrappers: Sequence[str]) -> None:
    """Raise UsageError if saved wrappers import a module or may name a file. Call it only if the flag is not typed."""
    imports = any(NamedWrapper.parse(each).module for each in wrappers)
    if imports or any(may_name_a_file(NamedWrapper.parse(each)) for each in wrappers):
        raise UsageError(
            f"This run's wrappers {'import a Python module' if imports else 'may name a file'}. "
            f"If you trust them, type --env_wrappers {shlex.join(wrappers)} again."
        )


def may_name_a_file(wrapper: NamedWrapper) -> bool:
    # RecordVideo takes a folder.
    return may_hold_a_path([wrapper.arguments, wrapper.keywords]) or wrapper.name == "RecordVideo"


def may_hold_a_path(value: Any) -> bool:
    """Return whether a nested value holds any text other than plain words."""
    if isinstance(value, dict):
        return not is_array(value) and may_hold_a_path(list(value.values()))
    if isinstance(value, list | tuple | set):
        return any(map(may_hold_a_path, value))
    return isinstance(value, str | bytes) and not _PLAIN_TEXT.fullmatch(str(value))


def signatures_of(config: Mapping[str, Any], names: Iterable[str], folder: RunFolder) -> dict[str, str]:
    """Sign each named value of a config as this user's own. The signatures hold in that folder, and in no copy."""
    place = folder.path.stat().st_ino if folder.path.is_dir() else None
    return {name: keyed_hash(json.dumps([place, name, config[name]])) for name in names if name in config}


def signed_names(config: Mapping[str, Any], folder: RunFolder) -> list[str]:
    """List the values of a folder's config that this user has signed there."""
    claimed = config[SIGNATURES_KEY] if isinstance(config.get(SIGNATURES_KEY), dict) else {}
    return [name for name, signature in signatures_of(config, claimed, folder).items() if claimed[name] == signature]


def keyed_hash(text: str) -> str:
    """Hash a text with this user's secret key, so that nobody else can forge the result or guess the text from it."""
    return hmac.new(_user_key(), text.encode(errors="replace"), "sha256").hexdigest()[:32]


def _user_key() -> bytes:
    """Read the key, making it at the first use. Without a home to keep it in, no signature will hold."""
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "sample-forge", "key").expanduser()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as file, contextlib.suppress(FileExistsError):
                file.write(secrets.token_bytes(32))
                file.flush()
                os.link(file.name, path)  # Of two first runs, one wins.
        return path.read_bytes() or secrets.token_bytes(32)
    except (OSError, RuntimeError):
        return secrets.token_bytes(32)
