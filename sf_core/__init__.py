"""sample-forge: asynchronous reinforcement learning. The names here are the whole public API."""

from sf_core.cli import main
from sf_core.config.flags import flag
from sf_core.envs.registry import EnvFamily
from sf_core.errors import UsageError

__all__ = ["EnvFamily", "UsageError", "flag", "main"]
