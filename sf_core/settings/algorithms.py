"""The table of algorithms, and the flags of training that follow from it. A new algorithm adds its spec here."""

from dataclasses import dataclass

from sf_core.config.algorithm import AlgorithmSpec, Values
from sf_core.config.flags import Flag, Inherit, flag, flags_of
from sf_core.config.sections import COMMON_SECTIONS, LocationConfig, RunConfig
from sf_core.errors import UsageError
from sf_core.ppo.flags import PPO_SPEC
from sf_core.sac.flags import SAC_SPEC

ALGORITHMS = (PPO_SPEC, SAC_SPEC)
DEFAULT_ALGORITHM = PPO_SPEC


@dataclass(frozen=True)
class AlgorithmConfig:
    """Algorithm"""

    algo: str = flag(
        DEFAULT_ALGORITHM.name,
        "APPO (or PPO) for the most frames per second, or SAC for the fewest steps.",
        inherit=Inherit.FIXED,
    )


ALGORITHM_SECTIONS = (AlgorithmConfig, *(section for algorithm in ALGORITHMS for section in algorithm.sections))
# The help lists them in this order.
TRAINING_SECTIONS = tuple(
    dict.fromkeys([LocationConfig, RunConfig, AlgorithmConfig, *COMMON_SECTIONS.values(), *ALGORITHM_SECTIONS])
)


def algorithm_in(flags: Values) -> AlgorithmSpec:
    """Return the algorithm that some flags choose, or raise UsageError if their --algo names none."""
    label = str(flags.get("algo", DEFAULT_ALGORITHM.name))
    for algorithm in ALGORITHMS:
        if label.upper() in (algorithm.name, algorithm.short_name):
            return algorithm
    names = " or ".join(algorithm.short_name for algorithm in ALGORITHMS)
    raise UsageError(f"--algo={label} is not an algorithm here. Choose {names}.")


def training_flags(*env_options: type) -> dict[str, Flag]:
    """Return the flags of `train`, with those of these env families' sections."""
    return flags_of(*TRAINING_SECTIONS, *env_options)


def documented_defaults() -> dict[str, Values]:
    """Return what the help shows of the algorithms' defaults, by where they apply."""
    return {title: values for algorithm in ALGORITHMS for title, values in algorithm.documented_defaults.items()}
