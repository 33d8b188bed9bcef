"""Loading a run's trained model for acting. The model is always float32."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sf_core.config.flags import build_section, flags_of
from sf_core.config.resolve import inherited
from sf_core.config.sections import LocationConfig, ModelConfig, RunConfig
from sf_core.envs.gymnasium_envs import as_batch_of_one, for_one_env
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env, family_of
from sf_core.envs.seeds import restoring_torch_generator
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.checkpoint_format import Checkpoint, CheckpointFormat
from sf_core.experiment.checkpoints import CheckpointFile, CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import Settings, read_saved
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts

log = logging.getLogger(__name__)


def find_agent(folder: RunFolder, kind: str) -> CheckpointFile:
    """Find the "latest" or "best" checkpoint of a policy, or raise UsageError if it has none."""
    checkpoint = CheckpointStore(folder.checkpoints).find(kind)
    if checkpoint is None:
        raise UsageError(f"{folder.checkpoints} holds no checkpoint yet. Train the agent first.")
    return checkpoint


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
    return agent_for_spec(settings, checkpoint, spec.kinds[0], custom), spec, options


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

    The env may lack the critic's own keys. The model's spec has them all the same.
    """
    if config.critic_obs_keys and "spaces" in checkpoint:
        spec = spec.with_keys_of(EnvSpec.from_plain(checkpoint["spaces"]), config.critic_obs_keys)
    with restoring_torch_generator():
        model = ActorCritic(spec, config, custom=custom.for_acting())
    weights = {name: tensor for name, tensor in checkpoint["model"].items() if not name.startswith("extra_head.")}
    parts = [name for name in checkpoint.get("custom_parts", model.custom_parts) if name != "extra_head"]
    CheckpointFormat(spec, encoder_names).restore_model(checkpoint | {"model": weights, "custom_parts": parts}, model)
    return model.for_acting()
