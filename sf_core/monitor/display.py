"""Showing progress: a live panel on a terminal, plain lines elsewhere and in the log, or one bar."""

import logging
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from sf_core.config.sections import NO_BUDGET
from sf_core.envs.infos import SUCCESS
from sf_core.processes.event_loop import Timer
from sf_core.processes.messages import Heartbeat, ProcessId, Report
from sf_core.results import score_text
from sf_core.training.progress import SPEED_WINDOWS, Progress
from sf_core.training.runner import RunnerListener

log = logging.getLogger(__name__)


REDRAW_SECONDS = 0.5
LOG_LINE_SECONDS = 5.0

BAR_WIDTH = 20
LINE_WIDTH = 79


class Display(RunnerListener):
    """Shows how far start-up has come, and then the run's frames, speed and scores."""

    def __init__(self, progress: Sequence[Progress], may_draw: bool = True) -> None:
        self._starting: dict[ProcessId, str] = {}  # It says how far each process has come that is still starting.
        self._progress = progress
        console = Console(soft_wrap=True)  # Soft wrapping lets a long path be copied whole.
        # Live also takes over sys.stdout, so log lines scroll above the panel.
        self._live = Live(console=console, auto_refresh=False) if may_draw and console.is_interactive else None
        self._timers = Timer(REDRAW_SECONDS, self._redraw), Timer(LOG_LINE_SECONDS, self._log_line)

    def on_start(self, processes: Sequence[ProcessId]) -> None:
        self._starting = dict.fromkeys(processes, "launching")
        if self._live:
            self._live.start()

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case Heartbeat(None):
                self._starting.pop(process, None)
            case Heartbeat(str(state)):
                self._starting[process] = state
        return False

    def on_tick(self) -> None:
        for timer in self._timers:
            timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        if error is None:
            self._log_line()
        if self._live:
            self._redraw()
            self._live.stop()

    def _redraw(self) -> None:
        if self._live:
            done = fmean(progress.share_done() for progress in self._progress)
            table = Table.grid(padding=(0, 2))
            table.add_column(style="dim", no_wrap=True)
            table.add_column(overflow="fold")
            if self._progress[0].has_an_end:
                table.add_row(f"{done:.0%} done", Bar(1.0, done, width=44))
            for label, text in self._readings().items():
                table.add_row(label, Text(text))
            self._live.update(table, refresh=True)

    def _log_line(self) -> None:
        line = " | ".join(f"{label} {text}" for label, text in self._readings().items())
        log.log(logging.DEBUG if self._live else logging.INFO, line)

    def _readings(self) -> dict[str, str]:
        """Return each label's text. Frames and scores are per policy, and speed and lag are of all together."""
        policies = self._progress
        updates = [each.last_update.batch for each in self._progress if each.last_update]
        if self._starting and not updates:
            name, state = next(iter(self._starting.items()))
            others = f" (and {len(self._starting) - 1} more)" if len(self._starting) > 1 else ""
            return {"starting": f"{name}: {state}{others}"}

        speeds = " / ".join(f"{sum(progress.fps(window) for progress in policies):,.0f}" for window in SPEED_WINDOWS)
        budget = f" of {policies[0].step_budget:,}" if policies[0].step_budget != NO_BUDGET else ""
        counts = [progress.episode_count for progress in policies]
        readings = {
            "frames": _each([progress.env_steps for progress in policies], "{:,}".format) + budget,
            "frames/s": f"{speeds} over {' / '.join(map(str, SPEED_WINDOWS))} s",
            "reward": _each([progress.mean("reward") for progress in policies], score_text),
            "true_objective": _each([progress.mean("true_objective") for progress in policies], score_text),
            "success": _each([progress.mean(SUCCESS) for progress in policies], "{:.0%}".format),
            "over the last": f"{_each(counts, '{:,}'.format)} episodes" if any(counts) else "",
        }
        for tag in dict.fromkeys(tag for each in policies for tag in each.feature_scalars):
            readings[tag.rpartition("/")[2]] = _each(
                [each.feature_scalars.get(tag) for each in policies], "{:.0f}".format
            )
        if updates:
            mean = fmean(batch.mean_lag for batch in updates)
            least = min(batch.least_lag for batch in updates)
            most = max(batch.most_lag for batch in updates)
            readings["policy lag"] = f"{mean:.1f} ({least:.0f} to {most:.0f})"
        if policies[0].restarts:
            readings["restarts"] = str(policies[0].restarts)
        if not policies[0].has_an_end:
            readings["ends"] = "on Ctrl-C, which saves"
        elif left := [seconds for progress in policies if (seconds := progress.seconds_left()) is not None]:
            readings["time left"] = str(timedelta(seconds=round(max(left))))
        return {label: text for label, text in readings.items() if text}


def _each(values: Sequence[float | None], write: Callable[[float], str]) -> str:
    known = any(value is not None for value in values)
    return " / ".join("-" if value is None else write(value) for value in values) if known else ""


class ProgressBar(RunnerListener):
    """Draws the share of the budget that is spent, with policy 0's frames and reward, on standard error."""

    def __init__(self, progress: Sequence[Progress]) -> None:
        self._progress = progress
        self._timer = Timer(REDRAW_SECONDS, self._draw)

    def on_tick(self) -> None:
        self._timer.tick()

    def on_end(self, error: BaseException | None) -> None:
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        first = self._progress[0]
        done = fmean(progress.share_done() for progress in self._progress)
        parts = [f"{first.env_steps:,} frames"]
        if (reward := first.mean("reward")) is not None:
            parts.append(f"reward {score_text(reward)}")
        if first.has_an_end and (left := first.seconds_left()):
            parts.append(f"{timedelta(seconds=round(left))} left")
        bar = f"{done:4.0%} [{'#' * int(done * BAR_WIDTH):.<{BAR_WIDTH}}] " if first.has_an_end else ""
        print(f"\r{bar + ', '.join(parts):<{LINE_WIDTH}}", end=end, file=sys.stderr, flush=True)
