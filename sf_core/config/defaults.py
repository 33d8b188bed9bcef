"""Defaults that depend on the env, or on other flags. An env family's own defaults win over them."""

import math

from sf_core.config.sections import Config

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


def defaults_for(has_images: bool, num_agents: int, config: Config) -> dict[str, object]:
    """Return the defaults for an env with these properties, under `config`. `num_agents` is the width of one env."""
    batch = config.batch
    defaults = (IMAGE_DEFAULTS if has_images else {}) | (SELF_PLAY_DEFAULTS if config.policies.self_play else {})
    if config.evaluation.eval_every_env_steps:  # its scores do not trail the policy, so early ones are sound
        defaults["save_best_after"] = 0
    if num_agents > batch.trajectories:  # one rollout of a wide vector env would last many batches, each staler
        defaults["batch_size"] = math.ceil(num_agents / batch.num_batches_per_epoch) * batch.rollout
    return defaults
