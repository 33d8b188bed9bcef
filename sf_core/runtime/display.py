"""Showing progress: a live panel on a terminal, and plain lines everywhere else and in the log."""

import logging
from datetime import timedelta
from types import TracebackType

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sf_core.runtime.progress import SPEED_WINDOWS, Progress

log = logging.getLogger(__name__)


class Display:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        console = Console()
        # Live also takes over sys.stdout, so log lines scroll above the panel.
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._live:
            self.redraw()
            self._live.stop()

    def redraw(self) -> None:
        if self._live:
            self._live.update(_panel(self._progress), refresh=True)

    def log_line(self) -> None:
        line = " | ".join(f"{label} {text}" for label, text in _readings(self._progress).items())
        log.log(logging.DEBUG if self._live else logging.INFO, line)


def _panel(progress: Progress) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_row(f"{progress.share_done():.0%} done", ProgressBar(1.0, progress.share_done(), width=44))
    for label, text in _readings(progress).items():
        table.add_row(label, Text(text))
    return table


def _readings(progress: Progress) -> dict[str, str]:
    if progress.starting and not progress.learner_stats:
        name, state = next(iter(progress.starting.items()))
        others = f" (and {len(progress.starting) - 1} more)" if len(progress.starting) > 1 else ""
        return {"starting": f"{name}: {state}{others}"}

    speeds = " / ".join(f"{progress.fps(window):,.0f}" for window in SPEED_WINDOWS)
    readings = {
        "frames": f"{progress.env_steps:,} of {progress.step_budget:,}",
        "frames/s": f"{speeds} over {' / '.join(map(str, SPEED_WINDOWS))} s",
    }
    for name in ("reward", "true_objective"):
        if (mean := progress.mean(name)) is not None:
            readings[name] = f"{mean:.2f}"
    if stats := progress.learner_stats:
        lags = (stats[f"version_diff_{kind}"] for kind in ("avg", "min", "max"))
        readings["policy lag"] = "{:.1f} ({:.0f} to {:.0f})".format(*lags)
    if progress.restarts:
        readings["restarts"] = str(progress.restarts)
    if (left := progress.seconds_left()) is not None:
        readings["time left"] = str(timedelta(seconds=round(left)))
    return readings
