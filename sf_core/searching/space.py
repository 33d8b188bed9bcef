"""A search space: the range or the choices of each flag that is tuned."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import optuna

from sf_core.config.algorithms import PPO, SAC, algorithm_named
from sf_core.config.flags import Flag
from sf_core.config.resolve import check_known_flags
from sf_core.errors import UsageError
from sf_core.sweeping.plan import parse_choices
from sf_core.sweeping.trial import BUDGETS

# Every combination is valid, with or without an RNN: each rollout divides each batch size.
PPO_SPACE: dict[str, object] = {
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
SAC_SPACE: dict[str, object] = {
    "learning_rate": "2e-4:4e-3",
    "gamma": [0.95, 0.98, 0.99, 0.995],
    "target_entropy_per_action": "-2:0",
    "batch_size": [64, 128, 256],
}
BUILT_IN = {PPO: PPO_SPACE, SAC: SAC_SPACE}
SET_BY_THE_SEARCH = {"env", "experiment", "train_dir", "restart_behavior", "seed", "summary_every_env_steps", *BUDGETS}
LOG_SCALE_RATIO = 10


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, which are whole if those are."""

    low: Any
    high: Any

    @property
    def examples(self) -> list[Any]:
        return [self.low, self.high]

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= LOG_SCALE_RATIO * self.low

    def suggest(self, name: str, trial: optuna.Trial) -> None:
        draw: Any = trial.suggest_int if isinstance(self.low, int) else trial.suggest_float
        draw(name, self.low, self.high, log=self.is_logarithmic)

    def to_param(self, value: Any) -> Any:
        return min(max(value, self.low), self.high)

    def from_param(self, param: Any) -> Any:
        """Round to three digits of the range's own scale, so that the config file is easy to read."""
        if isinstance(self.low, int):
            return param
        digits = 3 + (
            0 if self.is_logarithmic else len(str(int(max(self.high, -self.low) / (self.high - self.low)))) - 1
        )
        return min(max(float(f"{param:.{digits}g}"), self.low), self.high)


@dataclass(frozen=True)
class Choices:
    """A list of values. Optuna holds only scalars, so any other is given to it as JSON."""

    values: list[Any]

    @property
    def examples(self) -> list[Any]:
        return self.values

    @property
    def params(self) -> list[Any]:
        return [json.dumps(value) if isinstance(value, tuple | dict) else value for value in self.values]

    def suggest(self, name: str, trial: optuna.Trial) -> None:
        trial.suggest_categorical(name, self.params)

    def to_param(self, value: Any) -> Any:
        return self.params[self.values.index(value)] if value in self.values else None

    def from_param(self, param: Any) -> Any:
        return self.values[self.params.index(param)]


Space = dict[str, Range | Choices]


def parse_space(written: Mapping[str, Any] | None, flags: Mapping[str, Flag], fixed: Mapping[str, Any]) -> Space:
    """Read --search_space. Without one, take the algorithm's built-in space less the flags that are `fixed`."""
    built_in = BUILT_IN[algorithm_named(fixed.get("algo"))]
    written = written or {name: values for name, values in built_in.items() if name not in fixed}
    if not written:
        raise UsageError("Every flag that is tuned by default is given a value. Leave some out, or add --search_space.")
    check_known_flags(written, flags)
    for name in written.keys() & SET_BY_THE_SEARCH:
        raise UsageError(f"--search_space cannot vary {name}, or the trials could not be compared. Leave it out.")
    for name in written.keys() & fixed.keys():
        raise UsageError(f"--{name} is given one value and is also in --search_space. Leave out one of them.")
    return {name: _dimension(flags[name], values) for name, values in sorted(written.items())}


def including(space: Space, values: Mapping[str, Any]) -> Space:
    """Return the space with each of the flags' `values` among its choices."""
    return {
        name: Choices([*own.values, values[name]])
        if isinstance(own, Choices) and name in values and values[name] not in own.values
        else own
        for name, own in space.items()
    }


def _dimension(flag: Flag, written: object) -> Range | Choices:
    is_number = flag.type in (int, float) or get_args(flag.type) in ((int, type(None)), (float, type(None)))
    if not (is_number and isinstance(written, str) and ":" in written):
        return Choices(parse_choices(flag, written, "search_space"))
    low, high = (flag.parse(end.strip()) for end in written.split(":", 1))
    if None in (low, high) or low >= high:
        raise UsageError(f"--search_space gives {flag.name} the range {written}. Write LOW:HIGH, the lower first.")
    return Range(low, high)
