"""The settings of the commands that use a trained agent."""

from dataclasses import dataclass
from typing import Literal

from sf_core.config.flags import flag
from sf_core.errors import UsageError


@dataclass(frozen=True)
class PlayingConfig:
    env: str = flag("", "Env to play. Default: the one that the run was trained on.")
    seed: int | None = flag(
        None, "Seeds the envs and the policy's sampling. Default: random.", at_least=0, at_most=2**63
    )
    device: Literal["auto", "cpu", "gpu"] = flag("cpu", "Where the policy runs.")
    eval_deterministic: bool = flag(False, "Take the most likely action instead of sampling one.")


@dataclass(frozen=True)
class EvalConfig(PlayingConfig):
    """Evaluation"""

    max_num_episodes: int = flag(100, "Episodes to play.", at_least=1)
    num_workers: int | None = flag(None, "Processes that play. Default: one for each usable CPU.", at_least=1)
    num_envs_per_worker: int = flag(4, "Envs in each.", at_least=1)
    csv_folder_name: str | None = flag(
        None, "Write a row for each episode to eval_p0.csv in this folder, which is relative to the run's."
    )


@dataclass(frozen=True)
class EnjoyConfig(PlayingConfig):
    """Playback"""

    max_num_episodes: int | None = flag(
        None, "Episodes to play. Default: 10, or until the window is closed when there is one.", at_least=1
    )
    max_num_frames: int | None = flag(None, "Stop after this many frames.", at_least=1)
    no_render: bool = flag(False, "Open no window.")
    fps: float = flag(0.0, "Frames per second of the window and the video. 0: the env's own speed.", at_least=0)
    save_video: bool = flag(False, "Write a video into the run folder instead of opening a window.")
    video_name: str = flag("replay", "The video's file name.")
    video_frames: int = flag(10**9, "Frames to record at most. Negative: the first episode only.")
    push_to_hub: bool = flag(False, "Record a video, then publish the agent on the Hugging Face Hub.")
    hf_repository: str | None = flag(None, "USER/NAME to publish to. Default: your user and the env's name.")
    hf_private: bool = flag(False, "Publish to a private repository.")

    @property
    def records(self) -> bool:
        return self.save_video or self.push_to_hub

    def idle_flags(self) -> dict[str, str]:
        """The flags that the others leave without effect, and why."""
        idle: dict[str, str] = {}
        if not self.push_to_hub:
            idle |= dict.fromkeys(("hf_repository", "hf_private"), "nothing is published without --push_to_hub")
        if not self.records:
            idle |= dict.fromkeys(("video_name", "video_frames"), "nothing is recorded without --save_video")
        return idle

    def __post_init__(self) -> None:
        if not self.video_name or {"/", "\\", "\0"} & set(self.video_name):
            raise UsageError(f"--video_name must be a file's name, without a folder, not {self.video_name!r}.")
        if self.video_frames == 0:
            raise UsageError("--video_frames=0 would record nothing. Give a positive number, or -1 for one episode.")
