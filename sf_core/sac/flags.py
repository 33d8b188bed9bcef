"""SAC's flags and defaults, and its entry in the table of algorithms. This module imports no PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass

from sf_core.config.algorithm import AlgorithmSpec, EnvTraits, Values
from sf_core.config.flags import Inherit, flag

# The critics learn alone for this many frames at first.
WARMUP_PER_ACTION = 500
LONGEST_WARMUP = 5000

# docs/algorithms.md gives the reasons.
DEFAULTS: Values = {
    "num_workers": 1,
    "num_envs_per_worker": 1,
    "inference": "inline",
    "async_rl": True,
    "num_batches_to_accumulate": 1,
    "decorrelate_envs_on_one_worker": False,
    "encoder_mlp_layers": (128, 128),
    "nonlinearity": "relu",
    "grid_keys": (),
    "actor_critic_share_weights": True,
    "adaptive_stddev": True,
    "initial_stddev": 1.0,
    "squash_actions": True,
    "rollout": 16,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "lr_schedule": "constant",
    "adam_eps": 1e-8,
    "max_grad_norm": 0.0,
    "stats_avg": 10,
    "save_best_after": 0,
    "save_every_sec": 120.0,
}

SEARCH_SPACE: dict[str, object] = {
    "learning_rate": "2e-4:4e-3",
    "gamma": [0.95, 0.98, 0.99, 0.995],
    "target_entropy_per_action": "-2:0",
    "batch_size": [64, 128, 256],
}


@dataclass(frozen=True)
class SacConfig:
    """SAC"""

    updates_per_step: float = flag(1.0, "Updates of the critics for each step of an env.", above=0, at_most=1000)
    replay_buffer_size: int = flag(1_000_000, "The most steps that are kept to learn from again.", at_least=1)
    replay_recency: float = flag(
        2.0,
        "A step's chance to be drawn is its place in the buffer to this power. 0: all alike.",
        at_least=0,
        at_most=100,
    )
    n_step: int = flag(3, "The rewards that a critic's target adds up, within one rollout.", at_least=1, at_most=100)
    critic_mlp_layers: tuple[int, ...] = flag(
        (256, 256), "Layers of each of the two critics.", inherit=Inherit.FIXED, at_least=1, at_most=16_384
    )
    target_entropy_per_action: float = flag(
        -0.5, "The entropy that the policy is held at, for each number in an action.", at_least=-8, at_most=0.6
    )


def _recipe(values: Values, env: EnvTraits) -> Iterator[Values]:
    yield {"critic_warmup_env_steps": min(WARMUP_PER_ACTION * env.action_size, LONGEST_WARMUP)}


SAC_SPEC = AlgorithmSpec(
    name="SAC",
    short_name="SAC",
    title="SAC",
    implementation="sf_core.sac.sac:SAC",
    sections=(SacConfig,),
    defaults=DEFAULTS,
    recipe=_recipe,
    documented_defaults={"SAC": {**DEFAULTS, "critic_warmup_env_steps": f"{WARMUP_PER_ACTION} for each action"}},
    search_space=SEARCH_SPACE,
)
