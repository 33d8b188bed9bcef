"""Where a policy's training starts from: its own checkpoint, another run's weights, or nothing."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sf_core.envs.seeds import derive_seeds
from sf_core.errors import UsageError
from sf_core.evaluation.players import find_agent
from sf_core.models.actor_critic import ActorCritic
from sf_core.population.rules import FIRST_RATING, Hyperparameters, hyperparameters_at_start
from sf_core.settings.loading import Settings
from sf_core.storage.checkpoint_format import Checkpoint, CheckpointFormat
from sf_core.storage.checkpoints import CheckpointStore, open_checkpoint
from sf_core.storage.folder import RunFolder

START_AFRESH = "To train a new agent, add --experiment=NAME or --restart_behavior=restart."


@dataclass(frozen=True)
class StartingPoint:
    """The weights and counters that a learner begins with. The default is a new model."""

    checkpoint: Path | None = None  # to resume from
    warm_start: Path | None = None  # or whose weights a new run begins with
    env_steps: int = 0
    hyperparameters: Hyperparameters = field(default_factory=dict)
    rating: float = FIRST_RATING
    env_calls: dict[str, Any] = field(default_factory=dict)  # see `workers/env_calls.py`
    keeps_lr: bool = True  # an adaptive rate, unless the user asks for another


def find_starting_point(
    settings: Settings,
    policy: int,
    format: CheckpointFormat,
    build: Callable[[], ActorCritic],
    changed: Collection[str],
) -> StartingPoint:
    """Find a policy's starting point, refusing weights that do not fit. `changed` are the flags changed on resume."""
    config, folder, kind = (
        settings.config,
        settings.folder.of_policy(policy),
        settings.config.location.load_checkpoint_kind,
    )
    assert config.run.seed is not None
    folder.check_fit_for_training()
    own = CheckpointStore(folder.checkpoints).find(kind) if config.run.restart_behavior == "resume" else None
    warm_start, stored = None, Checkpoint()
    if own:
        stored = _open_if_it_fits(own.path, format, build(), START_AFRESH)
    elif config.run.warm_start:
        warm_start = _weights_at(Path(config.run.warm_start).expanduser().absolute(), policy, kind)
        _open_if_it_fits(warm_start, format, build(), "Or leave out --warm_start.")
    seed = derive_seeds(config.run.seed, 0, "first mutation", policy + 1)[policy] if policy else None
    return StartingPoint(
        own.path if own else None,
        warm_start,
        stored.get("env_steps", 0),
        hyperparameters_at_start(config, format.spec.reward_shaping, stored.get("tuning") or None, changed, seed),
        float(stored.get("rating", FIRST_RATING)),
        stored.get("env_calls", {}),
        keeps_lr={"learning_rate", "lr_schedule"}.isdisjoint(changed),
    )


def starting_point_for_restart(folder: RunFolder, first: StartingPoint) -> StartingPoint:
    """Return the latest checkpoint that has been written since `first`, or else `first` itself."""
    latest = CheckpointStore(folder.checkpoints).find("latest")
    if latest is None or latest.env_steps <= first.env_steps:
        return first
    stored = open_checkpoint(latest.path)
    return StartingPoint(
        latest.path, None, latest.env_steps, stored["tuning"], stored["rating"], stored.get("env_calls", {})
    )


def _weights_at(path: Path, policy: int, kind: str) -> Path:
    """Return the checkpoint at `path`, or that run's for the policy of the same index, if it has one."""
    run = RunFolder(path, policy if RunFolder(path, policy).checkpoints.is_dir() else 0)
    return path if path.is_file() else find_agent(run, kind).path


def _open_if_it_fits(path: Path, format: CheckpointFormat, model: ActorCritic, advice: str) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    try:
        format.restore_model(checkpoint, model)
    except UsageError as error:
        raise UsageError(f"{error} {advice}") from None
    return checkpoint
