"""Resolving a run's config from typed flags and saved settings, and preparing it to be saved.

"Typed" flags are those that the user gave explicitly, on the command line or as keywords. Nothing is written here.
"""

import contextlib
import dataclasses
import math
import platform
import re
import secrets
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sf_core.config import sample_factory
from sf_core.config.algorithms import (
    PPO,
    algorithm_named,
    saved_algorithm,
    with_algorithm_defaults,
    with_known_algorithm,
)
from sf_core.config.commands import PLAYBACK_SECTIONS
from sf_core.config.flags import build_section, flags_of
from sf_core.config.sections import (
    CONVNET_FLAGS,
    TRAINING_SECTIONS,
    Config,
    LocationConfig,
    ModelConfig,
    RunConfig,
    WrappersConfig,
    training_flags,
)
from sf_core.envs.family import EnvFamily
from sf_core.envs.gymnasium_envs import for_one_env
from sf_core.envs.registry import Env, env_factory, family_of, installed_families, is_label
from sf_core.envs.spaces import privileged_keys
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import NORMALIZERS
from sf_core.errors import UsageError
from sf_core.settings.recipes import CHOSEN_MODEL_FLAGS, EnvTraits, defaults_for
from sf_core.settings.resolve import TYPED_KEY, inherited, resolve_config, without_unused
from sf_core.settings.trust import (
    SIGNATURES_KEY,
    check_code_was_typed,
    check_paths_were_typed,
    check_wrappers_were_typed,
    signatures_of,
    signed_names,
)
from sf_core.storage.folder import RUN_ID_KEY, RunFolder

if TYPE_CHECKING:  # the command line starts without PyTorch
    from sf_core.models.custom import CustomParts

RECORDED_LIBRARIES = ("sample-forge", "torch", "numpy", "gymnasium", "vizdoom", "ale-py", "mujoco", "envpool")
CODE_KEY = "code_signatures"
IDENTITY_KEY = "identity"  # see `identity.py`
TRUSTED_KEY = "trusted"  # not in the file: `read_saved` lists there the values whose signatures hold
OF_THE_ORIGIN = ("warm_start", "demonstrations")  # what a run began with, which its config keeps through every resume
# The early exploration would undo what a warm start brings.
OF_THE_START = ("seed", "entropy_floor", "entropy_floor_env_steps", "noise_correlation", *OF_THE_ORIGIN, RUN_ID_KEY)
# What a warm start leaves behind when it changes the algorithm.
OF_THE_ALGORITHM = flags_of(
    *(TRAINING_SECTIONS[name] for name in ("algorithm", "layout", "batch", "loss", "optimizer", "sac", "saving"))
)

SavedSettings = tuple[dict[str, Any], str]  # saved settings, and their env, which stays even where they are set aside
Purpose = Literal["train", "play", "read"]  # reading builds no env


@dataclass(frozen=True)
class Settings:
    """A resolved config, with its env family, its run folder and the sources that it was resolved from.

    `typed` flags override the `saved` settings of an earlier run, which override `defaults`.
    """

    config: Config
    family: EnvFamily
    folder: RunFolder
    typed: Mapping[str, object]
    saved: Mapping[str, Any]
    defaults: Mapping[str, object]  # the family's, or its preset's
    code_signatures: Mapping[str, str] = field(default_factory=dict)  # what tells the user's env and model from others
    identity: Mapping[str, str] = field(default_factory=dict)
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    is_own: bool = True  # whether this user has made every checkpoint that it may resume from

    @property
    def is_resume(self) -> bool:
        """Whether training would carry on from a checkpoint in the run's folder."""
        return self.config.run.restart_behavior == "resume" and self.folder.has_checkpoints

    def for_env(self, spec: EnvSpec, custom: "CustomParts | None" = None) -> "Settings":
        """Resolve the config again, adding the defaults that depend on the probed env and on the user's model."""
        of_weights = None if self.saved else self.flags_of_bare_weights()
        is_tuned = self.config.run.preset or self.family.defaults or self.config.algorithm.algo != PPO
        with_recipe = of_weights is None and not (self.saved or is_tuned)
        given = {*self.typed, *inherited(self.saved, training_flags()), *self.defaults}
        # The user's modules and convnet flags were meant for an image.
        may_be_grid = with_recipe and not (custom and custom.names) and given.isdisjoint(CONVNET_FLAGS)
        grid_keys = spec.likely_grid_keys if may_be_grid and "grid_keys" not in given else self.config.model.grid_keys
        spec = spec.with_grids(grid_keys)
        inputs = sum(math.prod(field.shape) for field in spec.observations.fields)
        is_custom = bool(custom and custom.for_acting().names)
        actions = spec.actions.columns, not any(kind.actions.choices for kind in spec.kinds)
        traits = EnvTraits(spec.has_images, spec.num_agents, bool(spec.agents), inputs, is_custom, *actions)
        defaults = defaults_for(traits, self.config, given, with_recipe) | {"grid_keys": grid_keys}
        defaults |= {"critic_obs_keys": privileged_keys(spec.observation_space)} if of_weights is None else {}
        defaults |= {"num_workers": 1, "num_envs_per_worker": 1} if spec.has_one_copy else {}
        defaults |= {**self.defaults, **(of_weights or {})}
        has_memory = custom.has_memory(spec.kinds[0]) if custom else None
        config = resolve_config(self.typed, self.saved, defaults, self.family.options, has_memory)
        return dataclasses.replace(self, config=config)

    def flags_of_bare_weights(self) -> dict[str, object] | None:
        """Return what the weights to start from say of their model, or None if a new model is to be trained."""
        from sf_core.storage.checkpoints import CheckpointStore, open_checkpoint

        run, source = self.config.run, Path(self.config.run.warm_start).expanduser()
        found = CheckpointStore(self.folder.checkpoints).find("latest") if run.restart_behavior == "resume" else None
        if not found and run.warm_start and not source.is_file():
            found = CheckpointStore(RunFolder(source).checkpoints).find("latest")
        if not (found or source.is_file()):
            return None
        stored = open_checkpoint(found.path if found else source).get("model_flags", {})
        return {name: stored[name] for name in CHOSEN_MODEL_FLAGS if name in stored}

    def env_factory(self, env: Env | None, options: Any = None, render_mode: str | None = None) -> Callable[[], Any]:
        """Return a callable that makes `env` inside the run's wrappers. The env and options default to the run's."""
        config = self.config
        flags = [name for name in NORMALIZERS if getattr(config.model, name)]
        wrappers = config.wrappers.env_wrappers, flags if config.wrappers.replace_normalizers else None
        return env_factory(env or config.run.env, options or config.env_options, render_mode, *wrappers)

    def evaluation_env_options(self) -> Any:
        """Build the options of the env that is used for evaluation during training."""
        values, other = self.config.flat(), self.config.evaluation.eval_env
        arguments = values.get("eval_env_kwargs") or (None if other else values.get("env_kwargs"))
        family = family_of(other) if other else self.family
        options: Any = build_section(family.options, values | {"env_kwargs": arguments})
        return for_one_env(options) if other else options

    def free_form(self) -> list[str]:
        """List the env's flags that may hold any text and are not at their defaults."""
        flags, values = flags_of(self.family.options), self.config.flat()
        changed = (name for name, spec in flags.items() if values[name] != self.defaults.get(name, spec.default))
        return [name for name in changed if isinstance(values[name], dict) or flags[name].type is Any]

    @property
    def trusted(self) -> set[str]:
        """The flags whose values this user gave, now or when the saved run was made."""
        return {*self.typed, *self.saved.get(TRUSTED_KEY, ())}

    def to_save(self) -> dict[str, Any]:
        """Return the contents of config.json: every flag, which of them were typed, and the software versions."""
        values = self.config.flat()
        values |= {name: self.saved[name] for name in OF_THE_ORIGIN if self.saved.get(name)}
        typed = {name: values[name] for name in (*self.saved.get(TYPED_KEY, ()), *self.typed) if name in values}
        versions = {"python": platform.python_version(), **_library_versions()}
        about = {CODE_KEY: dict(self.code_signatures), IDENTITY_KEY: dict(self.identity), RUN_ID_KEY: self.run_id}
        config = {**self.saved, **values, TYPED_KEY: typed, **about, "versions": versions, "git_hash": _git_commit()}
        config.pop(TRUSTED_KEY, None)
        signed = self.trusted & {"env", "eval_env", "env_wrappers", *self.free_form()}
        return config | {
            SIGNATURES_KEY: signatures_of(config, sorted(signed) + [RUN_ID_KEY] * self.is_own, self.folder)
        }

    def inherited_flags(self) -> list[str]:
        """List the flags that describe the experiment itself, wherever it is run."""
        flags = training_flags(self.family.options)
        return [name for name, spec in flags.items() if spec.is_inherited]


def load_playback_settings(
    typed: Mapping[str, object], own: type, idle: Mapping[str, str], purpose: Purpose = "play"
) -> Settings:
    """Load an existing run's settings for a command other than `train`.

    `own` is the command's flag section. `idle` maps its flags that have no effect to the reason why.
    """
    folder = RunFolder.at(build_section(LocationConfig, typed))
    if not folder.is_run:
        raise UsageError(folder.describe_absence())
    if not typed.get("env") and not folder.config.is_file():
        raise UsageError(f"{folder.path} has no config.json to take the env from. Name it with --env.")

    others = dict.fromkeys(flags_of(*PLAYBACK_SECTIONS), "it belongs to another command")
    others |= dict.fromkeys((*training_flags(), "eval_env_kwargs"), "it applies to training")
    used = {"preset", *flags_of(LocationConfig, ModelConfig, WrappersConfig, own)}
    no_effect = {name: reason for name, reason in others.items() if name not in used} | dict(idle)
    typed, left_out = without_unused(typed, no_effect), flags_of(own).keys() - {"env", "eval_deterministic"}
    left_out |= {name for name in ("eval_deterministic",) if typed.get(name) in (None, "None")}
    settings = load_settings({name: value for name, value in typed.items() if name not in left_out}, purpose)
    if settings.saved:
        return settings
    # These say how the env is read and stepped, so they are needed before it is probed.
    defaults = {**settings.defaults, **(settings.flags_of_bare_weights() or {})}
    config = resolve_config(settings.typed, {}, defaults, settings.family.options)
    return dataclasses.replace(settings, config=config)


def saved_settings_for(typed: Mapping[str, object]) -> SavedSettings:
    """Return the saved settings that these flags build on, and their env: the run's own, a warm start's, or none."""
    folder = RunFolder.at(build_section(LocationConfig, typed))
    run = build_section(RunConfig, typed)
    saved = read_saved(folder) if run.restart_behavior == "resume" else {}
    earlier = inherited(saved, flags_of(RunConfig))
    differs = any(typed[name] != earlier.get(name, "") for name in ("env", "preset") if name in typed)
    if (differs or ("env" in typed and RUN_ID_KEY in saved)) and not folder.has_checkpoints:
        saved = {}  # a run that ended before its first checkpoint has nothing to pass on to a new command
    if run.warm_start and not (run.restart_behavior == "resume" and any(folder.checkpoints.glob("*.pth"))):
        saved = _settings_to_start_from(Path(run.warm_start).expanduser(), folder, run.restart_behavior)
        earlier = inherited(saved, flags_of(RunConfig))
        if run.preset and run.preset != earlier.get("preset"):
            saved = {}
        if saved and "algo" in typed and algorithm_named(typed["algo"]) != saved["algo"]:
            saved = {name: value for name, value in saved.items() if name not in OF_THE_ALGORITHM}
    return saved, earlier.get("env", "")


def load_settings(
    typed: Mapping[str, object], purpose: Purpose = "train", earlier: SavedSettings | None = None
) -> Settings:
    """Resolve the config from typed flags, saved settings and the env family's defaults, and check it.

    Pass `earlier`, the result of `saved_settings_for`, when the run folder is on another machine.
    """
    folder, run = RunFolder.at(build_section(LocationConfig, typed)), build_section(RunConfig, typed)
    saved, earlier_env = earlier or saved_settings_for(typed)
    env = run.env or earlier_env
    if not env:
        context = "" if folder.is_run else f"{folder.describe_absence()} "
        raise UsageError(f"{context}To start a run, name an env with --env.")

    family = family_of(env)
    typed = {name: value for name, value in typed.items() if name != "seed" or run.seed is not None}
    typed = with_known_algorithm(sample_factory.without_unused_flags(typed, flags_of(family.options)))
    for other in installed_families():
        for name in typed.keys() & flags_of(other.options).keys() - flags_of(family.options).keys():
            raise UsageError(f"--{name} is a flag of {other.options.__doc__} envs, and {env} is not one. Leave it out.")
    # A saved config holds what its preset set, so it opens even if its family has that preset no more.
    preset = run.preset or next((name for name in family.preset_names if name == saved.get("preset")), "")
    options: Any = build_section(family.options, {**inherited(saved, flags_of(family.options)), **typed})
    defaults = family.defaults_under(preset, env, options) | {"env": env}
    defaults = with_algorithm_defaults(defaults, algorithm_named({**defaults, **saved, **typed}.get("algo")))
    if "gamma" in typed:  # a default schedule would lead away from it
        defaults.pop("final_gamma", None)
    config = resolve_config(typed, saved, defaults, family.options)
    if purpose == "train" and config.location.checkpoint:
        raise UsageError("A checkpoint's path names an agent to play. To train from it, give it to --warm_start.")
    if purpose == "train" and config.location.policy_index:
        raise UsageError("--policy_index picks a policy to play. To train from one, give its file to --warm_start.")
    settings = Settings(config, family, folder, typed, saved, defaults)
    if settings.is_resume:
        settings = dataclasses.replace(settings, is_own=RUN_ID_KEY in saved.get(TRUSTED_KEY, ()))
    if re.fullmatch(r"[0-9a-f]{12}", run_id := str(saved.get(RUN_ID_KEY))):
        settings = dataclasses.replace(settings, run_id=run_id)
    if purpose != "read":
        require_trust(settings, purpose == "train" and config.evaluation.eval_every_env_steps > 0)
    return settings


def require_trust(settings: Settings, evaluates: bool = False) -> None:
    """Refuse saved values that could import code or name a file, unless they are this user's own.

    Call it before an env is built. `evaluates` extends the check to the evaluation env.
    """
    values, unused = settings.config.flat(), set[str]() if evaluates else {"eval_env", "eval_env_kwargs"}
    trusted = settings.trusted | unused
    for name in {"env", "eval_env"} - settings.typed.keys() - unused:
        if name not in trusted or is_label(values[name]):
            check_code_was_typed({name: values[name]})
    check_paths_were_typed({name: values[name] for name in settings.free_form() if name not in trusted})
    if "env_wrappers" not in trusted:
        check_wrappers_were_typed(values["env_wrappers"])


def read_saved(folder: RunFolder) -> dict[str, Any]:
    """Read a run's saved settings, converting them if Sample Factory wrote them."""
    saved = folder.read_config()
    trusted = signed_names(saved, folder)
    if sample_factory.is_theirs(saved):
        env = str(saved.get("env"))
        family = family_of(env)
        preset = family.defaults_under(sample_factory.PRESET, env, family.options())
        saved = sample_factory.as_ours(saved, preset, training_flags(family.options))
    return saved | {"algo": saved_algorithm(saved), TRUSTED_KEY: trusted} if saved else {}


def _settings_to_start_from(source: Path, folder: RunFolder, restart_behavior: str) -> dict[str, Any]:
    """Read the settings of the run that holds the --warm_start weights, if there is one, less those of its start."""
    if restart_behavior != "resume" and folder.contains(source):
        raise UsageError(
            f"--warm_start is in the run that would be cleared, {folder.path}. Choose another --experiment."
        )
    run = RunFolder.holding(source) if source.is_file() else RunFolder(source)
    if run and not run.is_run:
        raise UsageError(
            f"--warm_start needs a run or a checkpoint. {RunFolder(source).describe_absence(f'{source.parent}/')}"
        )
    return {name: value for name, value in read_saved(run).items() if name not in OF_THE_START} if run else {}


def _library_versions() -> dict[str, str]:
    versions = {}
    for library in RECORDED_LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _git_commit() -> str:
    """Return the commit of the working directory's repository, which holds the user's own code."""
    try:
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
