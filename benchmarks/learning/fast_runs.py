"""What the benchmarks of --preset=fast share: a run that stops at a reward, and curves against time."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.peers.contenders import Run, run
from benchmarks.peers.workloads import OURS, Flags
from benchmarks.reporting import draw_curves, evaluate, with_standard_error
from sf_core.storage.summaries import Point

FAST_PRESET, THE_DEFAULTS = "`--preset=fast`", "The defaults"
RECIPES: dict[str, Flags] = {FAST_PRESET: {"preset": "fast"}, THE_DEFAULTS: {}}
TOO_EARLY = 100_000  # frames; before them, a mean may be that of a few short and lucky episodes


def train(env: str, seed: int, folder: Path, flags: Flags, until: float = math.inf) -> Run:
    """Train to the end of the budget, or `until` the training reward is that high."""

    def is_good(output: str) -> bool:
        lines = re.findall(r"frames ([\d,]+) .*\| reward (\S+)", output)
        return any(int(frames.replace(",", "")) >= TOO_EARLY and float(reward) > until for frames, reward in lines)

    flags = {"env": env, "seed": seed, "device": "cpu", "experiment_summaries_interval": 1} | flags
    return run(OURS, flags, folder, stop_when=is_good)


def rewards(done: Run) -> list[Point]:
    """The training reward, with times counted from the launch."""
    return [point._replace(wall_time=point.wall_time - done.launched_at) for point in done.curve("reward/reward")]


def when_reached(done: Run, reward: float) -> tuple[float, float]:
    """Seconds since launch, and frames."""
    good = (point for point in rewards(done) if point.value >= reward and point.env_steps >= TOO_EARLY)
    return next(((point.wall_time, point.env_steps) for point in good), (math.inf, math.inf))


def score(done: Run, digits: int, episodes: int = 100) -> str:
    return with_standard_error(evaluate(done.run_dir, episodes), digits)


def shown(number: float, unit: float = 1) -> str:
    return "not reached" if math.isinf(number) else f"{number / unit:,.0f}"


def draw_against_time(file_name: str, runs: Mapping[str, Mapping[str, Run]]) -> str:
    panels = {env: {name.strip("`"): rewards(done) for name, done in own.items()} for env, own in runs.items()}
    return draw_curves(file_name, panels, "Seconds")
