"""The flags of the commands other than `train`."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from sf_core.config.flags import flag
from sf_core.config.sections import DeviceName
from sf_core.errors import UsageError

HOW_TO_ACT = "Take the most likely action instead of sampling one. Default: as the run was scored."


@dataclass(frozen=True)
class SourcesConfig:
    """Config file and run path"""

    config: str = flag("", "TOML file that gives any flags by their names. A flag that is typed wins over it.")
    experiment_dir: str = flag("", "The run's folder, in place of --train_dir and --experiment.", short="-d")


def check_module_name(name: str, module: str | None) -> None:
    """Raise UsageError unless `module`, the value of the flag `name`, is None or a dotted module name."""
    if module is not None and not re.fullmatch(r"\w[\w.]*", module):
        raise UsageError(f"--{name} must be a module's name, such as my_project.train, not {module!r}.")


@dataclass(frozen=True)
class PlayingConfig:
    env: str = flag("", "Env to play. Default: the one that the run was trained on.")
    seed: int | None = flag(
        None, "Seeds the envs and the policy's sampling. Default: random.", at_least=0, at_most=2**63
    )
    device: DeviceName = flag("cpu", "Where the policy runs.")


@dataclass(frozen=True)
class MatchConfig(PlayingConfig):
    eval_deterministic: bool | None = flag(None, HOW_TO_ACT)
    players: tuple[str, ...] = flag(
        (), "Who plays each agent, in turn: a policy's index, a checkpoint, a run folder or random. Default: the run."
    )
    swap_seats: bool = flag(True, "Have --players change places after each game, if the agents are alike.")


@dataclass(frozen=True)
class EvalConfig(MatchConfig):
    """Evaluation"""

    max_num_episodes: int = flag(100, "Episodes to play.", at_least=1)
    sample_env_episodes: int | None = flag(None, "Sample Factory's name for the same.", at_least=1)
    num_workers: int | None = flag(None, "Processes that play. Default: one for each usable CPU.", at_least=1)
    num_envs_per_worker: int | None = flag(
        None, "Envs in each. Default: 8, or 4 with images. An env of which one copy can exist gets one.", at_least=1
    )
    csv_folder_name: str | None = flag(
        None, "Write a row for each episode to eval_p0.csv in this folder, which is relative to the run's."
    )


@dataclass(frozen=True)
class CollectConfig(PlayingConfig):
    """Collecting"""

    eval_deterministic: bool = flag(False, "Take the most likely action instead of sampling one.")
    steps: int | None = flag(None, "Steps to play in all, rounded up to whole batches.", at_least=1)
    save_to: str = flag("", "A new folder, in which they are written as a Minari data set.")
    num_envs: int = flag(8, "Envs that are played side by side.", at_least=1)
    rollout: int = flag(32, "Steps of each in a batch.", at_least=1)


@dataclass(frozen=True)
class ExportConfig:
    """Export"""

    env: str = flag("", "Env to read the spaces from, if the checkpoint stores none. Default: the run's.")
    output: str = flag("", "File to write. Default: policy.onnx in the run folder.")
    eval_deterministic: bool | None = flag(None, HOW_TO_ACT)
    opset: int = flag(
        18, "ONNX operator set. ONNX Runtime 1.15 runs 18, and some game engines need 15.", at_least=15, at_most=23
    )


@dataclass(frozen=True)
class TrustConfig:
    trust_author: bool = flag(False, "Download a run although PyTorch before 2.10 cannot read its checkpoints safely.")


@dataclass(frozen=True)
class PullConfig(TrustConfig):
    """Download"""

    hf_repository: str = flag("", "USER/NAME to download.", short="-r")
    train_dir: str = flag("train_dir", "Folder that holds the runs.", short="-d")
    experiment: str = flag("", "Name of the run's folder. Default: the repository's NAME.")


@dataclass(frozen=True)
class PushConfig:
    """Publishing"""

    hf_repository: str | None = flag(None, "USER/NAME on the Hub. Default: your user and the env's name.", short="-r")
    hf_private: bool = flag(False, "Publish to a private repository.")
    share: tuple[str, ...] = flag(
        (), "Names of env arguments, flags and wrappers whose values may be published. Others are withheld."
    )
    train_script: str | None = flag(None, "Module that the card names for training on, in place of sample-forge.")
    enjoy_script: str | None = flag(None, "Module that it names for watching.")

    def __post_init__(self) -> None:
        check_module_name("train_script", self.train_script)
        check_module_name("enjoy_script", self.enjoy_script)


@dataclass(frozen=True)
class EnjoyConfig(TrustConfig, PushConfig, MatchConfig):
    """Playback"""

    max_num_episodes: int | None = flag(
        None, "Episodes to play. Default: 10, or until the window is closed when there is one.", at_least=1
    )
    max_num_frames: int | None = flag(None, "Stop after this many frames.", at_least=1)
    no_render: bool = flag(False, "Open no window.")
    fps: float = flag(0.0, "Frames per second of the window and the video. 0: the env's own speed.", at_least=0)
    save_video: bool = flag(False, "Write a video into the run folder instead of opening a window.")
    inspect: bool = flag(
        False, "Show what the agent sees, its action probabilities, its value and its reward beside the game."
    )
    video_name: str = flag("replay", "The video's file name.")
    video_frames: int = flag(10**9, "Frames to record at most. Negative: the first episode only.")
    push_to_hub: bool = flag(False, "Record a video, then publish the agent on the Hugging Face Hub.")

    @property
    def records(self) -> bool:
        return self.save_video or self.push_to_hub

    def unused_flags(self) -> dict[str, str]:
        """Map each flag that has no effect, given the other flags, to the reason."""
        unused: dict[str, str] = {}
        if not self.push_to_hub:
            unused |= dict.fromkeys(PushConfig.__annotations__, "nothing is published without --push_to_hub")
        if self.push_to_hub or not self.hf_repository:
            unused["trust_author"] = "nothing is downloaded"
        if self.no_render and not self.records:
            unused["inspect"] = "nothing is shown. Add --save_video"
        if not self.records:
            unused |= dict.fromkeys(("video_name", "video_frames"), "nothing is recorded without --save_video")
        return unused

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.players and self.push_to_hub:
            raise UsageError("A card's score must be the run's own. Leave out --players, or --push_to_hub.")
        if not self.video_name or {"/", "\\", "\0"} & set(self.video_name):
            raise UsageError(f"--video_name must be a file's name, without a folder, not {self.video_name!r}.")
        if self.video_frames == 0:
            raise UsageError("--video_frames=0 would record nothing. Give a positive number, or -1 for one episode.")


# Sample Factory's commands share one list of flags, so each of ours accepts the others'.
PLAYBACK_SECTIONS = (EnjoyConfig, EvalConfig)


@dataclass(frozen=True)
class CloneConfig:
    """Cloning"""

    demonstrations: str = flag("", "The Minari data set to learn from, by its folder or id.")
    clone_epochs: int = flag(30, "Passes over the demonstrations.", at_least=1)
    clone_learning_rate: float = flag(
        3e-3, "The first step size. It falls to zero over the epochs.", above=0, at_most=1
    )
    held_out_share: float = flag(0.1, "The share of the episodes that only score the clone.", at_least=0, at_most=0.9)
    clone_stddev: float = flag(
        0.1,
        "The deviation that a Gaussian keeps however exact the demonstrations are, for later exploration.",
        at_least=0,
        at_most=10,
    )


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
