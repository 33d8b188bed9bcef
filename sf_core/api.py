"""The public functions `train`, `load_policy` and `collect`. PyTorch is imported only when one is called."""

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
    """Train an agent, or resume training one, and return the run's folder and final metrics.

    Ctrl-C saves a checkpoint, then raises KeyboardInterrupt.

    Args:
        env: An env's name, or a callable that returns a Gymnasium env or vector env. A resumed run defaults to its
            saved name, but a callable must be passed again.
        eval_env: Another env for evaluation during training, which `eval_every_env_steps` turns on.
        encoder, core, model, extra_head: Classes or functions that make custom parts of the model.
            docs/custom-models.md gives each one's contract.
        callback: Called in this process with a `TrainingRun` after each update.
        **flags: Any flag of `sample-forge train`, such as `experiment` or `train_for_env_steps`.

    Raises:
        UsageError: The input is bad.
        RunError: The run failed. The message carries any worker's traceback.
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
    """Load a run's trained policy, without building its env.

    Args:
        run_dir: The run's folder, such as `TrainResult.run_dir`.
        load_checkpoint_kind: "latest" or "best".
        policy_index: Which policy to load, in a run that trained several.
        device: Where the policy runs, such as "cpu" or "cuda".
        seed: Seeds the sampling of actions. The default is random.
        observation_space, action_space: Needed only for a checkpoint that stores no spaces, as Sample Factory's.
        encoder, core, model: The custom parts that it was trained with, since code is never stored in a run.
        extra_head: Accepted and ignored, because acting does not use it.

    Raises:
        UsageError: There is no such run or checkpoint, or it does not fit the spaces or the custom parts.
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
    """Play a run's policy in its env, and return an endless generator of `Transitions`.

    The envs run in this process, and are closed when the generator is closed or dropped.

    Args:
        run_dir: The run's folder.
        env: A name, or a callable that returns a single env with one agent. The default is the run's own env.
        num_envs: How many envs are played side by side.
        rollout: The steps of each env in a batch, whose arrays are [rollout, num_envs, ...].
        deterministic: Take the most likely action instead of sampling one.
        seed: Seeds the envs and the sampling of actions. The default is random.
        encoder, core, model: The custom parts that the policy was trained with.
        **flags: Other flags, such as `device`, `env_kwargs` or `load_checkpoint_kind`.

    Raises:
        UsageError: The input is bad. It is raised by this call, before the first batch.
    """
    from sf_core.playback.collection import open_collection

    flags |= location_of(os.fspath(run_dir)) | {"num_envs": num_envs, "rollout": rollout}
    flags |= {"eval_deterministic": deterministic, "seed": seed}
    flags, code = with_env_names(flags, {"env": env, "encoder": encoder, "core": core, "model": model})
    with command():
        wanted, settings = build_section(CollectConfig, flags), load_playback_settings(flags, CollectConfig, {})
        return open_collection(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)
