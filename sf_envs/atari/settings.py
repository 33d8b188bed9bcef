"""Atari's own flags, and its model and learning settings."""

from dataclasses import dataclass

from sf_core import flag


@dataclass(frozen=True)
class AtariOptions:
    """Atari"""

    env_frameskip: int = flag(4, "Frames that each action lasts.", at_least=1)
    env_framestack: int = flag(4, "Screens in an observation.", at_least=1)


DEFAULTS = {
    "train_for_env_steps": 40_000_000,
    "encoder_conv_architecture": "convnet_atari",
    "nonlinearity": "relu",
    "obs_scale": 255.0,
    "reward_clip": 1.0,  # every reward is a whole number, so this is its sign
    "batch_size": 256,
    "num_batches_per_epoch": 4,
    "num_epochs": 2,
    "learning_rate": 5e-4,
    "lr_schedule": "linear_decay",
    "gae_lambda": 0.9,
    "ppo_clip_ratio": 0.2,
    "exploration_loss_coeff": 0.01,
    "max_grad_norm": 0.5,
    "adam_eps": 1e-5,
    "stats_avg": 20,  # a game lasts thousands of steps
}
