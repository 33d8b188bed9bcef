"""Doom's own flags, and the model and learning settings tuned for it."""

from dataclasses import dataclass

from sf_core import flag


@dataclass(frozen=True)
class DoomOptions:
    """Doom"""

    env_frameskip: int = flag(4, "Frames that each action lasts.", at_least=1)
    res_w: int = flag(128, "Width of the agent's view.", at_least=1)
    res_h: int = flag(72, "Height of the agent's view.", at_least=1)
    wide_aspect_ratio: bool = flag(False, "Render at 16:9, with a wider field of view, instead of 4:3.")


DEFAULTS = {
    "train_for_env_steps": 4_000_000,
    "use_rnn": True,
    "num_epochs": 1,
    "obs_scale": 255.0,
    "batch_size": 512,
    "num_batches_per_epoch": 2,
    "learning_rate": 2e-4,
    "lr_schedule": "linear_decay",
    "gae_lambda": 0.9,
    "ppo_clip_ratio": 0.2,
    "ppo_clip_value": 0.2,
    "exploration_loss": "symmetric_kl",
    "exploration_loss_coeff": 0.001,
}
