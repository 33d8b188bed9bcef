"""The public functions. PyTorch is imported only when one that needs it is called."""

import os
import signal
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sf_core.commands import (
    clone_with,
    collect_with,
    command,
    enjoy_with,
    evaluate_with,
    for_playback,
    for_training,
    search_with,
    train_with,
)
from sf_core.config.commands import SEARCH_SECTIONS, CloneConfig, CollectConfig, EnjoyConfig, EvalConfig
from sf_core.envs.registry import Env
from sf_core.errors import RunError
from sf_core.results import CloneResult, SearchResult, TrainResult
from sf_core.storage.logs import silenced

if TYPE_CHECKING:
    from gymnasium import spaces
    from torch import nn

    from sf_core.evaluation.scores import Score
    from sf_core.playback.collection import Transitions
    from sf_core.playback.policy import Policy
    from sf_core.training.progress import TrainingRun

Factory = Callable[..., "nn.Module"]
PathLike = str | os.PathLike[str]


def train(
    env: Env | None = None,
    *,
    eval_env: Env | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    extra_head: Factory | None = None,
    callback: "Callable[[TrainingRun], object] | None" = None,
    config: PathLike | None = None,
    **flags: Any,
) -> TrainResult:
    """Train an agent, or resume training one, and return the run's folder and the saved agent's score.

    Ctrl-C saves a checkpoint, then raises KeyboardInterrupt.

    Args:
        env: An env's name, or a callable that returns a Gymnasium env or vector env. A resumed run defaults to its
            saved name, but a callable must be passed again.
        eval_env: Another env for evaluation during training, which `eval_every_env_steps` turns on.
        encoder, core, model, extra_head: Classes or functions that make custom parts of the model.
            docs/custom-models.md gives each one's contract.
        callback: Called in this process with a `TrainingRun` after each update.
        config: A TOML file of flags. The other arguments win over it.
        **flags: Any flag of `sample-forge train`, such as `experiment_dir`, `train_for_env_steps` or `quiet`.
            `demonstrations` may also be a list of batches from `collect`.

    Raises:
        UsageError: The input is bad.
        RunError: The run failed. If your own code raised an exception, that is its `__cause__`.
    """
    code = {"encoder": encoder, "core": core, "model": model, "extra_head": extra_head, "callback": callback}
    with command():
        result = train_with(*for_training(flags | _given(config=config), code | {"env": env, "eval_env": eval_env}))
    _pass_on(result.stopped_by)
    return result


def clone(
    env: Env | None,
    demonstrations: "PathLike | Sequence[Transitions]",
    *,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    config: PathLike | None = None,
    **flags: Any,
) -> CloneResult:
    """Train a policy to act as the demonstrations do, and return its run folder and losses.

    The run can be played, evaluated and exported, and `train(warm_start=...)` improves on it.

    Args:
        env, encoder, core, model, config: As for `train`. The env is built once, for its spaces.
        demonstrations: The folder or id of a Minari data set, or a list of batches from `collect`.
        **flags: Flags of `sample-forge clone`, such as `clone_epochs`, or of `train`, such as `use_rnn`.

    Raises:
        UsageError: The input is bad, or the demonstrations do not fit the env.
    """
    flags |= _given(demonstrations=demonstrations, config=config)
    with command():
        code = {"env": env, "encoder": encoder, "core": core, "model": model}
        result = clone_with(*for_training(flags, code, CloneConfig))
    _pass_on(result.stopped_by)
    return result


def search(
    env: Env | None = None,
    *,
    trials: int | None = None,
    search_seconds: float | None = None,
    search_space: Mapping[str, Any] | None = None,
    target_score: float | None = None,
    eval_env: Env | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    extra_head: Factory | None = None,
    callback: "Callable[[TrainingRun], object] | None" = None,
    config: PathLike | None = None,
    **flags: Any,
) -> SearchResult:
    """Tune the flags of `train` for an env, or resume doing so, and return the best settings.

    Each trial is a process of its own, which gets a copy of the env's factory, the custom parts and the callback.

    Args:
        env, eval_env, encoder, core, model, extra_head, callback, config: As for `train`.
        trials: How many settings to try. The default is 40, or as many as `search_seconds` allows.
        search_seconds: The wall-clock time after which the search ends.
        search_space: For each flag to tune, a tuple (low, high) or a list of choices. The default has the main ones.
        target_score: Look for the settings that reach this score soonest, instead of those that score best.
        **flags: Other flags of `sample-forge search`. Those of training are the same in every trial.

    Raises:
        UsageError: The input is bad, or the search extra is not installed.
        RunError: No trial got a score.
    """
    if isinstance(search_space, Mapping):  # JSON would turn a range into two choices
        search_space = {name: _range_as_text(values) for name, values in search_space.items()}
    flags |= _given(trials=trials, search_seconds=search_seconds, search_space=search_space)
    flags |= _given(target_score=target_score, config=config)
    code = {"encoder": encoder, "core": core, "model": model, "extra_head": extra_head, "callback": callback}
    with command():
        result = search_with(*for_training(flags, code | {"env": env, "eval_env": eval_env}, *SEARCH_SECTIONS))
    if isinstance(result, signal.Signals):
        _pass_on(result)
        raise RunError(f"The search was stopped by {result.name}. The same call carries on.")
    return result


def evaluate(
    run_dir: PathLike,
    episodes: int | None = None,
    *,
    seed: int | None = None,
    deterministic: bool | None = None,
    env: Env | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    **flags: Any,
) -> "Score":
    """Play a run's agent on every CPU, and return its score. It prints nothing but warnings.

    Args:
        run_dir: The run's folder, such as `TrainResult.run_dir`.
        episodes: How many to play. The default is 100.
        seed: Seeds the envs and the sampling of actions. The default is random.
        deterministic: Take the most likely action instead of sampling one. The default is as the run was scored.
        env: A name, or a callable that returns an env. The default is the run's own, if it has a name.
        encoder, core, model: The custom parts that the agent was trained with.
        **flags: Other flags of `sample-forge eval`, such as `load_checkpoint_kind` or `num_workers`.
    """
    flags |= _given(experiment_dir=run_dir, max_num_episodes=episodes, seed=seed, eval_deterministic=deterministic)
    code = {"env": env, "encoder": encoder, "core": core, "model": model}
    with command(), silenced():
        score, stopped_by = evaluate_with(*for_playback(flags, code, EvalConfig))
    _pass_on(stopped_by)
    if score is None:
        raise RunError("The evaluation was stopped before its episodes had ended.")
    return score


def record_video(
    run_dir: PathLike,
    episodes: int = 1,
    *,
    seed: int | None = None,
    deterministic: bool | None = None,
    env: Env | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    **flags: Any,
) -> Path:
    """Record a run's agent as an MP4 file in its folder, and return the file's path.

    The arguments are those of `evaluate`. The flags are those of `sample-forge enjoy`, such as `video_name` or `fps`.
    """
    flags |= _given(experiment_dir=run_dir, max_num_episodes=episodes, seed=seed, eval_deterministic=deterministic)
    code = {"env": env, "encoder": encoder, "core": core, "model": model}
    with command(), silenced():
        played = enjoy_with(*for_playback(flags | {"save_video": True}, code, EnjoyConfig))
    _pass_on(played.stopped_by)
    assert played.video is not None
    return played.video


def load_curves(*run_dirs: PathLike | Iterable[PathLike], tags: str | Iterable[str] = ()) -> list[dict[str, Any]]:
    """Read the curves of runs as one row for each point, which `pandas.DataFrame` turns into a tidy table.

    A row has the keys `run`, `seed`, `policy`, `tag`, `env_steps`, `value` and `wall_time`.

    Args:
        *run_dirs: Run folders, folders that hold runs at any depth, or lists of either.
        tags: The curves to read, such as "reward/reward". The default is all of them.
    """
    from sf_core.storage.summaries import curve_rows

    places = [Path(each) for group in run_dirs for each in ([group] if isinstance(group, str | os.PathLike) else group)]
    with command():
        return curve_rows(places, [tags] if isinstance(tags, str) else list(tags))


def load_policy(
    run_dir: PathLike,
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
    run_dir: PathLike,
    *,
    env: Env | None = None,
    num_envs: int = 8,
    rollout: int = 32,
    steps: int | None = None,
    save_to: PathLike | None = None,
    deterministic: bool = False,
    seed: int | None = None,
    encoder: Factory | None = None,
    core: Factory | None = None,
    model: Factory | None = None,
    **flags: Any,
) -> "Generator[Transitions, None, None]":
    """Play a run's policy in its env, and return a generator of `Transitions`.

    The envs run in this process, and are closed when the generator is closed or dropped.

    Args:
        run_dir: The run's folder.
        env: A name, or a callable that returns a single env with one agent. The default is the run's own env.
        num_envs: How many envs are played side by side.
        rollout: The steps of each env in a batch, whose arrays are [rollout, num_envs, ...].
        steps: How many steps to play in all, rounded up to whole batches. The default is no end.
        save_to: A new folder for a Minari data set of those steps. They are then played before this call returns.
        deterministic: Take the most likely action instead of sampling one.
        seed: Seeds the envs and the sampling of actions. The default is random.
        encoder, core, model: The custom parts that the policy was trained with.
        **flags: Other flags, such as `device`, `env_kwargs` or `load_checkpoint_kind`.

    Raises:
        UsageError: The input is bad. It is raised by this call, before the first batch.
    """
    flags |= _given(experiment_dir=run_dir, num_envs=num_envs, rollout=rollout, seed=seed)
    flags |= _given(steps=steps, save_to=save_to)
    flags |= {"eval_deterministic": deterministic}
    with command():
        code = {"env": env, "encoder": encoder, "core": core, "model": model}
        return collect_with(*for_playback(flags, code, CollectConfig))


def _given(**arguments: Any) -> dict[str, Any]:
    """Return the arguments that are not None, so that the others leave a config file's flags alone."""
    return {name: value for name, value in arguments.items() if value is not None}


def _range_as_text(values: Any) -> Any:
    match values:
        case tuple((Real() as low, Real() as high)) if not isinstance(low, bool):
            return f"{low}:{high}"
    return values


def _pass_on(stopped_by: signal.Signals | None) -> None:
    """Raise a signal that was only put off, in order to stop in good order."""
    if stopped_by is not None:
        signal.raise_signal(stopped_by)
