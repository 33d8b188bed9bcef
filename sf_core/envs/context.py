"""What an env can find out about the run while it is being built: its indices, seed and device."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class EnvContext:
    """The indices, seed and device of one env in a run."""

    worker_index: int = 0
    slot_index: int = 0  # among the envs of its worker
    env_index: int = 0  # among all the envs of the run
    seed: int = 0  # what its first reset is given
    training: bool = False  # false in the start-up check, evaluation and playback
    device: str = "cpu"  # for an env that lives on a GPU: PyTorch's name for the one to use, such as "cuda:1"


_current = ContextVar("env_context", default=EnvContext())  # noqa: B039


def env_context() -> EnvContext:
    """Return the context of the env that is being built. Call it in the env's constructor or factory."""
    return _current.get()


@contextlib.contextmanager
def building(context: EnvContext) -> Iterator[None]:
    """Make `env_context()` return `context` inside the block."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
