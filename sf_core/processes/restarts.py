"""The allowance of faults that a run recovers from."""

import logging
import time
from collections import deque
from collections.abc import Callable

from sf_core.errors import RunError

log = logging.getLogger(__name__)


class TooManyFaults(RunError):
    """The allowance of restarts is spent."""


class RestartRun(Exception):
    """A fault needs every process to be replaced. They are stopped in good order first, so that learners can save."""


class Restarts:
    """Counts faults, and allows `most` of them within any `window` seconds."""

    def __init__(self, most: int, window: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._most, self._window, self._clock = most, window, clock
        self._recent: deque[tuple[float, str]] = deque()

    def spend(self, fault: str) -> None:
        """Log a fault that the run will recover from, or raise it if there have been too many."""
        now = self._clock()
        while self._recent and self._recent[0][0] <= now - self._window:
            self._recent.popleft()
        earlier = [each for _, each in self._recent]
        if len(earlier) >= self._most:
            raise TooManyFaults(self._describe_the_end(earlier, fault))
        self._recent.append((now, fault))
        headline, _, details = fault.partition("\n")
        if details and any(each.endswith(details) for each in earlier):
            fault = f"{headline} {details.splitlines()[-1].strip()} (as before)"
        log.warning("Restart %d of %d: %s", len(self._recent), self._most, fault)

    def _describe_the_end(self, earlier: list[str], fault: str) -> str:
        if not earlier:
            return fault
        first = earlier[0]
        last = "" if first.splitlines()[-1] == fault.splitlines()[-1] else f" The last:\n{fault}"
        return (
            f"{first}\nThat was the first of {len(earlier) + 1} faults within {self._window:g} s, and "
            f"--max_restarts is {self._most}.{last}"
        )
