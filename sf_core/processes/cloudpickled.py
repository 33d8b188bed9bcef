"""Sending the user's code to other processes, including lambdas and classes from a script or a notebook."""

import contextlib
import functools
import io
import marshal
import os
import types
import warnings
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import cloudpickle
import gymnasium as gym

from sf_core.envs.registry import self_contained
from sf_core.errors import UsageError

Value = TypeVar("Value")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # Cloudpickle drops the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def send_script_code_by_value() -> None:
    """Make multiprocessing pickle the functions and classes of `__main__` by value.

    An env may start processes of its own from a worker, whose `__main__` is not the user's script.
    """

    def reduce(pickler: object, value: object) -> Any:
        if isinstance(value, types.FunctionType | type) and value.__module__ == "__main__":
            return cloudpickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


class CloudpickleWrapper(Generic[Value]):
    """Holds a value that is pickled with cloudpickle. `what` names it in an error message.

    It is unpickled only when `value` is first read, where a failure can be reported.
    """

    def __init__(self, value: Value, what: str) -> None:
        self.value = value
        self._what = what

    @functools.cached_property
    def value(self) -> Value:
        return cloudpickle.loads(self._pickled)

    @functools.cached_property
    def _pickled(self) -> bytes:
        try:
            _Pickler(pickled := io.BytesIO()).dump(self.value)
        except Exception as error:  # A __reduce__ may raise anything.
            raise UsageError(
                f"{self._what} cannot be sent to another process ({error}). Create open files, locks and "
                "simulators inside it, not outside; or use serial_mode=True."
            ) from error
        return pickled.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}


class SentException(CloudpickleWrapper[BaseException | None]):
    """An exception on its way to the runner, where it becomes the cause of a `RunError`."""

    def __init__(self, error: BaseException | None) -> None:
        super().__init__(error, "The exception")

    def __getstate__(self) -> dict[str, Any]:
        with contextlib.suppress(UsageError):
            return super().__getstate__()
        return {"value": None}

    def received(self) -> BaseException | None:
        """Return the exception, or None if it could not be pickled or rebuilt.

        It has no traceback, whose frames would keep a serial run's shared memory.
        """
        with contextlib.suppress(Exception):
            return self.value and self.value.with_traceback(None)
        return None


class SentRegistry:
    """Gymnasium's registry on its way to another process, where `gym.make` may be given an id of the user's."""

    def __init__(self) -> None:
        self._registered = [CloudpickleWrapper(self_contained(spec), spec.id) for spec in gym.registry.values()]
        self._registered_in = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        sendable = []
        for spec in self._registered:
            with contextlib.suppress(UsageError):  # This is most likely an id that the run never uses.
                spec.__getstate__()
                sendable.append(spec)
        return {**vars(self), "_registered": sendable}

    def register(self) -> None:
        """Register the ids, unless this process has them already."""
        if self._registered_in != os.getpid():
            self._registered_in = os.getpid()
            # A module that is imported later registers its own ids again.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            for spec in self._registered:
                with contextlib.suppress(Exception):
                    gym.registry[spec.value.id] = spec.value


class CloudpickledEnvFactory:
    """An env factory that can be sent to another process, with the ids that it may need."""

    def __init__(self, make_env: Callable[[], Any]) -> None:
        self._make_env = CloudpickleWrapper(make_env, "The env")
        self._registry = SentRegistry()
        self._last_made: list[object] = []

    def __call__(self) -> Any:
        self._registry.register()
        env = self._make_env.value()
        made = getattr(env, "unwrapped", env)
        if any(made is last for last in self._last_made):  # The batch would step one env as if it were several.
            raise UsageError(
                "The env's factory returned the same env twice. Build a new one inside it: `lambda: MyEnv()`, "
                "not `lambda: env`."
            )
        self._last_made = [made]
        return env
