"""Measuring where a process's time goes."""

import time
from collections import defaultdict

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
