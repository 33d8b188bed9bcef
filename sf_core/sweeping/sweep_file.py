"""Reading a sweep's flags from a TOML file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sf_core.config.flags import build_section
from sf_core.config.sweep import SweepConfig
from sf_core.errors import UsageError
from sf_core.experiment.limits import read_settings_file


def with_file(path: Path, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the file's flags with the typed ones. A typed flag wins, whether or not either has it in the grid."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name a TOML file of flags, or give them as --name=value.")
    written = {"experiment": path.stem} | read_settings_file(path, tomllib.loads)
    try:
        written_grid = build_section(SweepConfig, written).grid or {}
    except UsageError as error:
        raise UsageError(f"In {path}, {error}") from None
    typed_grid = build_section(SweepConfig, typed).grid or {}
    grid = {name: values for name, values in written_grid.items() if name not in typed} | typed_grid
    return {name: value for name, value in written.items() if name not in typed_grid} | dict(typed) | {"grid": grid}
