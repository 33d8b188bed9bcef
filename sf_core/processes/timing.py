"""Measuring where a process's time goes, and doing periodic work."""

import time
from collections import defaultdict
from collections.abc import Callable

# The activities that the search for a bottleneck knows. Workers time others too.
STARTING, WAITING, YIELDING = "starting", "waiting", "lending its CPU to the learner"
STEPPING, ACTING, LEARNING = "stepping envs", "choosing actions", "learning"
SYNCING = "waiting for the other ranks"


class Stopwatch:
    """Adds up wall time by activity: `with stopwatch("activity")`. Every step uses it, so it is no generator."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running: list[tuple[str, float]] = []

    def __call__(self, activity: str) -> "Stopwatch":
        self._running.append((activity, time.perf_counter()))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        activity, started = self._running.pop()
        self.seconds[activity] += time.perf_counter() - started


class Timer:
    """Calls `action` from `tick`, once every `interval` seconds. With an interval of 0 or less, it never does."""

    def __init__(self, interval: float, action: Callable[[], None]) -> None:
        self._interval, self._action, self._fired_at = interval, action, time.monotonic()

    def tick(self) -> None:
        if 0 < self._interval <= (now := time.monotonic()) - self._fired_at:
            self._fired_at = now
            self._action()
