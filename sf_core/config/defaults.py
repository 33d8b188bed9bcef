"""Defaults that depend on what the env turns out to be. An env family's own defaults win over them."""

import math

from sf_core.config.sections import BatchConfig

# Convolutions are expensive, so the actor and the critic share them, and each sample is used fewer times.
IMAGE_DEFAULTS: dict[str, object] = {
    "actor_critic_share_weights": True,
    "nonlinearity": "elu",
    "policy_head_gain": 1.0,  # a small head starves a deep encoder of policy gradient
    "num_epochs": 2,
    "learning_rate": 3e-4,
}
# A policy with low entropy reaches few positions against itself, and forgets the rest.
SELF_PLAY_DEFAULTS: dict[str, object] = {"exploration_loss_coeff": 0.07}


def defaults_for(has_images: bool, num_agents: int, batch: BatchConfig, self_play: bool) -> dict[str, object]:
    """Return the defaults for an env with these properties. `num_agents` is the width of one env."""
    defaults = (IMAGE_DEFAULTS if has_images else {}) | (SELF_PLAY_DEFAULTS if self_play else {})
    if num_agents > batch.trajectories:  # one rollout of a wide vector env would last many batches, each staler
        defaults["batch_size"] = math.ceil(num_agents / batch.num_batches_per_epoch) * batch.rollout
    return defaults
