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
