"""The packages that one feature needs, and the base install leaves out."""

import importlib.util

from sf_core.errors import UsageError


def require_extra(extra: str, module: str, feature: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{feature} needs the {extra} extra. In sample-forge's folder, run: pip install '.[{extra}]'")
