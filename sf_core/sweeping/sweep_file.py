"""A sweep's flags from a TOML file."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sf_core.config.flags import build_section
from sf_core.config.sweep import SweepConfig
from sf_core.errors import UsageError
from sf_core.experiment.limits import MOST_CONFIG_BYTES, check_nesting, check_size


def with_file(path: Path, typed: Mapping[str, Any]) -> dict[str, Any]:
    """A typed flag wins over the file, whether either varies it or not."""
    written = {"experiment": path.stem} | _read(path)
    try:
        written_grid = build_section(SweepConfig, written).grid or {}
    except UsageError as error:
        raise UsageError(f"In {path}, {error}") from None
    typed_grid = build_section(SweepConfig, typed).grid or {}
    grid = {name: values for name, values in written_grid.items() if name not in typed} | typed_grid
    return {name: value for name, value in written.items() if name not in typed_grid} | dict(typed) | {"grid": grid}


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name a TOML file of flags, or give them as --name=value.")
    try:
        check_size("it takes", path.stat().st_size, MOST_CONFIG_BYTES)
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # editors on Windows add a byte-order mark, or save UTF-16
        values = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        check_nesting(values)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"Line {line} of {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as TOML: {error}. Correct it.") from None
    return values
