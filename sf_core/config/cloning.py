"""The flags of `clone`, and the settings that a clone passes on to the training that starts from it."""

from dataclasses import dataclass

from sf_core.config.flags import flag
from sf_core.config.sections import Config

WARMUP_BATCHES, WARMUP_STEPS = 10, 20_000  # in which the critic alone learns; the longer applies
LARGEST_LR, LEAST_KL_COEFF = 1e-3, 5.0
HORIZON_FACTOR = 5
LEAST_GAE_LAMBDA = 0.98


@dataclass(frozen=True)
class CloneConfig:
    """Cloning"""

    demonstrations: str = flag("", "The Minari data set to learn from, by its folder or id.")
    clone_epochs: int = flag(30, "Passes over the demonstrations.", at_least=1)
    clone_learning_rate: float = flag(
        3e-3, "The first step size. It falls to zero over the epochs.", above=0, at_most=1
    )
    held_out_share: float = flag(0.1, "The share of the episodes that only score the clone.", at_least=0, at_most=0.9)
    clone_stddev: float = flag(
        0.1,
        "The deviation that a Gaussian keeps however exact the demonstrations are, for later exploration.",
        at_least=0,
        at_most=10,
    )


def fine_tuning_defaults(config: Config, frameskip: int) -> dict[str, object]:
    """Return the settings with which PPO improves on a clone. docs/algorithms.md gives the reasons."""
    return {
        "actor_critic_share_weights": False,
        "critic_warmup_env_steps": max(WARMUP_BATCHES * config.batch.samples, WARMUP_STEPS) * frameskip,
        "learning_rate": min(config.optimizer.learning_rate, LARGEST_LR),
        "kl_loss_coeff": max(config.loss.kl_loss_coeff, LEAST_KL_COEFF),
        "gamma": round(1 - (1 - config.loss.gamma) / HORIZON_FACTOR, 8),
        "final_gamma": None,
        "gae_lambda": max(config.loss.gae_lambda, LEAST_GAE_LAMBDA),
        "entropy_floor": 0.0,
        "noise_correlation": 0.0,
        "balance_loss_coeff": 0.0,
    }
