"""Periodic work in the runner."""

import time
from collections.abc import Callable


class Timer:
    """Calls `action` from `tick`, once every `interval` seconds. With an interval of 0 or less, it never does."""

    def __init__(self, interval: float, action: Callable[[], None]) -> None:
        self._interval, self._action, self._fired_at = interval, action, time.monotonic()

    def tick(self) -> None:
        if 0 < self._interval <= (now := time.monotonic()) - self._fired_at:
            self._fired_at = now
            self._action()
