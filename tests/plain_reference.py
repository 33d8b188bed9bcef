"""The model and PPO written the plain way: float32, channels first, stock modules, loops.

It reads weights by their names in a checkpoint, so it checks that format too.
"""

import torch
from torch import nn
from torch.nn import functional

STATISTICS = "obs_normalizer.running_mean_std.running_mean_std.obs"


def plain_model(weights, config, images, state, starts):
    """Logits and values for uint8 images, time x batch x height x width x channels."""
    activation = getattr(functional, config.nonlinearity)

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    x = (images.flatten(0, 1).permute(0, 3, 1, 2).contiguous().float() - config.obs_subtract_mean) / config.obs_scale
    mean, variance = weights[f"{STATISTICS}.running_mean"].float(), weights[f"{STATISTICS}.running_var"].float()
    if config.normalization == "clipped":
        x = ((x - mean) / (variance + 1e-5).sqrt()).clamp(-5, 5)
    else:
        x = torch.where(variance > 0, (x - mean) / variance.sqrt(), 0.0)
        x = torch.where(x.abs() > 10, x.sign() * (10 + (x.abs() - 10) * (10 * variance.sqrt()).clamp(max=1)), x)
    for index, stride in ((0, 4), (2, 2), (4, 2)):
        x = activation(functional.conv2d(x, *layer(f"encoder.encoders.obs.enc.conv_head.{index}"), stride))
    x = activation(functional.linear(x.flatten(1), *layer("encoder.encoders.obs.enc.mlp_layers.0")))
    x = x.view(*starts.shape, -1)

    is_lstm = config.rnn_type == "lstm"
    rnn = (nn.LSTM if is_lstm else nn.GRU)(x.shape[-1], config.rnn_size)
    rnn_weights = {name: weights[f"core.core.{name}"] for name in rnn.state_dict()}
    outputs = []
    for step in range(len(x)):
        state = torch.where(starts[step, :, None], 0.0, state)
        hidden = tuple(part[None].contiguous() for part in state.chunk(2, -1)) if is_lstm else state[None]
        output, hidden = torch.func.functional_call(rnn, rnn_weights, (x[step, None], hidden))
        state = torch.cat(hidden, -1)[0] if is_lstm else hidden[0]
        outputs.append(output[0])
    x = torch.stack(outputs)
    logits = functional.linear(x, *layer("action_parameterization.distribution_linear"))
    return logits, functional.linear(x, *layer("critic_linear"))[..., 0]


def plain_advantages(rewards, values, next_values, continues, gamma, gae_lambda):
    """GAE from its definition: a discounted sum of one-step errors, up to the episode's end."""
    advantages = torch.zeros_like(rewards)
    for start in range(rewards.shape[0]):
        for column in range(rewards.shape[1]):
            for step in range(start, rewards.shape[0]):
                error = rewards[step, column] + gamma * next_values[step, column] - values[step, column]
                advantages[start, column] += (gamma * gae_lambda) ** (step - start) * error
                if not continues[step, column]:
                    break
    return advantages
