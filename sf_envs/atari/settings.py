"""Atari's own flags, and its model and learning settings."""

from dataclasses import dataclass

from sf_core import flag
from sf_core.envs.gymnasium_envs import VectorOptions


@dataclass(frozen=True)
class AtariOptions(VectorOptions):
    """Atari"""

    env_frameskip: int = flag(4, "Frames that each action lasts.", at_least=1)
    env_framestack: int = flag(4, "Screens in an observation.", at_least=1)


DEFAULTS = {
    "train_for_env_steps": 40_000_000,
    "encoder_conv_architecture": "convnet_atari",
    "nonlinearity": "relu",
    "obs_scale": 255.0,
    "normalization": "clipped",
    "reward_sign": True,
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
    "stats_avg": 20,  # A game lasts thousands of steps.
}

# docs/mujoco-and-atari.md gives the reasons.
FAST = {
    "train_for_env_steps": 4_000_000,
    "encoder_conv_architecture": "convnet_impala",
    "encoder_conv_mlp_layers": (256,),
    "value_head_gain": 0.1,
    "rollout": 16,
    "num_batches_per_epoch": 2,
    "learning_rate": 1e-3,
    "adam_beta2": 0.99,
    "gamma": 0.97,
    "final_gamma": 0.99,
    "gae_lambda": 0.8,
}


def sample_factory_defaults(name: str, options: AtariOptions) -> dict[str, object]:
    """Return the values of --preset=sample_factory, which differ with --envpool."""
    pooled = {"num_workers": 4, "async_rl": True, "normalize_input": False, "normalize_returns": False}
    return {
        **{"env_frameskip": 4, "env_framestack": 4, "reward_sign": True, "train_for_env_steps": 10**7},
        **{"num_workers": 8, "num_envs_per_worker": 1, "worker_num_splits": 1, "async_rl": False},
        **{"encoder_conv_architecture": "convnet_atari", "nonlinearity": "relu", "obs_scale": 255.0},
        **{"use_rnn": False, "adaptive_stddev": False, "experiment_summaries_interval": 3.0},
        **{"rollout": 128, "batch_size": 256, "num_batches_per_epoch": 4, "num_epochs": 4},
        **{"learning_rate": 2.5e-4, "lr_schedule": "linear_decay", "adam_eps": 1e-5, "max_grad_norm": 0.5},
        "exploration_loss_coeff": 0.01,
        **(pooled if options.envpool else {}),
    }
