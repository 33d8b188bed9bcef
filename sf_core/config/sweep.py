"""The settings of a sweep, of a search, and of the report that ranks runs."""

from dataclasses import dataclass
from typing import Any, Literal

from sf_core.config.flags import flag
from sf_core.config.playback import check_module_name
from sf_core.errors import UsageError


@dataclass(frozen=True)
class RankingConfig:
    """Ranking"""

    metric: str = flag(
        "reward", "The saved agent's statistic that ranks a run, or a curve's tag for its last point. Higher is better."
    )


@dataclass(frozen=True)
class ReportConfig(RankingConfig):
    """Report"""

    output: str = flag("report.png", "Picture to write.")

    def __post_init__(self) -> None:
        if not self.output.endswith((".png", ".svg", ".pdf")):
            raise UsageError(f"--output must end in .png, .svg or .pdf, not {self.output!r}.")


@dataclass(frozen=True)
class SweepConfig:
    """Sweep"""

    grid: dict[str, Any] | None = flag(None, "FLAG=A,B,... for each flag to vary. Every combination is run.")
    num_seeds: int = flag(1, "Runs of each combination, with seeds that count up from --seed, or from 1.", at_least=1)


@dataclass(frozen=True)
class SearchConfig:
    """Search"""

    search_space: dict[str, Any] | None = flag(
        None,
        "FLAG=LOW:HIGH or FLAG=A,B,... for each flag to tune. Default: PPO's main flags, less those that are given.",
    )
    trials: int | None = flag(None, "Settings to try. Default: 40, or as many as --search_seconds allows.", at_least=1)
    search_seconds: float | None = flag(
        None, "Wall-clock time after which the search ends, the finalists included.", above=0
    )
    metric: str = flag("reward", "The episode statistic to raise, in a last evaluation. A curve's tag needs none.")
    target_score: float | None = flag(None, "Look for the settings that reach this score soonest, not for the best.")
    finalists: int = flag(3, "Leading settings that are run again on new seeds, before one is named.", at_least=1)
    num_seeds: int = flag(3, "Those seeds.", at_least=1, at_most=1000)


@dataclass(frozen=True)
class BackendConfig:
    """Back end"""

    backend: Literal["local", "slurm"] = flag("local", "Train on this machine, or in Slurm jobs.")
    max_parallel: int | None = flag(
        None,
        "Runs at a time. Default: one for each GPU, or else each CPU. On Slurm, 256, or 8 in a search.",
        at_least=1,
    )
    train_script: str | None = flag(None, "Module that trains each run, in place of `sample-forge train`.")

    def __post_init__(self) -> None:
        check_module_name("train_script", self.train_script)


@dataclass(frozen=True)
class SlurmConfig:
    """Slurm"""

    slurm_partition: str | None = flag(None, "Partition. Default: the cluster's.")
    slurm_cpus_per_job: int = flag(8, "CPUs for each run.", at_least=1)
    slurm_gpus_per_job: int = flag(0, "GPUs for each run.", at_least=0)
    slurm_timeout: int = flag(240, "Minutes after which a job saves, and goes back into the queue.", at_least=3)
    slurm_options: dict[str, Any] | None = flag(None, "NAME=VALUE for other options of sbatch, such as mem=16G.")

    def __post_init__(self) -> None:
        options = self.slurm_options or {}
        if not all(str(text).isprintable() for text in (self.slurm_partition, *options, *options.values())):
            raise UsageError("A Slurm option holds a line break or a control character. Take it out.")


SWEEP_SECTIONS = (SweepConfig, BackendConfig, SlurmConfig, RankingConfig)
SEARCH_SECTIONS = (SearchConfig, BackendConfig, SlurmConfig)
