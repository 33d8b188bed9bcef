"""sample-forge: asynchronous reinforcement learning. The names here are the whole public API."""

from sf_core.api import collect, load_policy, train
from sf_core.cli import main
from sf_core.config.flags import flag
from sf_core.envs.context import env_context
from sf_core.envs.family import EnvFamily
from sf_core.errors import RunError, UsageError

__all__ = ["EnvFamily", "RunError", "UsageError", "collect", "env_context", "flag", "load_policy", "main", "train"]
