"""What a search looks for, and how a run's curves are judged by it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sf_core.config.sections import NO_BUDGET
from sf_core.config.sweep import SearchConfig
from sf_core.errors import UsageError
from sf_core.experiment.summaries import (
    EPISODES_TAG,
    SCORE_PREFIX,
    SECONDS_TAG,
    Curves,
    Point,
    curve_or_failures,
    tag_of,
)

POINTS = 20  # of a trial's curve, at each of which it may be pruned
PERIOD_WITHOUT_BUDGET = 10_000  # frames
EPISODES = 20  # in a trial's mean, and in its evaluation. A longer window would trail a short run too far


@dataclass(frozen=True)
class Goal:
    """The highest last point of `final_tag`, or with a `target`, the least time for `training_tag` to reach it."""

    training_tag: str
    final_tag: str
    target: float | None
    flags: dict[str, Any]  # that make every trial draw those curves, at the same frames

    @classmethod
    def of(cls, search: SearchConfig, shared: Mapping[str, Any]) -> "Goal":
        budget, statistic = shared.get("train_for_env_steps", NO_BUDGET), search.metric.removeprefix("eval/")
        period = PERIOD_WITHOUT_BUDGET if budget == NO_BUDGET else max(1, budget // POINTS)
        flags = {"summary_every_env_steps": shared.get("summary_every_env_steps") or period}
        flags["stats_avg"] = shared.get("stats_avg", EPISODES)
        if "/" in statistic or search.target_score is not None:
            return cls(tag_of(statistic), tag_of(statistic), search.target_score, flags)
        # A run waits for its last evaluation only if its frames end it.
        if shared.get("train_for_seconds") or shared.get("eval_every_env_steps") == 0:
            if shared.get("score_episodes") == 0:
                raise UsageError("With --score_episodes=0, no trial would have a score. Leave it out.")
            return cls(tag_of(statistic), SCORE_PREFIX + statistic, None, flags)
        flags |= {"eval_every_env_steps": budget, "eval_episodes": EPISODES}
        return cls(
            tag_of(statistic), f"eval/{statistic}", None, {name: shared.get(name) or flags[name] for name in flags}
        )

    def __str__(self) -> str:
        if self.target is None:
            return f"the last {self.final_tag}"
        return f"the seconds until {self.training_tag} reaches {self.target:g}"

    @property
    def sign(self) -> int:
        """Turns an outcome into a value for which higher is better, and back."""
        return 1 if self.target is None else -1

    def training_curve(self, curves: Curves) -> list[Point]:
        """Return the finite points of the training curve. No other can be compared, or reach a target."""
        return [point for point in curve_or_failures(curves, self.training_tag) if math.isfinite(point.value)]

    def settled_curve(self, curves: Curves) -> list[Point]:
        """Return the points that can reach a target. A few lucky episodes at the start do not count."""
        early = {point.env_steps for point in curves.get(EPISODES_TAG, ()) if point.value < self.flags["stats_avg"]}
        return [point for point in self.training_curve(curves) if point.env_steps not in early]

    def is_reached(self, curves: Curves) -> bool:
        """Return whether a run can be stopped, because its outcome is known."""
        return self.target is not None and self.outcome(curves) is not None

    def outcome(self, curves: Curves) -> float | None:
        """Return a run's score, or its seconds of training to the target. It is None if there is none."""
        if self.target is None:
            points = curve_or_failures(curves, self.final_tag)
            return points[-1].value if points and math.isfinite(points[-1].value) else None
        for point in self.settled_curve(curves):
            if point.value >= self.target:
                return seconds_of(curves, point.env_steps)
        return None


def seconds_of(curves: Curves, env_steps: float = math.inf) -> float:
    """Return the seconds that a run has trained for, up to `env_steps`. Its clock starts again when it is resumed."""
    earlier = latest = 0.0
    for point in (point for point in curves.get(SECONDS_TAG, ()) if point.env_steps <= env_steps):
        earlier, latest = earlier + latest * (point.value < latest), point.value
    return earlier + latest
