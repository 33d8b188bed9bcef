"""The library's functions. PyTorch is imported only when one is called."""

import os
import signal
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from sf_core.commands import command, location_of, train_with, user_code, with_env_names
from sf_core.config.flags import build_section
from sf_core.config.playback import CollectConfig
from sf_core.envs.registry import Env
from sf_core.experiment.settings import load_playback_settings
from sf_core.training.result import TrainResult

if TYPE_CHECKING:
    from gymnasium import spaces
    from torch import nn

    from sf_core.playback.collection import Transitions
    from sf_core.playback.policy import Policy
    from sf_core.training.callback import TrainingRun

Factory = Callable[..., "nn.Module"]


def train(
    env: Env | None = None,
    *,
    eval_env: Env | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    extra_head: Factory | None = None,
    callback: "Callable[[TrainingRun], object] | None" = None,
    **flags: Any,
) -> TrainResult:
    """Train an agent, or carry on training one. Any flag of `sample-forge train` is a keyword.

    `env` is a name, or a callable that returns a Gymnasium env or vector env. Bad input raises UsageError, and a
    failure raises RunError with the worker's traceback. Ctrl-C saves, then raises KeyboardInterrupt.
    """
    code = {"encoder": encoder, "core": core, "model": model, "extra_head": extra_head, "callback": callback}
    with command():
        result = train_with(flags, code | {"env": env, "eval_env": eval_env})
    if result.stopped_by is not None:
        signal.raise_signal(result.stopped_by)  # we only put it off, to save first
    return result


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    load_checkpoint_kind: str = "latest",
    policy_index: int = 0,
    device: str = "cpu",
    seed: int | None = None,
    observation_space: "spaces.Space | None" = None,
    action_space: "spaces.Space | None" = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    extra_head: Factory | None = None,
) -> "Policy":
    """A run's policy, without building its env. Pass the custom parts that it was trained with.

    The spaces are needed only for a checkpoint that stores none. Acting does not use `extra_head`.
    """
    from sf_core.models.custom import CustomParts
    from sf_core.playback.policy import open_policy

    flags = {"load_checkpoint_kind": load_checkpoint_kind, "policy_index": policy_index, "device": device, "seed": seed}
    with command():
        return open_policy(run_dir, flags, observation_space, action_space, CustomParts(encoder, core, model))


def collect(
    run_dir: str | os.PathLike[str],
    *,
    env: Env | None = None,
    num_envs: int = 8,
    rollout: int = 32,
    deterministic: bool = False,
    seed: int | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    **flags: Any,
) -> "Generator[Transitions, None, None]":
    """Endless batches of a run's policy playing its env. Other keywords are flags, such as device or env_kwargs.

    The envs are closed when the iterator is closed or dropped.
    """
    from sf_core.playback.collection import open_collection

    flags |= location_of(os.fspath(run_dir)) | {"num_envs": num_envs, "rollout": rollout}
    flags |= {"eval_deterministic": deterministic, "seed": seed}
    flags, code = with_env_names(flags, {"env": env, "encoder": encoder, "core": core, "model": model})
    with command():
        wanted, settings = build_section(CollectConfig, flags), load_playback_settings(flags, CollectConfig, {})
        return open_collection(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)
