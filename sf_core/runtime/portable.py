"""The user's code on its way to other processes: lambdas, and classes from a script or a notebook, included."""

import contextlib
import copy
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cloudpickle
import gymnasium as gym

from sf_core.errors import UsageError

Value = TypeVar("Value")


class Portable(Generic[Value]):
    """It is unpickled only when it is first used, which is where a failure gets reported."""

    def __init__(self, value: Value, what: str) -> None:
        self.value, self._what = value, what

    @functools.cached_property
    def value(self) -> Value:
        return cloudpickle.loads(self._pickled)

    @functools.cached_property
    def _pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self.value)
        except Exception as error:  # a __reduce__ may raise anything
            raise UsageError(
                f"{self._what} cannot be sent to another process ({error}). Create open files, locks and "
                "simulators inside it, not outside; or use serial_mode=True."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}


class PortableFactory:
    """An env factory, with the ids that the user registered: it may call `gym.make` on any of them."""

    def __init__(self, make_env: Callable[[], Any]) -> None:
        self._make_env = Portable(make_env, "The env")
        self._registered = [Portable(_resolved(spec), spec.id) for spec in gym.registry.values()]
        self._registered_in = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        sendable = []
        for spec in self._registered:
            with contextlib.suppress(UsageError):  # most likely an id that this run never uses
                spec.__getstate__()
                sendable.append(spec)
        return {**vars(self), "_registered": sendable}

    def __call__(self) -> Any:
        if self._registered_in != os.getpid():
            self._registered_in = os.getpid()
            # A module that is imported later registers its own ids again.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            for spec in self._registered:
                with contextlib.suppress(Exception):
                    gym.registry[spec.value.id] = spec.value
        return self._make_env.value()


def _resolved(spec: gym.envs.registration.EnvSpec) -> gym.envs.registration.EnvSpec:
    """A worker's __main__ is not the user's, so "__main__:MyEnv" must travel as the class itself."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        name = spec.entry_point.partition(":")[2]
        spec = copy.copy(spec)
        spec.entry_point = getattr(sys.modules["__main__"], name, spec.entry_point)
    return spec
