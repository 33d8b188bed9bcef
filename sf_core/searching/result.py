"""What `search` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class SearchResult:
    """The winner of a search. With a target score, its scores are seconds.

    They come from seeds that no trial used. If the time was up before any of those ended, the trial's own stands alone.
    """

    settings: dict[str, Any]  # the flags that were tuned
    config: Path  # a TOML file of those and of the fixed flags, for `config=` and --config
    mean: float  # with a target score, the seconds of all seeds divided by the number that reached it
    confidence_interval: tuple[float, float]  # Student's, at 95%, over the seeds
    scores: list[float]  # of each seed that has one
    run_dirs: list[Path]  # the agents that were trained on those seeds
    plot: Path
    trials: list[dict[str, Any]] = field(repr=False)  # each has number, state, score, note, and the flags that it drew
