"""The packages that an env family needs, and the base install leaves out."""

import importlib.util

from sf_core import UsageError


def require_extra(extra: str, module: str, env: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{env} needs the {extra} extra. In sample-forge's folder, run: pip install '.[{extra}]'")
