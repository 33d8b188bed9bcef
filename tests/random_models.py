"""Random policies for vector observations, and samples for them."""

import random

import numpy as np
import torch
from gymnasium import spaces

from sf_core.config.sections import ModelConfig, NoiseConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import ActionNoise, Position
from sf_core.sampling.rollout_buffers import RolloutBuffers

CPU = torch.device("cpu")
SIZES = (1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 70, 130)


def random_spec(rng):
    def box():
        return spaces.Box(-np.inf, np.inf, (rng.choice(SIZES),))

    def choice():
        return spaces.Discrete(rng.choice((1, 2, 3, 18)))

    gaussian = spaces.Box(-1, 1, (rng.choice((1, 2, 6, 17)),))
    actions = rng.choice([choice(), spaces.MultiDiscrete([2, 5, 3]), gaussian, spaces.Tuple([choice(), gaussian] * 2)])
    fields = {"a": box(), "b": spaces.Discrete(5), "c": spaces.Box(0, 255, (3,), np.uint8), "measurements": box()}
    fields = dict(rng.sample(sorted(fields.items()), rng.randint(1, 3)))
    options = sum(EnvSpec(box(), actions).actions.choices)
    if options and rng.random() < 0.6:
        fields["action_mask"] = spaces.MultiBinary(options)
    return EnvSpec(rng.choice([box(), spaces.Dict(fields), spaces.Dict(fields)]), actions)


def random_model(rng: random.Random, core=None):
    def layers(least):
        return tuple(rng.choices(SIZES[1:], k=rng.randint(least, 2)))

    def toss():
        return rng.random() < 0.5

    spec = random_spec(rng)
    keys = [field.key for field in spec.observations.fields]
    config = ModelConfig(
        critic_obs_keys=tuple(rng.sample(keys, rng.randrange(len(keys)))),
        encoder_mlp_layers=layers(1),
        measurement_mlp_layers=layers(0),
        decoder_mlp_layers=layers(0),
        nonlinearity=rng.choice(["tanh", "elu", "relu"]),
        actor_critic_share_weights=toss(),
        adaptive_stddev=toss(),
        normalize_input=rng.random() < 0.8,
        normalize_returns=rng.random() < 0.8,
        obs_subtract_mean=rng.choice([0.0, 0.5]),
        obs_scale=rng.choice([1.0, 3.0]),
        policy_head_gain=0.5,
        use_rnn=bool(core),
        rnn_type=core or "gru",
        rnn_size=rng.choice([3, 16]),
        rnn_num_layers=rng.choice([1, 1, 2]),
        rnn_skip=toss(),
        attention_window=rng.choice([2, 4, 9]),
    )
    torch.manual_seed(rng.getrandbits(32))
    model = ActorCritic(spec, config)
    disturb(model, 0.05)
    return model


def disturb(model, by):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(by * torch.randn_like(parameter))


def observed_buffers(spec, steps, width, seed, state_size=0):
    """One rollout buffer, with random observations and noise, and nothing else."""
    buffers, numbers = RolloutBuffers(spec, state_size, steps, width, 1, 1), np.random.default_rng(seed)
    ActionNoise(spec, NoiseConfig(), seed).draw(buffers.noise(0))
    for key, array in [*buffers[0].obs.items(), *buffers.final_obs(0).items()]:
        if key == "action_mask":
            array[:] = numbers.random(array.shape) < 0.6
            array[..., np.cumsum(spec.actions.choices) - 1] = True
        else:
            array[:] = numbers.normal(1, 1.5, array.shape).clip(min=-np.inf if array.dtype.kind == "f" else 0)
    return buffers


def played_buffers(model, steps, width, seed):
    """One full rollout buffer, in which PyTorch has chosen the actions."""
    buffers = observed_buffers(model.spec, steps, width, seed, model.state_size)
    actor, rows, numbers = Actor(model, buffers, CPU), buffers[0], np.random.default_rng(seed)
    rows.terminated[:], rows.truncated[:], invalid = numbers.random((3, steps, width)) < 0.12
    rows.valid[:], rows.episode_starts[1:] = ~invalid, rows.terminated | rows.truncated
    for step in range(steps):
        actor.act([Position(0, step)])
    rows.policy_versions[:], rows.rewards[:] = 0, numbers.normal(0.3, 2, (steps, width))
    return buffers
