"""Defaults that depend on the env, or on other flags. An env family's own defaults win over them.

The flags' own defaults are the basic recipe. Families and presets were tuned from it, so they go on building on it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from sf_core.config.algorithms import ALGORITHM_DEFAULTS, SAC
from sf_core.config.sections import NO_BUDGET, Config

BASIC_PRESET = "basic"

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

# The default recipe, for one agent in an env that has no tuned family. docs/defaults.md gives the reasons.
EXPLORATION_DEFAULTS: dict[str, object] = {
    "value_head_gain": 0.01,
    "advantage_floor": 0.01,
    "entropy_floor": 0.7,
    "intrinsic_reward": "auto",
}
VECTOR_DEFAULTS: dict[str, object] = {
    "learning_rate": 2e-3,
    "lr_schedule": "linear_decay",
    "max_grad_norm": 0.5,
    "num_batches_to_accumulate": 1,
    "max_policy_lag": 5000,
    "initial_stddev": 1.0,
    "noise_correlation": 0.75,
}
# Their updates are cheap enough to learn much more from each sample.
SMALL_MLP_DEFAULTS: dict[str, object] = {
    "nonlinearity": "relu",
    "num_epochs": 10,
    "recompute_values": True,
    "kl_loss_coeff": 0.5,
    "value_loss_coeff": 2.0,
    "exploration_loss_coeff": 0.0,
    "gamma": 0.995,
    "gae_lambda": 0.9,
}
MEMORY_DEFAULTS: dict[str, object] = {"rnn_type": "attention", "rnn_size": 64, "actor_critic_share_weights": True}
LONG_ROLLOUTS, LARGE_MINIBATCHES = {"rollout": 128, "num_batches_per_epoch": 8}, {"batch_size": 512}
# The defaults' choices that the weights depend on. A checkpoint stores these, in case it is parted from its config.
CHOSEN_MODEL_FLAGS = (
    *("nonlinearity", "rnn_type", "rnn_size", "actor_critic_share_weights", "grid_keys"),
    *("encoder_mlp_layers", "adaptive_stddev", "squash_actions", "critic_obs_keys"),
)
SMALL_MLP_WEIGHTS = 20_000
# Above this budget, a small MLP's rate falls and its minibatch grows in proportion. A long run has no need to rush.
SHORT_BUDGET = 500_000
HIGHEST_RATE, LOWEST_RATE = 5e-3, 1e-3
SMALLEST_MINIBATCH, LARGEST_MINIBATCH = 256, 1024
WIDEST_FOR_LONG_ROLLOUTS = 64  # copies in a vector env
SAC_WARMUP_PER_ACTION, LONGEST_SAC_WARMUP = 500, 5000  # frames

# For the help, by where they apply.
TITLED_DEFAULTS: dict[str, dict[str, object]] = {
    "vectors": {**EXPLORATION_DEFAULTS, **VECTOR_DEFAULTS},
    "small MLPs": {
        **SMALL_MLP_DEFAULTS,
        "learning_rate": f"{LOWEST_RATE} to {HIGHEST_RATE} by the budget",
        "batch_size": f"{SMALLEST_MINIBATCH} to {LARGEST_MINIBATCH} by the budget",
    },
    "vectors without memory": {**LONG_ROLLOUTS},
    "vectors with memory": {**MEMORY_DEFAULTS, **LARGE_MINIBATCHES},
    "images": {**EXPLORATION_DEFAULTS, **IMAGE_DEFAULTS},
    SAC: {**ALGORITHM_DEFAULTS[SAC], "critic_warmup_env_steps": f"{SAC_WARMUP_PER_ACTION} for each action"},
}


@dataclass(frozen=True)
class EnvTraits:
    """What the defaults may depend on. An env's name is not among them."""

    has_images: bool
    num_agents: int = 1  # the width of one env
    is_multi_agent: bool = False
    inputs: int = 0  # the numbers that the model reads
    has_custom_model: bool = False
    actions: int = 1  # the numbers in one action
    is_continuous: bool = False  # whether every action is a Box


def defaults_for(env: EnvTraits, config: Config, given: Collection[str], with_recipe: bool) -> dict[str, object]:
    """Return the defaults for such an env. `config` has the values of the `given` flags, which win over any default."""
    defaults = (IMAGE_DEFAULTS if env.has_images else {}) | (SELF_PLAY_DEFAULTS if config.policies.self_play else {})
    if config.evaluation.eval_every_env_steps:  # its scores do not trail the policy, so early ones are sound
        defaults["save_best_after"] = 0
    if env.is_continuous:  # a Gaussian's noise only explores, but a discrete policy may need chance to act well
        defaults["eval_deterministic"] = True
    if config.algorithm.algo == SAC:
        defaults["critic_warmup_env_steps"] = min(SAC_WARMUP_PER_ACTION * env.actions, LONGEST_SAC_WARMUP)
    if not with_recipe or env.is_multi_agent:
        return defaults | _batch_shape({}, env, config, given)
    defaults |= EXPLORATION_DEFAULTS
    if env.has_images or env.has_custom_model:
        return defaults | _batch_shape({}, env, config, given)

    model = config.model
    defaults |= VECTOR_DEFAULTS
    if model.use_rnn:
        # Flags that size an RNN were meant for a GRU, whose state has another shape and can outlast the window.
        sizes_a_gru = {"rnn_size", "rnn_num_layers"} & {*given} or config.batch.recurrence > model.attention_window
        attends = model.rnn_type == "attention" or "attention_window" in given or not sizes_a_gru
        defaults |= MEMORY_DEFAULTS if attends else {}
        return defaults | _batch_shape(LARGE_MINIBATCHES, env, config, given)
    wanted = LONG_ROLLOUTS if env.num_agents <= WIDEST_FOR_LONG_ROLLOUTS else {}
    widths = env.inputs, *model.encoder_mlp_layers, *model.decoder_mlp_layers
    if sum(map(math.prod, pairwise(widths))) <= SMALL_MLP_WEIGHTS:
        budget = config.run.train_for_env_steps
        length = max(1.0, budget / SHORT_BUDGET)
        defaults |= SMALL_MLP_DEFAULTS | {"learning_rate": max(HIGHEST_RATE / length, LOWEST_RATE)}
        if wanted and length >= 2 and budget != NO_BUDGET:  # without a budget, the run may yet be a short one
            wanted = wanted | {"batch_size": min(SMALLEST_MINIBATCH * int(length), LARGEST_MINIBATCH)}
    return defaults | _batch_shape(wanted, env, config, given)


def _batch_shape(wanted: dict[str, int], env: EnvTraits, config: Config, given: Collection[str]) -> dict[str, int]:
    """Return the `wanted` sizes, widened for a vector env, or the basic ones if they would not fit the given flags."""
    shape = {name: getattr(config.batch, name) for name in ("rollout", "batch_size", "num_batches_per_epoch")}
    shape |= {name: size for name, size in wanted.items() if name not in given}
    rollout, minibatches = shape["rollout"], shape["num_batches_per_epoch"]
    if "batch_size" not in given:  # one rollout of a wide vector env would last many batches, each staler
        is_wide = env.num_agents * rollout > shape["batch_size"] * minibatches
        shape["batch_size"] = math.ceil(env.num_agents / minibatches) * rollout if is_wide else shape["batch_size"]

    layout = config.layout
    envs = env.num_agents * (layout.num_workers or 1) * (layout.num_envs_per_worker or layout.worker_num_splits or 1)
    trajectories, left_over = divmod(shape["batch_size"] * minibatches, rollout)
    fits = not left_over and (envs <= trajectories if layout.async_rl else trajectories % envs == 0)
    return shape if fits or not wanted else _batch_shape({}, env, config, given)
