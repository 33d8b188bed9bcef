"""The model and learning settings tuned for MuJoCo."""

from dataclasses import dataclass

from sf_core.envs.gymnasium_envs import GymnasiumOptions


@dataclass(frozen=True)
class MujocoOptions(GymnasiumOptions):
    """MuJoCo"""


DEFAULTS = {
    "train_for_env_steps": 1_000_000,
    "async_rl": False,
    "rollout": 128,
    "batch_size": 256,
    "num_batches_per_epoch": 8,
    "num_epochs": 10,
    "recompute_values": True,
    "learning_rate": 1e-3,
    "lr_schedule": "linear_decay",
    "exploration_loss_coeff": 0.0,
    "max_grad_norm": 0.5,
    "save_every_sec": 15.0,
}

_POOLED_FLAGS = ("encoder_mlp_layers", "learning_rate", "rollout", "num_epochs", "num_batches_per_epoch")
_POOLED = {
    "mujoco_ant": ((128, 64, 32), 3e-4, 64, 4, 2),
    "mujoco_halfcheetah": ((128, 64, 32), 5e-4, 256, 5, 8),
    "mujoco_humanoid": ((512, 256, 128), 3e-4, 128, 5, 4),
    "mujoco_hopper": ((256, 128, 64), 5e-4, 64, 5, 2),
    "mujoco_walker": ((256, 128, 64), 3e-4, 128, 5, 4),
}


def sample_factory_defaults(name: str, options: MujocoOptions) -> dict[str, object]:
    """Return the values of --preset=sample_factory, which depend on the task with --envpool."""
    both = {
        **{"train_for_env_steps": 10**7, "async_rl": False, "use_rnn": False, "adaptive_stddev": False},
        **{"policy_initialization": "torch_default", "value_bootstrap": True, "save_every_sec": 15.0},
        **{"ppo_clip_ratio": 0.2, "exploration_loss_coeff": 0.0, "kl_loss_coeff": 0.1},
    }
    if not options.envpool:
        return both | {
            **{"num_workers": 8, "num_envs_per_worker": 8, "encoder_mlp_layers": (64, 64), "nonlinearity": "tanh"},
            **{"rollout": 64, "num_batches_per_epoch": 4, "num_epochs": 2, "experiment_summaries_interval": 3.0},
            **{"learning_rate": 0.00295, "lr_schedule": "linear_decay", "max_grad_norm": 3.5, "value_loss_coeff": 1.3},
        }
    return both | {
        **{"num_workers": 1, "num_envs_per_worker": 1, "worker_num_splits": 1, "serial_mode": True},
        **{"batch_size": 2048, "lr_schedule": "kl_adaptive_epoch", "max_grad_norm": 1.0, "value_loss_coeff": 2.0},
        **{"reward_scale": 0.1, "save_best_every_sec": 15.0, "experiment_summaries_interval": 15.0},
        **dict(zip(_POOLED_FLAGS, _POOLED.get(name, ((256, 128, 64), 3e-4, 64, 4, 2)), strict=True)),
    }
