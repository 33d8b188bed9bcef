"""The library's functions. PyTorch is imported only when one is called."""

import contextlib
import os
import signal
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sf_core.config.flags import build_section
from sf_core.config.playback import CollectConfig, EnjoyConfig
from sf_core.config.sections import LocationConfig, RecoveryConfig
from sf_core.envs.registry import Env, env_factory, name_of
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.logs import log_to_console
from sf_core.experiment.settings import load_playback_settings, load_settings, saved_for
from sf_core.runtime.rank import Rank
from sf_core.runtime.rendezvous import Rendezvous
from sf_core.runtime.result import TrainResult
from sf_core.runtime.spawning import warm_up
from sf_core.stopping import Interrupted, StopSignals

if TYPE_CHECKING:
    from gymnasium import spaces
    from torch import nn

    from sf_core.playback.collection import Transitions
    from sf_core.playback.enjoy import Played
    from sf_core.playback.policy import Policy
    from sf_core.runtime.callback import TrainingRun
    from sf_core.runtime.job import UserCode

Factory = Callable[..., "nn.Module"]

ENV_KEYWORDS = ("env", "eval_env")
CODE_KEYWORDS = (*ENV_KEYWORDS, "encoder", "core", "model", "extra_head", "callback")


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
    with log_to_console():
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
    with log_to_console():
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

    place = Path(os.path.normpath(Path(run_dir).expanduser().absolute()))
    flags |= {"train_dir": place.parent, "experiment": place.name, "num_envs": num_envs, "rollout": rollout}
    flags |= {"eval_deterministic": deterministic, "seed": seed}
    flags, code = with_env_names(flags, {"env": env, "encoder": encoder, "core": core, "model": model})
    with log_to_console():
        wanted, settings = build_section(CollectConfig, flags), load_playback_settings(flags, CollectConfig, {})
        return open_collection(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)


def enjoy_with(flags: dict[str, Any], code: dict[str, Any]) -> "Played":
    flags, code = with_env_names(flags, {**code, "eval_env": None})
    wanted = build_section(EnjoyConfig, flags)
    if wanted.hf_repository and not wanted.push_to_hub and "experiment" not in flags:
        flags["experiment"] = flags.pop("hf_repository")  # USER/NAME, so that no run of the user's own is in the way
        pull_with(wanted.hf_repository, flags)
    settings = load_playback_settings(flags, EnjoyConfig, wanted.idle_flags())

    from sf_core.playback.enjoy import run_playback

    return run_playback(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)


def pull_with(repository: str, flags: dict[str, Any]) -> None:
    from sf_core.playback import download, hub

    hub.check_name(repository)
    download.pull(repository, build_section(LocationConfig, {"experiment": repository.rpartition("/")[2], **flags}))


def train_with(flags: dict[str, Any], code: dict[str, Any]) -> TrainResult:
    flags, code = with_env_names(flags, code)
    rank, patience = Rank.detect(), build_section(RecoveryConfig, flags).rank_timeout_sec
    with StopSignals() as signals:  # first, because PyTorch's import does not take kindly to an interruption
        with contextlib.suppress(Interrupted):
            rendezvous = Rendezvous(rank, patience, signals.interrupt_if_received)
            with rendezvous.telling_of_failure():
                settings = load_settings(flags, saved=rendezvous.exchange(saved_for(flags) if rank.leads else None)[0])
                env_factory(code.get("env", settings.config.run.env), settings.config.env_options)  # refuses a name now
                if not settings.config.layout.serial_mode:
                    warm_up()

                from sf_core.runtime.training import run_training

                return run_training(settings, user_code(code), signals, rendezvous)
        return TrainResult(RunFolder.at(build_section(LocationConfig, flags)).path, stopped_by=signals.received)


def with_env_names(flags: dict[str, Any], code: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Envs that are passed as code get a name among the flags. A flag that names another env wins."""
    given = {keyword: value for keyword, value in code.items() if value is not None and keyword not in flags}
    return {keyword: name_of(given[keyword]) for keyword in ENV_KEYWORDS if keyword in given} | flags, given


def user_code(code: dict[str, Any]) -> "UserCode":
    from sf_core.models.custom import CustomParts
    from sf_core.runtime.job import UserCode

    if not callable(code.get("callback", print)):
        raise UsageError("callback= takes a function of one argument, the run.")
    custom = CustomParts(*(code.get(part) for part in ("encoder", "core", "model", "extra_head")))
    return UserCode(code.get("env"), code.get("eval_env"), custom, code.get("callback"))
