"""The one line that --progress_bar shows. It is redrawn after a carriage return, so it works in a notebook too."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean

from sf_core.processes.timing import Timer
from sf_core.training.listener import RunnerListener
from sf_core.training.progress import Progress

REDRAW_SECONDS = 0.5
BAR_WIDTH, LINE_WIDTH = 20, 79


class ProgressBar(RunnerListener):
    """Draws the share of the budget that is spent, with policy 0's frames and reward, on standard error."""

    def __init__(self, progress: Sequence[Progress]) -> None:
        self._progress, self._timer = progress, Timer(REDRAW_SECONDS, self._draw)

    def on_tick(self) -> None:
        self._timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        first, done = self._progress[0], fmean(own.share_done() for own in self._progress)
        parts = [f"{first.env_steps:,} frames"]
        if (reward := first.mean("reward")) is not None:
            parts.append(f"reward {reward:.2f}")
        if first.has_an_end and (left := first.seconds_left()):
            parts.append(f"{timedelta(seconds=round(left))} left")
        bar = f"{done:4.0%} [{'#' * int(done * BAR_WIDTH):.<{BAR_WIDTH}}] " * first.has_an_end
        print(f"\r{bar + ', '.join(parts):<{LINE_WIDTH}}", end=end, file=sys.stderr, flush=True)
