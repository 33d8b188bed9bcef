"""PPO's flags, and its entry in the table of algorithms. This module imports no PyTorch."""

from dataclasses import dataclass
from typing import Literal

from sf_core.config.algorithm import AlgorithmSpec, Values
from sf_core.config.flags import flag
from sf_core.config.sections import LARGEST_FLOAT, LARGEST_INT, Config
from sf_core.errors import UsageError
from sf_core.ppo import recipe

ENTROPY_FLOOR_PERCENT = 70  # The floor lasts for this share of the budget.
LONGEST_ENTROPY_FLOOR = 1_000_000  # frames

# Every combination is valid, with or without an RNN: each rollout divides each batch size.
SEARCH_SPACE: dict[str, object] = {
    "learning_rate": "5e-5:5e-3",
    "lr_schedule": ["constant", "linear_decay"],
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "gae_lambda": "0.8:0.99",
    "exploration_loss_coeff": "1e-4:0.05",
    "ppo_clip_ratio": "0.1:0.4",
    "num_epochs": "1:12",
    "rollout": [16, 32, 64],
    "batch_size": [64, 128, 256, 512, 1024],
}


@dataclass(frozen=True)
class UpdateConfig:
    """PPO's batches and epochs"""

    num_batches_per_epoch: int = flag(4, "Minibatches in the batch that the learner collects.", at_least=1)
    num_epochs: int = flag(4, "Passes over each batch.", at_least=1, at_most=LARGEST_INT)
    shuffle_minibatches: bool = flag(True, "Deal the batch into minibatches at random in each epoch.")
    recompute_values: bool = flag(
        False, "Estimate values and advantages afresh before each epoch, at the cost of a forward pass."
    )
    max_policy_lag: int = flag(
        1000, "Leave out samples from a policy more optimiser steps old than this.", at_least=0, at_most=LARGEST_INT
    )
    optimizer: Literal["adam", "lamb"] = flag("adam", "lamb sizes each tensor's Adam step by that tensor's norm.")


@dataclass(frozen=True)
class LossConfig:
    """PPO's loss"""

    gae_lambda: float = flag(0.95, "Trace decay of generalised advantage estimation.", at_least=0, at_most=1)
    with_vtrace: bool = flag(False, "Estimate returns by V-trace instead, afresh before each epoch.")
    vtrace_rho: float = flag(
        1.0, "V-trace's limit on the probability ratio that weighs an error.", above=0, at_most=LARGEST_FLOAT
    )
    vtrace_c: float = flag(1.0, "Its limit on the ratio that passes later errors back.", above=0, at_most=LARGEST_FLOAT)
    advantage_floor: float = flag(
        1e-7,
        "Least deviation that advantages are divided by, as a share of a usual reward. "
        "It keeps the noise between rare rewards from being magnified.",
        above=0,
        at_most=LARGEST_FLOAT,
    )
    ppo_clip_ratio: float = flag(
        0.2, "Clips the probability ratio to [1 / (1 + x), 1 + x].", above=0, at_most=LARGEST_FLOAT
    )
    ppo_clip_value: float = flag(
        1.0, "Clips the critic's change from the sampled value.", above=0, at_most=LARGEST_FLOAT
    )
    value_loss_coeff: float = flag(0.5, "Weight of the value loss.", at_least=0)
    exploration_loss: Literal["entropy", "symmetric_kl"] = flag(
        "entropy", "Reward entropy, or penalise the symmetric KL divergence from uniform (discrete actions only)."
    )
    exploration_loss_coeff: float = flag(0.003, "Weight of the exploration loss.", at_least=0)
    kl_loss_coeff: float = flag(0.0, "Weight of the KL divergence from the policy that acted.", at_least=0)
    balance_loss_coeff: float = flag(
        0.0,
        "Weight of the entropy of a minibatch's mean policy, which keeps any one action from taking over.",
        at_least=0,
    )
    balance_information: float = flag(
        0.0,
        "That weight falls to zero as the mutual information of states and actions rises to this many nats, and "
        "returns if it drops. 0: it plays no part.",
        at_least=0,
        at_most=LARGEST_FLOAT,
    )
    balance_env_steps: int | None = flag(
        160_000, "Frames over which that weight falls to zero in any case. None: it does not fade.", at_least=1
    )


@dataclass(frozen=True)
class ExplorationConfig:
    """PPO's exploration"""

    entropy_floor: float = flag(
        0.0,
        "Raise the exploration loss while the entropy is below this share of the most, or a Gaussian's deviation "
        "below this share of its first. 0: never.",
        at_least=0,
        at_most=1,
    )
    entropy_floor_env_steps: int | None = flag(
        None, "Frames over which that share falls to zero. Default: 70% of the budget, at most 1M.", at_least=1
    )
    intrinsic_reward: Literal["off", "auto", "on"] = flag(
        "off", "Reward novel observations. auto: only if the env's own rewards are not being found."
    )
    intrinsic_reward_coeff: float = flag(
        0.1, "Deviation of that reward's return, as a share of a usual reward.", above=0, at_most=LARGEST_FLOAT
    )


def samples_per_batch(config: Config) -> int:
    """Return the steps that the learner collects for one update."""
    return config.batch.batch_size * config.section(UpdateConfig).num_batches_per_epoch


def _check_batch(config: Config) -> None:
    """Raise UsageError unless whole trajectories make up the batch, and whole sequences each minibatch."""
    batch = config.batch
    samples = samples_per_batch(config)
    if samples % batch.rollout:
        raise UsageError(
            f"--batch_size x --num_batches_per_epoch ({samples}) must be a multiple of "
            f"--rollout ({batch.rollout}). Change one of them."
        )
    if batch.recurrence < 1 or batch.rollout % batch.recurrence or batch.batch_size % batch.recurrence:
        raise UsageError(
            f"--recurrence ({batch.recurrence}) must be positive and divide both --rollout ({batch.rollout}) "
            f"and --batch_size ({batch.batch_size}). Change one of them."
        )


def _derived(values: Values) -> Values:
    """Fill in the entropy floor's frames. They are stored, so a resume with a larger budget does not raise it again."""
    if values["entropy_floor_env_steps"] or not values["entropy_floor"]:
        return {}
    frames = values["train_for_env_steps"] * ENTROPY_FLOOR_PERCENT // 100
    return {"entropy_floor_env_steps": max(1, min(frames, LONGEST_ENTROPY_FLOOR))}


PPO_SPEC = AlgorithmSpec(
    name="APPO",  # This is Sample Factory's name for asynchronous PPO.
    short_name="PPO",
    title="asynchronous PPO",
    implementation="sf_core.ppo.ppo:PPO",
    sections=(UpdateConfig, LossConfig, ExplorationConfig),
    recipe=recipe.choose,
    derived=_derived,
    check=_check_batch,
    after_cloning=recipe.after_cloning,
    documented_defaults=recipe.DOCUMENTED,
    search_space=SEARCH_SPACE,
    mutable_flags=("exploration_loss_coeff", "value_loss_coeff", "max_grad_norm", "ppo_clip_ratio", "ppo_clip_value"),
)
