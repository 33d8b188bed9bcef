"""From typed flags and a run folder to a config, and back to what config.json holds. Nothing is created here."""

import dataclasses
import logging
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from sf_core.config.defaults import defaults_for
from sf_core.config.flags import Inherit, build_section, flags_of
from sf_core.config.resolve import TYPED_KEY, inherited, resolve_config
from sf_core.config.sections import TRAINING_SECTIONS, Config, LocationConfig, ModelConfig, RunConfig
from sf_core.envs.family import EnvFamily
from sf_core.envs.registry import family_of, installed_families
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.trust import refuse_untyped, without_paths

log = logging.getLogger(__name__)

RECORDED_LIBRARIES = ("sample-forge", "torch", "numpy", "gymnasium")


@dataclass(frozen=True)
class Settings:
    config: Config
    family: EnvFamily
    folder: RunFolder
    typed: Mapping[str, object]
    saved: Mapping[str, Any]

    def for_env(self, has_images: bool, slots: int, has_memory: bool | None = None) -> "Settings":
        """With the defaults that depend on the env, once it has been seen."""
        preset = str(self.typed.get("preset", ""))
        defaults = defaults_for(has_images, slots, self.config.batch) | self.family.defaults_under(preset)
        config = resolve_config(self.typed, self.saved, defaults, self.family.options, has_memory)
        return dataclasses.replace(self, config=config)

    def evaluation_env_options(self) -> Any:
        values, other = self.config.flat(), self.config.evaluation.eval_env
        arguments = values.get("eval_env_kwargs") or (None if other else values.get("env_kwargs"))
        family = family_of(other) if other else self.family
        return build_section(family.options, values | {"env_kwargs": arguments, "env_agents": None})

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
        shared |= {name: without_paths(value) for name, value in shared.items() if isinstance(value, dict)}
        return shared | {name: self.saved[name] for name in ("versions", "git_hash") if name in self.saved}


def load_playback_settings(typed: Mapping[str, object], own: type, idle: Mapping[str, str]) -> Settings:
    """The settings of the run that a command will play. `own` is the command's section, and `idle` its idle flags."""
    folder = RunFolder.at(build_section(LocationConfig, typed))
    if not folder.is_run:
        raise UsageError(folder.describe_absence())
    if not typed.get("env") and not folder.config.is_file():
        raise UsageError(f"{folder.path} has no config.json to take the env from. Name it with --env.")

    training = {*flags_of(*TRAINING_SECTIONS.values()), "eval_env_kwargs"}
    training -= flags_of(LocationConfig, ModelConfig, own).keys()
    no_effect = {**dict.fromkeys(training, "it applies to training"), **idle}
    for name in sorted(typed.keys() & no_effect.keys()):
        log.warning("--%s has no effect: %s.", name, no_effect[name])
    left_out = training | flags_of(own).keys() - {"env"}
    return load_settings({name: value for name, value in typed.items() if name not in left_out}, trains=False)


def load_settings(typed: Mapping[str, object], trains: bool = True) -> Settings:
    folder = RunFolder.at(build_section(LocationConfig, typed))
    run = build_section(RunConfig, typed)
    saved = folder.read_config() if run.restart_behavior == "resume" else {}
    earlier = inherited(saved, flags_of(RunConfig))
    differs = any(typed[name] != earlier.get(name, "") for name in ("env", "preset") if name in typed)
    if differs and not any(folder.checkpoints.glob("*.pth")):
        saved = {}  # a false start on another env or recipe has nothing to pass on
    if run.warm_start and not (run.restart_behavior == "resume" and any(folder.checkpoints.glob("*.pth"))):
        saved = _settings_to_start_from(Path(run.warm_start).expanduser(), folder, run.restart_behavior)
        earlier = inherited(saved, flags_of(RunConfig))
        if run.preset and run.preset != earlier.get("preset"):
            saved = {}

    env = run.env or earlier.get("env")
    if not env:
        context = "" if folder.is_run else f"{folder.describe_absence()} "
        raise UsageError(f"{context}To start a run, name an env with --env.")

    family = family_of(env)
    for other in installed_families():
        for name in typed.keys() & flags_of(other.options).keys() - flags_of(family.options).keys():
            raise UsageError(f"--{name} is a flag of {other.options.__doc__} envs, and {env} is not one. Leave it out.")
    # A saved config holds what its preset set, so the preset that it names is not needed again.
    config = resolve_config(typed, saved, family.defaults_under(run.preset), family.options)
    evaluates = trains and config.evaluation.eval_every_env_steps > 0
    refuse_untyped(["env", "env_kwargs", *["eval_env", "eval_env_kwargs"] * evaluates], config.flat(), typed)
    return Settings(config, family, folder, typed, saved)


def _settings_to_start_from(source: Path, folder: RunFolder, restart_behavior: str) -> dict[str, Any]:
    """Those of the run that holds the weights, if one does, less its seed."""
    if restart_behavior != "resume" and folder.contains(source):
        raise UsageError(
            f"--warm_start is in the run that would be cleared, {folder.path}. Choose another --experiment."
        )
    places = source.absolute().parents[:3] if source.is_file() else [source]
    run = next((run for run in map(RunFolder, places) if run.is_run), None)
    if run is None and not source.is_file():
        raise UsageError(
            f"--warm_start needs a run or a checkpoint. {RunFolder(source).describe_absence(f'{source.parent}/')}"
        )
    return {name: value for name, value in run.read_config().items() if name != "seed"} if run else {}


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
