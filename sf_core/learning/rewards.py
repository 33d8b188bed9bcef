"""The rewards that are learned from, and statistics of their size, which take the place of constants in their units."""

import math

import numpy as np
from torch import Tensor

from sf_core.config.sections import RewardConfig
from sf_core.models.normalizers import LARGEST
from sf_core.models.ranks import ALONE, Ranks

LIMIT_FACTOR = 10.0  # A reward is an outlier at this multiple of the largest that has recurred.
GROWTH = 2.0  # One reward raises that largest by at most this factor.


def scaled_rewards(rewards: Tensor, config: RewardConfig) -> Tensor:
    """Apply the flags' sign, scale and clip to the env's rewards."""
    rewards = (rewards.sign() if config.reward_sign else rewards) * config.reward_scale
    return rewards.clamp(-config.reward_clip, config.reward_clip)


class RewardStatistics:
    """Running statistics of the scaled rewards, which one outlier cannot spoil.

    Rewards beyond `limit` are squashed for learning, and keep their order. Each one raises the limit, so a large
    reward that keeps coming is soon learned from whole.
    """

    def __init__(self) -> None:
        self.steps = 0.0
        self.paying_steps = 0.0  # These had a reward other than zero.
        self.squares = 0.0
        self.largest = 0.0

    @property
    def limit(self) -> float:
        return min(LIMIT_FACTOR * self.largest or math.inf, LARGEST)

    @property
    def size(self) -> float:
        """The root mean square of the rewards that were not zero, or zero if there has been none."""
        return math.sqrt(self.squares / max(self.paying_steps, 1))

    @property
    def size_per_step(self) -> float:
        """The root mean square of all rewards."""
        return math.sqrt(self.squares / max(self.steps, 1))

    def update(self, rewards: Tensor, ranks: Ranks = ALONE) -> None:
        """Take in scaled rewards, [samples]. Every rank must call this."""
        values = rewards.numpy(force=True)
        sizes = np.abs(values[values != 0], dtype=np.float64)
        if len(sizes) and not self.largest:
            self.largest = float(np.quantile(sizes, 0.5, method="lower"))
        for size in np.sort(sizes[sizes > self.largest]).tolist():
            self.largest = min(size, GROWTH * self.largest)

        row = [len(rewards), len(sizes), np.square(sizes.clip(max=self.limit)).sum(), self.largest]
        steps, paying_steps, squares, largest = zip(*ranks.table(row), strict=True)
        self.steps += sum(steps)
        self.paying_steps += sum(paying_steps)
        self.squares += sum(squares)
        self.largest = max(largest)

    def state_dict(self) -> dict[str, float]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, float]) -> None:
        for name in vars(self):
            if not 0 <= (value := float(state[name])) < math.inf:
                raise ValueError(name)
            setattr(self, name, value)
