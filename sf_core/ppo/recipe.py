"""PPO's defaults that depend on the env, or on other flags. docs/defaults.md gives the reasons.

The flags' own defaults are the basic recipe. Families and presets were tuned from it, so they go on building on it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

from sf_core.config.algorithm import EnvTraits, Values
from sf_core.config.sections import NO_BUDGET

# Convolutions are expensive, so the actor and the critic share them, and each sample is used fewer times.
IMAGES: Values = {
    "actor_critic_share_weights": True,
    "nonlinearity": "elu",
    "policy_head_gain": 1.0,  # A small head starves a deep encoder of policy gradient.
    "num_epochs": 2,
    "learning_rate": 3e-4,
}
# A policy with low entropy reaches few positions against itself, and forgets the rest.
SELF_PLAY: Values = {"exploration_loss_coeff": 0.07}

# The remaining tables are the default recipe, for one agent in an env that nothing else has tuned.
EXPLORATION: Values = {
    "value_head_gain": 0.01,
    "advantage_floor": 0.01,
    "entropy_floor": 0.7,
    "intrinsic_reward": "auto",
}
VECTORS: Values = {
    "learning_rate": 2e-3,
    "lr_schedule": "linear_decay",
    "max_grad_norm": 0.5,
    "num_batches_to_accumulate": 1,
    "max_policy_lag": 5000,
    "initial_stddev": 1.0,
    "noise_correlation": 0.75,
}
# A small MLP's updates are cheap enough to learn much more from each sample.
SMALL_MLP: Values = {
    "num_epochs": 10,
    "recompute_values": True,
    "kl_loss_coeff": 0.5,
    "value_loss_coeff": 2.0,
    "exploration_loss_coeff": 0.0,
    "gamma": 0.995,
    "gae_lambda": 0.9,
}
ATTENTION: Values = {"rnn_type": "attention", "rnn_size": 64, "actor_critic_share_weights": True}
LARGE_BATCHES: Values = {"rollout": 128, "num_batches_per_epoch": 8}

SMALL_MLP_WEIGHTS = 20_000
# Above this budget, a small MLP's rate falls and its minibatch grows in proportion. A long run has no need to rush.
SHORT_BUDGET = 500_000
HIGHEST_RATE = 5e-3
LOWEST_RATE = 1e-3
SMALLEST_MINIBATCH = 256
LARGEST_MINIBATCH = 1024
RECURRENT_MINIBATCH = 512
USUAL_ROLLOUT = 32
MOST_AGENTS_FOR_LARGE_BATCHES = 64
# One rollout of thousands of copies is cut into minibatches of at most this size, or a run would take few steps.
WIDE_MINIBATCH = 4096
WIDE_EPOCHS = 5
USUAL_MINIBATCHES = 4

# After cloning, the critic learns alone for the longer of these two.
WARMUP_BATCHES = 10
WARMUP_STEPS = 20_000
HIGHEST_FINE_TUNING_RATE = 1e-3
LEAST_KL_COEFF = 5.0
LEAST_GAE_LAMBDA = 0.98
HORIZON_FACTOR = 5

DOCUMENTED: dict[str, Values] = {
    "vectors": {**EXPLORATION, **VECTORS},
    "small MLPs": {
        **SMALL_MLP,
        "learning_rate": f"{LOWEST_RATE} to {HIGHEST_RATE} by the budget",
        "batch_size": f"{SMALLEST_MINIBATCH} to {LARGEST_MINIBATCH} by the budget",
    },
    "small MLPs on over 512 envs": {"num_epochs": WIDE_EPOCHS, "batch_size": f"at most {WIDE_MINIBATCH}"},
    "vectors without memory": LARGE_BATCHES,
    "vectors with memory": {**ATTENTION, "batch_size": RECURRENT_MINIBATCH},
    "images": {**EXPLORATION, **IMAGES},
}


def choose(values: Values, env: EnvTraits) -> Iterator[Values]:
    """Yield the defaults for an env. The first choice for a flag stands, and is among `values` from then on."""
    if env.has_images:
        yield IMAGES
    if values["self_play"]:
        yield SELF_PLAY
    has_default_recipe = env.is_untuned and not env.is_multi_agent
    if has_default_recipe:
        yield EXPLORATION
    if has_default_recipe and not (env.has_images or env.has_custom_model):
        yield from _with_memory(values, env) if values["use_rnn"] else _without_memory(values, env)
        yield VECTORS
    else:
        yield _fitting_batch(values["batch_size"], values, env.num_agents)


def _with_memory(values: Values, env: EnvTraits) -> Iterator[Values]:
    # Attention sees nothing before its window, so a longer recurrence is of use only to a GRU.
    recurrence = values["rollout"] if values["recurrence"] == -1 else values["recurrence"]
    if values["rnn_type"] == "attention" or recurrence <= max(values["attention_window"], USUAL_ROLLOUT):
        yield ATTENTION
    yield _fitting_batch(RECURRENT_MINIBATCH, values, env.num_agents, env.num_envs)


def _without_memory(values: Values, env: EnvTraits) -> Iterator[Values]:
    budget = values["train_for_env_steps"]
    length = max(1.0, budget / SHORT_BUDGET)
    widths = [env.input_size, *values["encoder_mlp_layers"], *values["decoder_mlp_layers"]]
    is_small = sum(inputs * outputs for inputs, outputs in pairwise(widths)) <= SMALL_MLP_WEIGHTS
    agents = env.num_agents * env.num_envs
    if is_small and agents * USUAL_ROLLOUT > WIDE_MINIBATCH * USUAL_MINIBATCHES:
        yield {"num_epochs": WIDE_EPOCHS, "num_batches_per_epoch": _wide_minibatches(agents, values)}
    if is_small:
        yield SMALL_MLP
        yield {"learning_rate": max(HIGHEST_RATE / length, LOWEST_RATE)}

    batch_size = SMALLEST_MINIBATCH
    if agents <= MOST_AGENTS_FOR_LARGE_BATCHES:
        # A run without a budget may yet be a short one.
        if is_small and budget != NO_BUDGET:
            batch_size = min(SMALLEST_MINIBATCH * int(length), LARGEST_MINIBATCH)
        # More envs take shorter rollouts, because a larger batch would leave a run fewer updates.
        samples = batch_size * LARGE_BATCHES["num_batches_per_epoch"]
        rollout = LARGE_BATCHES["rollout"]
        while agents * rollout >= 2 * samples:
            rollout //= 2
        yield {**LARGE_BATCHES, "rollout": rollout}
    yield _fitting_batch(batch_size, values, env.num_agents, env.num_envs)


def _wide_minibatches(agents: int, values: Values) -> int:
    """Count the minibatches of one rollout: a multiple of the usual number that, if it can, divides `agents`."""
    usual_batch = USUAL_MINIBATCHES * max(values["batch_size"], WIDE_MINIBATCH)
    least = USUAL_MINIBATCHES * math.ceil(agents * values["rollout"] / usual_batch)
    return next((count for count in range(least, 2 * least, USUAL_MINIBATCHES) if agents % count == 0), least)


def _fitting_batch(batch_size: int, values: Values, num_agents: int, num_envs: int = 1) -> Values:
    """Return this minibatch size, or a larger one if one rollout of the envs would last several batches."""
    rollout = values["rollout"]
    minibatches = values["num_batches_per_epoch"]
    trajectories = batch_size * minibatches / rollout
    if num_agents > trajectories or (num_envs > 1 and num_agents * num_envs >= 2 * trajectories):
        return {"batch_size": math.ceil(num_agents * num_envs / minibatches) * rollout}
    return {"batch_size": batch_size}


def after_cloning(values: Values, frameskip: int) -> Values:
    """Return the settings with which PPO improves on a clone. docs/algorithms.md gives the reasons."""
    samples = values["batch_size"] * values["num_batches_per_epoch"]
    return {
        "actor_critic_share_weights": False,
        "critic_warmup_env_steps": max(WARMUP_BATCHES * samples, WARMUP_STEPS) * frameskip,
        "learning_rate": min(values["learning_rate"], HIGHEST_FINE_TUNING_RATE),
        "kl_loss_coeff": max(values["kl_loss_coeff"], LEAST_KL_COEFF),
        "gamma": round(1 - (1 - values["gamma"]) / HORIZON_FACTOR, 8),
        "final_gamma": None,
        "gae_lambda": max(values["gae_lambda"], LEAST_GAE_LAMBDA),
        "entropy_floor": 0.0,
        "noise_correlation": 0.0,
        "balance_loss_coeff": 0.0,
    }
