"""Loading trained models for acting, which is always in float32, and assigning one to each agent."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sf_core.config.commands import MatchConfig
from sf_core.config.flags import build_section, flags_of
from sf_core.config.sections import LocationConfig, ModelConfig, RunConfig
from sf_core.envs.gymnasium_envs import as_batch_of_one, for_one_env
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env, family_of
from sf_core.envs.seeds import restoring_torch_generator
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.evaluation.episodes import PlayerAssignment
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts
from sf_core.sampling.matchmaker import make_policy_mapping
from sf_core.settings.loading import Settings, inherited, read_saved
from sf_core.settings.upgrade import ABSENT_FROM_VERSION_2, model_flags_of
from sf_core.storage.checkpoint_format import Checkpoint, CheckpointFormat
from sf_core.storage.checkpoints import find_agent, open_checkpoint
from sf_core.storage.folder import RunFolder

log = logging.getLogger(__name__)


RANDOM = "random"


def chosen_agent(location: LocationConfig) -> Path:
    """Return the checkpoint that the flags name: by its path, or as a policy's latest or best."""
    if location.checkpoint:
        return Path(location.checkpoint).expanduser()
    return find_agent(RunFolder.at(location), location.load_checkpoint_kind).path


def env_to_play(probe: Callable[[Any], EnvSpec], options: Any) -> tuple[EnvSpec, Any]:
    """Choose the env to play, and return its spec and options. `probe` reads the spec for given options.

    It is a single env, unless training used a batched env with other spaces or observations. Then it is a batch of one.
    """
    spec = probe(single := for_one_env(options))
    if batched := as_batch_of_one(options):
        batched_spec = probe(batched)
        if batched_spec.unlike_single or not spec.fits(batched_spec):
            log.info("The single env differs from the batched one of training, so a batch of one is played.")
            return batched_spec, batched
    return spec, single


def probe_one(settings: Settings, env: Env, device: str) -> tuple[EnvSpec, Any]:
    """Run `env_to_play`, building the envs in this process."""
    return env_to_play(
        lambda options: probe_env(settings.env_factory(env, options), settings.config.model, device),
        settings.config.env_options,
    )


def agent_for_env(
    settings: Settings, checkpoint: Checkpoint, env: Env, custom: CustomParts, device: str = "cpu"
) -> tuple[ActorCritic, EnvSpec, Any]:
    """Probe the env and load the checkpoint's model for it. Return the model, the spec and the env's options."""
    spec, options = probe_one(settings, env, device)
    model = agent_for_spec(settings, checkpoint, spec.kinds[0], custom)
    return model, _spec_for([model], spec), options


def _spec_for(models: Sequence[ActorCritic], spec: EnvSpec) -> EnvSpec:
    """Return the env's spec with the last action and reward among its inputs, if any of these models reads them."""
    action = any(model.spec.reads_last_action for model in models)
    return spec.with_last_step(action, any(model.spec.reads_last_reward for model in models))


def agent_for_spec(settings: Settings, checkpoint: Checkpoint, spec: EnvSpec, custom: CustomParts) -> ActorCritic:
    """Load the checkpoint's model for a known env spec, without building an env."""
    config = settings.for_env(spec).config.model
    return load_agent(checkpoint, spec, config, settings.family.encoder_names, custom)


def saved_model(folder: RunFolder) -> tuple[ModelConfig, Mapping[str, str]]:
    """Read a run's model config and the names of its encoders from its config.json."""
    saved = read_saved(folder)
    if not saved:
        raise UsageError(f"{folder.path} has no config.json to describe the model. Copy in the run's own.")
    family = family_of(inherited(saved, flags_of(RunConfig)).get("env", ""))
    config = build_section(ModelConfig, {**family.defaults, **inherited(saved, flags_of(ModelConfig))})
    return config, family.encoder_names


def load_agent(
    checkpoint: Checkpoint, spec: EnvSpec, config: ModelConfig, encoder_names: Mapping[str, str], custom: CustomParts
) -> ActorCritic:
    """Build a model for acting and load the checkpoint's weights into it, leaving out any extra head.

    The env may lack the critic's own keys. The model's spec has them all the same. The checkpoint itself says how its
    model reads its inputs, since it may be older or newer than the run that it plays in.
    """
    of_checkpoint = model_flags_of(checkpoint)
    config = build_section(ModelConfig, vars(config) | {name: of_checkpoint[name] for name in ABSENT_FROM_VERSION_2})
    spec = spec.with_last_step(config.use_last_action, config.use_last_reward)
    if config.critic_obs_keys and "spaces" in checkpoint:
        spec = spec.with_keys_of(EnvSpec.from_plain(checkpoint["spaces"]), config.critic_obs_keys)
    with restoring_torch_generator():
        model = ActorCritic(spec, config, custom=custom.for_acting())
    weights = {name: tensor for name, tensor in checkpoint["model"].items() if not name.startswith("extra_head.")}
    parts = [name for name in checkpoint.get("custom_parts", model.custom_parts) if name != "extra_head"]
    CheckpointFormat(spec, encoder_names).restore_model(checkpoint | {"model": weights, "custom_parts": parts}, model)
    return model.for_acting()


class Player(NamedTuple):
    """A loaded model, with the spec, config and custom parts that rebuild it in another process."""

    model: ActorCritic
    spec: EnvSpec
    config: ModelConfig
    custom: CustomParts
    env_steps: int  # It was trained for this many frames.
    weights: Mapping[str, Any]  # These are as its checkpoint has them.


@dataclass(frozen=True)
class Players:
    """The distinct players in a game, by name, and which of them controls each agent."""

    names: list[str]
    loaded: list[Player | None]  # None plays at random
    assignment: PlayerAssignment
    spec: EnvSpec  # This is the env's, with every input that a player reads.


def load_players(
    settings: Settings,
    options: MatchConfig,
    spec: EnvSpec,
    custom: CustomParts,
    opened_checkpoint: Checkpoint | None = None,
) -> Players:
    """Load the players that --players names, or else the run's own policies.

    `opened_checkpoint` is an already opened checkpoint of --policy_index, for when exactly that one must play.
    """
    config = settings.config
    kinds = spec.agent_kinds
    if options.players and len(kinds) % len(options.players):
        raise UsageError(
            f"--players names {len(options.players)}, "
            f"and the env has {len(kinds)} agent{'s' if len(kinds) > 1 else ''}. "
            "Name one for each, or a few to repeat."
        )
    first = str(config.location.policy_index)
    assigned = list(options.players * len(kinds))[: len(kinds)] or _own_players(settings, spec)
    names = list(dict.fromkeys(assigned if options.players else [first, *assigned]))
    swaps = options.swap_seats and bool(options.players) and len(spec.kinds) == 1 and not config.policies.policy_mapping

    loaded: list[Player | None] = []
    for name in names:
        kind, *others = {kind for kind, player in zip(kinds, assigned, strict=True) if player == name}
        if others and name != RANDOM:
            agents = " ".join(agent.name for agent in spec.agents)
            raise UsageError(f"--players gives {name} agents with unlike spaces. Name a player for each of: {agents}.")
        opened = opened_checkpoint if name == first else None
        loaded.append(None if name == RANDOM else _load_player(name, opened, settings, spec, kind, custom))
    assignment = PlayerAssignment(tuple(map(names.index, assigned)), swaps)
    return Players(names, loaded, assignment, _spec_for([player.model for player in loaded if player], spec))


def _own_players(settings: Settings, spec: EnvSpec) -> list[str]:
    """Assign --policy_index to every agent that it can control, and the first suitable policy to each other agent."""
    chosen = settings.config.location.policy_index
    if not spec.agents:
        return [str(chosen)]
    mapping = make_policy_mapping(settings.config.policies, spec)
    if chosen >= mapping.policies:
        raise UsageError(f"--policy_index must be below this run's {mapping.policies} policies.")
    return [str(chosen if chosen in policies else policies[0]) for policies in mapping.candidates]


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
    log.info(f"Playing {path} ({checkpoint['env_steps']:,} frames of training) on {settings.env_title}")
    return checkpoint, run


def _load_player(
    name: str, opened: Checkpoint | None, settings: Settings, spec: EnvSpec, kind: int, custom: CustomParts
) -> Player:
    checkpoint, run = (opened, settings.folder) if opened else _open(name, settings)
    of_the_run = settings.for_env(spec).config.model
    config = of_the_run
    encoder_names = settings.family.encoder_names
    if run and run.path.resolve() != settings.folder.path.resolve():
        config, encoder_names = saved_model(run)
        custom = custom if checkpoint.get("custom_parts", True) else CustomParts()
    for flag in ("rescale_actions", "squash_actions"):
        if getattr(config, flag) != getattr(of_the_run, flag) and spec.kinds[kind].has_box_actions:
            raise UsageError(f"{name} was trained with another --{flag}, so it cannot join this run's env.")
    model = load_agent(checkpoint, spec.kinds[kind], config, encoder_names, custom)
    return Player(model, model.spec, model.config, custom.for_acting(), checkpoint["env_steps"], checkpoint["model"])
