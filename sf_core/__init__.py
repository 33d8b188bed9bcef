"""sample-forge: asynchronous reinforcement learning. The names here are the whole public API."""

import importlib
from typing import TYPE_CHECKING

from sf_core.api import clone, collect, evaluate, load_curves, load_policy, record_video, search, train
from sf_core.cli import main
from sf_core.config.flags import Inherit, flag
from sf_core.envs.family import EnvContext, EnvFamily, env_context
from sf_core.errors import RunError, UsageError
from sf_core.results import CloneResult, SearchResult, TrainResult

if TYPE_CHECKING:
    from sf_core.evaluation.scores import Score
    from sf_core.models.custom import Samples
    from sf_core.playback.collection import Transitions
    from sf_core.playback.policy import Policy
    from sf_core.training.progress import TrainingRun
else:
    # These need PyTorch, which takes seconds to import.
    _HOMES = {"Samples": "models.custom", "Transitions": "playback.collection", "Policy": "playback.policy"}
    _HOMES |= {"TrainingRun": "training.progress", "Score": "evaluation.scores"}

    def __getattr__(name: str) -> type:
        if name not in _HOMES:
            raise AttributeError(f"module 'sf_core' has no attribute {name!r}")
        return getattr(importlib.import_module(f"sf_core.{_HOMES[name]}"), name)


__all__ = [
    "CloneResult",
    "EnvContext",
    "EnvFamily",
    "Inherit",
    "Policy",
    "RunError",
    "Samples",
    "Score",
    "SearchResult",
    "TrainResult",
    "TrainingRun",
    "Transitions",
    "UsageError",
    "clone",
    "collect",
    "env_context",
    "evaluate",
    "flag",
    "load_curves",
    "load_policy",
    "main",
    "record_video",
    "search",
    "train",
]
