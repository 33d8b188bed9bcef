"""From typed flags and a run folder to a config, and back to what config.json holds. Nothing is created here."""

import logging
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from sf_core.config.flags import Inherit, build_section, flags_of
from sf_core.config.resolve import TYPED_KEY, inherited, resolve_config
from sf_core.config.sections import TRAINING_SECTIONS, Config, LocationConfig, ModelConfig, PlaybackConfig, RunConfig
from sf_core.envs.registry import EnvFamily, family_of, installed_families
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder

log = logging.getLogger(__name__)

RECORDED_LIBRARIES = ("sample-forge", "torch", "numpy", "gymnasium")


@dataclass(frozen=True)
class Settings:
    config: Config
    family: EnvFamily
    folder: RunFolder
    typed: Mapping[str, object]
    saved: Mapping[str, Any]

    def to_save(self) -> dict[str, Any]:
        values = self.config.flat()
        typed = {name: values[name] for name in (*self.saved.get(TYPED_KEY, ()), *self.typed) if name in values}
        versions = {"python": platform.python_version(), **{name: _version(name) for name in RECORDED_LIBRARIES}}
        return {**self.saved, **values, TYPED_KEY: typed, "versions": versions, "git_hash": _git_commit()}

    def to_share(self) -> dict[str, Any]:
        """What another user's run would inherit, and so no path, device or unknown key of this machine's."""
        flags = flags_of(*TRAINING_SECTIONS.values(), self.family.options)
        values = self.config.flat() | inherited(self.saved, flags)
        shared = {name: values[name] for name, spec in flags.items() if spec.inherit in (Inherit.ALWAYS, Inherit.FIXED)}
        return shared | {name: self.saved[name] for name in ("versions", "git_hash") if name in self.saved}


def load_playback_settings(typed: Mapping[str, object]) -> tuple[Settings, PlaybackConfig]:
    playback = build_section(PlaybackConfig, typed)
    folder = RunFolder.at(build_section(LocationConfig, typed))
    if not folder.is_run:
        raise UsageError(folder.describe_absence())
    if not playback.env and not folder.config.is_file():
        raise UsageError(f"{folder.path} has no config.json to take the env from. Name it with --env.")

    own = flags_of(PlaybackConfig).keys() - {"env"}
    idle = flags_of(*TRAINING_SECTIONS.values()).keys() - flags_of(LocationConfig, ModelConfig, PlaybackConfig).keys()
    no_effect = dict.fromkeys(idle, "it applies to training")
    if not playback.push_to_hub:
        no_effect |= dict.fromkeys(("hf_repository", "hf_private"), "nothing is published without --push_to_hub")
    if not playback.records:
        no_effect |= dict.fromkeys(("video_name", "video_frames"), "nothing is recorded without --save_video")
    for name in sorted(typed.keys() & no_effect.keys()):
        log.warning("--%s has no effect: %s.", name, no_effect[name])
    return load_settings({name: value for name, value in typed.items() if name not in own | idle}), playback


def load_settings(typed: Mapping[str, object]) -> Settings:
    folder = RunFolder.at(build_section(LocationConfig, typed))
    run = build_section(RunConfig, typed)
    saved = folder.read_config() if run.restart_behavior == "resume" else {}
    if run.env not in ("", saved.get("env")) and not any(folder.checkpoints.glob("*.pth")):
        saved = {}  # a false start on another env has nothing to pass on

    env = run.env or inherited(saved, flags_of(RunConfig)).get("env")
    if not env:
        context = "" if folder.is_run else f"{folder.describe_absence()} "
        raise UsageError(f"{context}To start a run, name an env with --env.")
    if ":" in env and not run.env:
        raise UsageError(f"This run's env imports a Python module. If you trust it, type --env={env!r} again.")

    family = family_of(env)
    for other in installed_families():
        for name in typed.keys() & flags_of(other.options).keys() - flags_of(family.options).keys():
            raise UsageError(f"--{name} is a flag of {other.options.__doc__} envs, and {env} is not one. Leave it out.")
    return Settings(resolve_config(typed, saved, family.defaults, family.options), family, folder, typed, saved)


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"


def _git_commit() -> str:
    """The commit of the working directory's repository: the user's own code."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
