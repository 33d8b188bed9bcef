"""A short text that tells one env from another, where both are the user's code and so have no name in the config."""

import contextlib
import hashlib
import inspect
from typing import Any

import numpy as np

from sf_core.config import keywords
from sf_core.envs.wrappers import layers_of
from sf_core.errors import UsageError

PLAIN = (*keywords.PLAIN, list, tuple, dict)
LEFT_OUT = {"seed", "render_mode"}


def signature_of(env: Any) -> str:
    """Return a new env's id or class, and a hash of its spaces, its wrappers and their constructors' arguments.

    An argument counts if Gymnasium's spec records it, or if it is plain data that is kept under its own name.
    """
    if not (layers := layers_of(env)):
        return type(env).__name__
    spec = vars(layers[-1]).get("spec")
    described = [(type(layer).__name__, _plain(_arguments_of(layer))) for layer in layers]
    both = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    contents = described, _plain(getattr(spec, "kwargs", {})), [str(each) for each in both if not callable(each)]
    return f"{getattr(spec, 'id', type(layers[-1]).__name__)} {short_hash(repr(contents))}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _arguments_of(layer: Any) -> dict[str, Any]:
    held = {name.lstrip("_"): value for name, value in vars(layer).items()}
    with contextlib.suppress(TypeError, ValueError):  # a compiled class has no signature
        return {name: held[name] for name in inspect.signature(type(layer)).parameters if name in held}
    return {}


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if name not in LEFT_OUT and (type(value) in PLAIN or type(value).__module__ == "numpy"):
            with contextlib.suppress(UsageError, RecursionError):
                kept[name] = keywords.encode(value)
    return kept
