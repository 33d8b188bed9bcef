"""The values that population-based training may change: where they begin, and where a resumed policy left them."""

import json
import random
from collections.abc import Collection, Mapping
from typing import Any

from sf_core.algo.population import Hyperparameters, Rule, mutate
from sf_core.config.flags import flags_of
from sf_core.config.sections import Config, LossConfig, OptimizerConfig, PbtConfig
from sf_core.errors import UsageError

SHAPING = "reward_shaping"
TUNED = ("exploration_loss_coeff", "value_loss_coeff", "max_grad_norm", "ppo_clip_ratio", "ppo_clip_value")


def rule_of(pbt: PbtConfig) -> Rule:
    gaps = pbt.pbt_replace_reward_gap, pbt.pbt_replace_reward_gap_absolute
    return Rule(pbt.pbt_replace_fraction, *gaps, pbt.pbt_mutation_rate, (pbt.pbt_perturb_min, pbt.pbt_perturb_max))


def initial_hyperparameters(config: Config, shaping: Any) -> Hyperparameters:
    """Return what PBT may change, as the flags give it. An adaptive learning rate is left to its schedule."""
    names = [*["learning_rate"] * (not config.optimizer.adapts_to_kl), *TUNED]
    names += ["gamma"] * config.pbt.pbt_optimize_gamma
    values = config.flat()
    return (
        {name: values[name] for name in names} | ({SHAPING: shaping} if shaping else {}) if config.pbt.with_pbt else {}
    )


def hyperparameters_at_start(
    config: Config, shaping: Any, stored: Mapping[str, Any] | None, changed: Collection[str], seed: int | None
) -> Hyperparameters:
    """Return a policy's first values: those `stored`, but for flags that have `changed`.

    A new policy begins with a mutation if it is given a seed.
    """
    first = initial_hyperparameters(config, shaping)
    if stored is None:
        return first if seed is None else mutate(first, first, rule_of(config.pbt), random.Random(seed))
    flags = flags_of(LossConfig, OptimizerConfig)
    names = [name for name in ("learning_rate", *TUNED, "gamma") if name in stored and name not in changed]
    try:
        kept = {name: flags[name].parse(stored[name]) for name in names}
    except UsageError as error:
        raise UsageError(f"In the checkpoint's tuning, {error} Type another value for that flag.") from None
    fits = shaping and _outline(stored.get(SHAPING)) == _outline(shaping)
    return first | kept | ({SHAPING: json.loads(json.dumps(stored[SHAPING]))} if fits else {})


def numbers_in(hyperparameters: Hyperparameters) -> dict[str, float]:
    """Flatten them under Sample Factory's names: cfg_NAME, and rew_NAME with _INDEX for the items of a list."""

    def walk(name: str, value: Any) -> dict[str, float]:
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {tag: each for key, inner in items for tag, each in walk(f"{name}_{key}", inner).items()}
        return {name: value} if type(value) in (int, float) else {}

    settings = {name: value for name, value in hyperparameters.items() if name != SHAPING}
    return walk("cfg", settings) | walk("rew", hyperparameters.get(SHAPING, {}))


def _outline(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _outline(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_outline(value) for value in tree]
    return float if type(tree) in (int, float) else tree if isinstance(tree, str | bool | None) else object
