"""A text summary of a model, so that the user sees how their env's spaces were interpreted."""

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.encoders import JoinedEncoder
from sf_core.models.network import StandardNetwork


def describe_model(model: ActorCritic, spec: EnvSpec, config: ModelConfig) -> list[str]:
    """Return a line for each observation field, one for the actions and one for the network."""
    network, fields = model.network, spec.observations.fields
    encoder = network.first_trunk.encoder if isinstance(network, StandardNetwork) else None
    readers = encoder.descriptions if isinstance(encoder, JoinedEncoder) else {}
    if isinstance(network, StandardNetwork) and (critic := network.privileged_critic):
        readers = readers | {key: f"{text}, for the critic alone" for key, text in critic.encoder.descriptions.items()}
    lines = [f"Observation {field.key!r}: {field} -> {readers.get(field.key, 'your own module')}" for field in fields]

    source = "the observation" if spec.observations.has_mask else "the info"
    lines.append(f"Actions: {spec.actions}" + (f", masked by action_mask in {source}" if spec.masks else ""))

    parts = [f"your {name.replace('_', ' ')}" for name in model.custom_parts]
    if isinstance(network, StandardNetwork):
        if config.use_rnn and "core" not in model.custom_parts:
            attention = f"attention over {config.attention_window} steps"
            kind = attention if config.rnn_type == "attention" else config.rnn_type.upper()
            parts.append(f"{kind} {[config.rnn_size] * config.rnn_num_layers}")
        if network.first_trunk.skips:
            parts.append("a skip around the core")
        if config.decoder_mlp_layers:
            parts.append(f"decoder {list(config.decoder_mlp_layers)}")
        parts += [config.nonlinearity, "shared critic" if config.actor_critic_share_weights else "separate critic"]
    size = sum(parameter.numel() for parameter in model.parameters())
    return [*lines, f"Model: {', '.join(parts)}, {size:,} parameters"]
