"""Checks for optional packages, which one feature needs and the base install leaves out."""

import importlib.util
import shlex
import sys
from importlib import metadata
from pathlib import Path

from sf_core.errors import UsageError


def require_extra(extra: str, module: str, feature: str) -> None:
    """Raise a UsageError with the command that installs `extra`, if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{feature} needs the {extra} extra. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return the pip command that installs an extra.

    It names the extra's own packages, so it works from any folder although sample-forge is on no package index.
    """
    lines = [line for each in metadata.distributions(name="sample-forge") for line in each.requires or ()]
    marked = (line.partition(";") for line in dict.fromkeys(lines))
    packages = [package.strip() for package, _, marker in marked if marker.strip() == f'extra == "{extra}"']
    return shlex.join(
        [sys.executable, "-m", "pip", "install", *(packages or [f"{Path(__file__).parents[1]}[{extra}]"])]
    )
