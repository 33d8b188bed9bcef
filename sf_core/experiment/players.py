"""Loading the players of `enjoy` and `eval`, and assigning one to each agent."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sf_core.config.playback import MatchConfig
from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.agent import chosen_agent, find_agent, load_agent, saved_model
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoint_format import Checkpoint
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import Settings
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts
from sf_core.sampling.evaluation import PlayerAssignment
from sf_core.sampling.policy_mapping import make_policy_mapping

log = logging.getLogger(__name__)

RANDOM = "random"


class Player(NamedTuple):
    """A loaded model, with the spec, config and custom parts that rebuild it in another process."""

    model: ActorCritic
    spec: EnvSpec
    config: ModelConfig
    custom: CustomParts
    env_steps: int  # that it was trained for
    weights: Mapping[str, Any]  # as its checkpoint has them


@dataclass(frozen=True)
class Players:
    """The distinct players in a game, by name, and which of them controls each agent."""

    names: list[str]
    loaded: list[Player | None]  # None plays at random
    assignment: PlayerAssignment


def load_players(
    settings: Settings, wanted: MatchConfig, spec: EnvSpec, custom: CustomParts, own: Checkpoint | None = None
) -> Players:
    """Load the players that --players names, or else the run's own policies.

    `own` is an already opened checkpoint of --policy_index, for when exactly that one must play.
    """
    config, kinds = settings.config, spec.agent_kinds
    if wanted.players and len(kinds) % len(wanted.players):
        raise UsageError(
            f"--players names {len(wanted.players)}, and the env has {len(kinds)} agent{'s' * (len(kinds) > 1)}. "
            "Name one for each, or a few to repeat."
        )
    first = str(config.location.policy_index)
    assigned = list(wanted.players * len(kinds))[: len(kinds)] or _own_players(settings, spec)
    names = list(dict.fromkeys(assigned if wanted.players else [first, *assigned]))
    swaps = wanted.swap_seats and bool(wanted.players) and len(spec.kinds) == 1 and not config.policies.policy_mapping

    loaded: list[Player | None] = []
    for name in names:
        kind, *others = {kind for kind, player in zip(kinds, assigned, strict=True) if player == name}
        if others and name != RANDOM:
            agents = " ".join(agent.name for agent in spec.agents)
            raise UsageError(f"--players gives {name} agents with unlike spaces. Name a player for each of: {agents}.")
        opened = own if name == first else None
        loaded.append(None if name == RANDOM else _load_player(name, opened, settings, spec, kind, custom))
    return Players(names, loaded, PlayerAssignment(tuple(map(names.index, assigned)), swaps))


def _own_players(settings: Settings, spec: EnvSpec) -> list[str]:
    """Assign --policy_index to every agent that it can control, and the first suitable policy to each other agent."""
    chosen = settings.config.location.policy_index
    if not spec.agents:
        return [str(chosen)]
    mapping = make_policy_mapping(settings.config.policies, spec)
    if chosen >= mapping.policies:
        raise UsageError(f"--policy_index must be below this run's {mapping.policies} policies.")
    return [str(chosen if chosen in own else own[0]) for own in mapping.candidates]


def _open(name: str, settings: Settings) -> tuple[Checkpoint, RunFolder | None]:
    """Open the checkpoint that a player's name refers to. Return it and the run that it belongs to, if any."""
    path = Path(name).expanduser()
    run: RunFolder | None = settings.folder.of_policy(int(name)) if name.isdecimal() else RunFolder(path)
    if path.is_file() and not name.isdecimal():
        run = RunFolder.holding(path)
    elif name == str(settings.config.location.policy_index):
        path = chosen_agent(settings.config.location)
    elif run and run.is_run:
        path = find_agent(run, settings.config.location.load_checkpoint_kind).path
    else:
        raise UsageError(f"--players has {name!r}. Give a policy's index, a checkpoint, a run folder or {RANDOM}.")
    checkpoint = open_checkpoint(path)
    log.info(f"Playing {path} ({checkpoint['env_steps']:,} frames of training) on {settings.config.run.env}")
    return checkpoint, run


def _load_player(
    name: str, opened: Checkpoint | None, settings: Settings, spec: EnvSpec, kind: int, custom: CustomParts
) -> Player:
    checkpoint, run = (opened, settings.folder) if opened else _open(name, settings)
    own = config = settings.for_env(spec).config.model
    encoder_names = settings.family.encoder_names
    if run and run.path.resolve() != settings.folder.path.resolve():
        config, encoder_names = saved_model(run)
        custom = custom if checkpoint.get("custom_parts", True) else CustomParts()
    for flag in ("rescale_actions", "squash_actions"):
        if getattr(config, flag) != getattr(own, flag) and spec.kinds[kind].has_box_actions:
            raise UsageError(f"{name} was trained with another --{flag}, so it cannot join this run's env.")
    model = load_agent(checkpoint, spec.kinds[kind], config, encoder_names, custom)
    return Player(model, model.spec, config, custom.for_acting(), checkpoint["env_steps"], checkpoint["model"])
