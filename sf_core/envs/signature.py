"""Short texts that tell one env or model from another, where both are the user's code and so have no name."""

import contextlib
import functools
import hashlib
import inspect
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from sf_core.config import keywords
from sf_core.envs.wrappers import layers_of
from sf_core.errors import UsageError

PLAIN = (*keywords.PLAIN, list, tuple, dict)
LEFT_OUT = {"seed", "render_mode"}
OUR_PACKAGES = (str(Path(__file__).parents[2] / name) for name in ("sf_core", "sf_envs", "sf_compat"))
LIBRARY_FOLDERS = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    *OUR_PACKAGES,
)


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


def hash_of_code(*parts: Any) -> str:
    """Hash the user's own functions and classes among `parts`, with the constants that a function is given.

    Comments and layout do not count, nor does the code of installed libraries. It is empty if none is the user's.
    """
    described = [text for part in parts for text in _describe_code(part)]
    return short_hash(repr(described)) if described else ""


def _describe_code(part: Any) -> Iterator[str]:
    if isinstance(part, functools.partial):
        yield from _describe_code(part.func)
        yield repr([list(map(_constant, part.args)), {name: _constant(each) for name, each in part.keywords.items()}])
    elif isinstance(part, type):
        members = (member for base in part.__mro__ for _, member in sorted(vars(base).items()))
        yield from (_constant(member.__code__) for member in members if _is_users_function(member))
    elif _is_users_function(part):
        values = {name: part.__globals__.get(name) for name in part.__code__.co_names}
        with contextlib.suppress(ValueError):  # A variable that it closes over has no value yet.
            values |= inspect.getclosurevars(part).nonlocals
        values |= {**(part.__kwdefaults__ or {}), "": part.__defaults__}
        constants = {name: _constant(values[name]) for name in sorted(values.keys() - LEFT_OUT)}
        yield repr([_constant(part.__code__), {name: text for name, text in constants.items() if text}])


def _is_users_function(part: Any) -> bool:
    return inspect.isfunction(part) and not part.__code__.co_filename.startswith(LIBRARY_FOLDERS)


def _constant(value: Any) -> str:
    """Describe code, an array or an immutable value in the same way in every process. Anything else is empty."""
    if isinstance(value, CodeType):
        return repr([value.co_code, value.co_names, _constant(value.co_consts)])
    if isinstance(value, tuple | frozenset):
        return repr(sorted(map(_constant, value)) if isinstance(value, frozenset) else list(map(_constant, value)))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return hashlib.sha256(value.tobytes()).hexdigest()
    return repr(value) if isinstance(value, int | float | str | np.number) else ""


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _arguments_of(layer: Any) -> dict[str, Any]:
    held = {name.lstrip("_"): value for name, value in vars(layer).items()}
    with contextlib.suppress(TypeError, ValueError):  # A compiled class has no signature.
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
