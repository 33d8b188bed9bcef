"""The choice of algorithm, SAC's own flags, and the defaults that each algorithm gives to the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sf_core.config.flags import Inherit, flag
from sf_core.errors import UsageError

PPO, SAC = "APPO", "SAC"  # as a run stores them; the first is Sample Factory's name for asynchronous PPO
NAMES = {"APPO": PPO, "PPO": PPO, "SAC": SAC}


@dataclass(frozen=True)
class AlgorithmConfig:
    """Algorithm"""

    algo: str = flag(
        PPO, "APPO (or PPO) for the most frames per second, or SAC for the fewest steps.", inherit=Inherit.FIXED
    )
    critic_warmup_env_steps: int = flag(
        0, "Frames at the start of a run in which only the critic learns.", at_least=0, before=0
    )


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
    demonstrations: str = flag(
        "", "A Minari data set, by its folder or id, that a new replay buffer begins with.", inherit=Inherit.NEVER
    )


# PPO's are the flags' own, and those of `defaults.py`. docs/algorithms.md gives the reasons for these.
ALGORITHM_DEFAULTS: dict[str, dict[str, object]] = {
    PPO: {},
    SAC: {
        "num_workers": 1,
        "num_envs_per_worker": 1,
        "inference": "inline",
        "async_rl": True,
        "num_batches_to_accumulate": 1,
        "decorrelate_envs_on_one_worker": False,
        "encoder_mlp_layers": (128, 128),
        "nonlinearity": "relu",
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
    },
}


def algorithm_named(label: object) -> str:
    """Return the stored name of an algorithm. Any other label stands for PPO."""
    return NAMES.get(str(label).upper(), PPO)


def with_known_algorithm(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the typed flags with --algo under its stored name, or raise UsageError if it names no algorithm."""
    if "algo" not in typed:
        return dict(typed)
    if (label := str(typed["algo"])).upper() not in NAMES:
        raise UsageError(f"--algo={label} is not an algorithm here. Choose PPO or SAC.")
    return {**typed, "algo": algorithm_named(label)}


def saved_algorithm(saved: Mapping[str, Any]) -> str:
    """Return the algorithm of a saved config. One without SAC's flags is from when --algo was only a label."""
    return algorithm_named(saved.get("algo")) if "updates_per_step" in saved else PPO


def with_algorithm_defaults(defaults: Mapping[str, object], algo: str) -> dict[str, object]:
    """Add an algorithm's defaults to an env family's. The family's win if they were tuned for that algorithm."""
    own = ALGORITHM_DEFAULTS[algo]
    merged = {**own, **defaults} if algorithm_named(defaults.get("algo")) == algo else {**defaults, **own}
    return merged | {"algo": algo}
