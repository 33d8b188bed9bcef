"""The rules of population-based training (PBT, Jaderberg et al. 2017), of the opponent pool and of Elo ratings."""

import math
import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sf_core.config.sections import Config, PbtConfig
from sf_core.errors import UsageError
from sf_core.settings.algorithms import algorithm_in, training_flags

RESET_CHANCE = 0.01  # A mutation restores the initial value with this chance.
GAMMA_FACTORS = (1.01, 1.2)  # A mutation scales 1 - gamma by a factor in this range.
RATING_STEP = 4.0
RATING_SCALE = 400.0

Hyperparameters = dict[str, Any]  # These are values by flag name, and optionally the nested "reward_shaping".

SHAPING = "reward_shaping"


@dataclass(frozen=True)
class Rule:
    """PBT's settings: which policies are replaced, and how often and how far hyperparameters mutate."""

    replace_fraction: float
    relative_gap: float
    absolute_gap: float
    mutation_rate: float
    factors: tuple[float, float]


class PbtDecision(NamedTuple):
    """A policy's next hyperparameters, and the policy whose weights it copies, if any."""

    hyperparameters: Hyperparameters
    donor: int | None = None


def review(
    policy: int,
    scores: Mapping[int, float],
    hyperparameters_of: Mapping[int, Hyperparameters],
    first: Hyperparameters,
    rule: Rule,
    seed: int,
) -> PbtDecision:
    """Make one PBT decision for `policy`. `first` holds the hyperparameters that the run began with.

    The best policies stay unchanged and the others mutate. The worst first copy one of the best, if they lag far
    enough. Policy 0 never mutates, so that the population keeps one member that was not just perturbed.
    """
    draw = random.Random(seed)
    ranking = sorted(scores, key=lambda each: (-scores[each], each))
    count = math.ceil(round(rule.replace_fraction * len(ranking), 9))
    if policy in ranking[:count]:
        return PbtDecision(hyperparameters_of[policy])
    source = policy
    if policy in ranking[-count:]:
        donor = draw.choice(ranking[:count])
        if scores[donor] - scores[policy] > max(rule.absolute_gap, rule.relative_gap * abs(scores[donor])):
            source = donor
    hyperparameters = mutate(hyperparameters_of[source], first, rule, draw) if policy else hyperparameters_of[source]
    return PbtDecision(hyperparameters, None if source == policy else source)


def mutate(value: Any, first: Any, rule: Rule, draw: random.Random, name: str = "") -> Any:
    """Perturb each number in a nested value with probability `rule.mutation_rate`. `first` holds the initial values."""
    if isinstance(value, dict):
        return {key: mutate(each, first[key], rule, draw, key) for key, each in value.items()}
    if isinstance(value, list):
        return [mutate(each, began, rule, draw) for each, began in zip(value, first, strict=True)]
    if type(value) not in (int, float) or draw.random() >= rule.mutation_rate:
        return value
    if draw.random() < RESET_CHANCE:
        return first
    factor = draw.uniform(*(GAMMA_FACTORS if name == "gamma" else rule.factors)) ** draw.choice((-1, 1))
    return max(0.0, 1 - (1 - value) * factor) if name == "gamma" else value * factor


def thinned(versions: Iterable[int], keep: int) -> list[int]:
    """Choose up to `keep` versions: the newest, the oldest, and others spread evenly between.

    Self-play against recent versions alone tends to cycle between strategies.
    """
    kept = sorted(versions)
    while len(kept) > keep:
        del kept[min(range(1, len(kept) - 1), key=lambda index: kept[index + 1] - kept[index - 1], default=0)]
    return kept


def rating_change(rating: float, other: float, lead: float) -> float:
    """Compute the Elo change after one game: a win if `lead` is positive, a draw if it is zero, else a loss."""
    expected = (1 + math.tanh((rating - other) * math.log(10) / RATING_SCALE / 2)) / 2
    return RATING_STEP * ((lead > 0) + (lead == 0) / 2 - expected)


def rule_of(config: PbtConfig) -> Rule:
    return Rule(
        replace_fraction=config.pbt_replace_fraction,
        relative_gap=config.pbt_replace_reward_gap,
        absolute_gap=config.pbt_replace_reward_gap_absolute,
        mutation_rate=config.pbt_mutation_rate,
        factors=(config.pbt_perturb_min, config.pbt_perturb_max),
    )


def initial_hyperparameters(config: Config, shaping: Any) -> Hyperparameters:
    """Return what PBT may change, as the flags give it. An adaptive learning rate is left to its schedule."""
    if not config.pbt.with_pbt:
        return {}
    values = config.flat()
    names = [] if config.optimizer.adapts_to_kl else ["learning_rate"]
    names += algorithm_in(values).mutable_flags
    if config.pbt.pbt_optimize_gamma:
        names.append("gamma")
    return {name: values[name] for name in names} | ({SHAPING: shaping} if shaping else {})


def hyperparameters_at_start(
    config: Config, shaping: Any, stored: Mapping[str, Any] | None, changed: Collection[str], seed: int | None
) -> Hyperparameters:
    """Return a policy's first values: those `stored`, but for flags that have `changed`.

    A new policy begins with a mutation if it is given a seed.
    """
    first = initial_hyperparameters(config, shaping)
    if stored is None:
        return first if seed is None else mutate(first, first, rule_of(config.pbt), random.Random(seed))
    flags = training_flags()
    mutable = ("learning_rate", *algorithm_in(config.flat()).mutable_flags, "gamma")
    names = [name for name in mutable if name in stored and name not in changed]
    try:
        kept = {name: flags[name].parse(stored[name]) for name in names}
    except UsageError as error:
        raise UsageError(f"In the checkpoint's tuning, {error} Type another value for that flag.") from None
    has_shaping = shaping and SHAPING in stored and SHAPING not in changed
    return first | kept | ({SHAPING: _with_stored_amounts(shaping, stored[SHAPING])} if has_shaping else {})


def numbers_in(hyperparameters: Hyperparameters) -> dict[str, float]:
    """Flatten them under Sample Factory's names: cfg_NAME, and rew_NAME with _INDEX for the items of a list."""

    def walk(name: str, value: Any) -> dict[str, float]:
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {tag: each for key, inner in items for tag, each in walk(f"{name}_{key}", inner).items()}
        return {name: value} if type(value) in (int, float) else {}

    settings = {name: value for name, value in hyperparameters.items() if name != SHAPING}
    return walk("cfg", settings) | walk("rew", hyperparameters.get(SHAPING, {}))


def _with_stored_amounts(shaping: Any, stored: Any) -> Any:
    """Return the env's own shaping, with the stored number in each place that has one."""
    if isinstance(shaping, dict) and isinstance(stored, dict):
        return {key: _with_stored_amounts(value, stored.get(key)) for key, value in shaping.items()}
    if isinstance(shaping, list) and isinstance(stored, list) and len(shaping) == len(stored):
        return list(map(_with_stored_amounts, shaping, stored))
    return stored if type(shaping) in (int, float) and type(stored) in (int, float) else shaping
