"""A run's trained model, loaded to act. It is always float32."""

from collections.abc import Mapping

from sf_core.config.sections import ModelConfig
from sf_core.envs.gymnasium_envs import for_one_env
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env, env_factory
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.checkpoint_format import Checkpoint, CheckpointFormat
from sf_core.experiment.checkpoints import CheckpointFile, CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings import Settings
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts


def find_agent(folder: RunFolder, kind: str) -> CheckpointFile:
    checkpoint = CheckpointStore(folder.checkpoints).find(kind)
    if checkpoint is None:
        raise UsageError(f"{folder.checkpoints} holds no checkpoint yet. Train the agent first.")
    return checkpoint


def agent_for_env(
    settings: Settings, checkpoint: Checkpoint, env: Env, custom: CustomParts
) -> tuple[ActorCritic, EnvSpec]:
    """The env is tried in this process, as a single one."""
    spec = probe_env(env_factory(env, for_one_env(settings.config.env_options)), settings.config.model.rescale_actions)
    return agent_for_spec(settings, checkpoint, spec, custom), spec


def agent_for_spec(settings: Settings, checkpoint: Checkpoint, spec: EnvSpec, custom: CustomParts) -> ActorCritic:
    config = settings.for_env(spec.observations.has_images, spec.slots).config.model
    return load_agent(checkpoint, spec, config, settings.family.encoder_names, custom)


def load_agent(
    checkpoint: Checkpoint, spec: EnvSpec, config: ModelConfig, encoder_names: Mapping[str, str], custom: CustomParts
) -> ActorCritic:
    model = ActorCritic(spec, config, custom=custom.for_acting())
    weights = {name: tensor for name, tensor in checkpoint["model"].items() if not name.startswith("extra_head.")}
    parts = [name for name in checkpoint.get("custom_parts", model.custom_parts) if name != "extra_head"]
    CheckpointFormat(spec, encoder_names).restore_model(checkpoint | {"model": weights, "custom_parts": parts}, model)
    return model.for_acting()
