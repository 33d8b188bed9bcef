"""The flags of `clone`, and the settings that a clone passes on to the training that starts from it."""

from dataclasses import dataclass

from sf_core.config.flags import flag

WARMUP_BATCHES = 10  # of PPO, in which the critic alone learns
FINE_TUNING_LR = 3e-4  # at most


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
