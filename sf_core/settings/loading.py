"""Gathering the layers of a run's settings from its flags and its folder, and what the run stores of the result.

Nothing is written until `Settings.save` is called.
"""

import contextlib
import dataclasses
import platform
import re
import secrets
import subprocess
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sf_core.config import sample_factory
from sf_core.config.commands import PLAYBACK_SECTIONS
from sf_core.config.flags import Flag, Inherit, build_section, evaluation_flags, flags_of, without_unused
from sf_core.config.sections import (
    BatchConfig,
    Config,
    LayoutConfig,
    LocationConfig,
    ModelConfig,
    OptimizerConfig,
    RewardConfig,
    RunConfig,
    SavingConfig,
    WrappersConfig,
)
from sf_core.envs.family import EnvFamily
from sf_core.envs.gymnasium_envs import for_one_env
from sf_core.envs.registry import Env, env_factory, family_of, installed_families, installed_options, is_label
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import NORMALIZERS
from sf_core.errors import UsageError
from sf_core.settings.algorithms import ALGORITHM_SECTIONS, algorithm_in, training_flags
from sf_core.settings.env_files import EnvFiles, public_name
from sf_core.settings.resolve import ProbedEnv, Resolved, Sources, resolve
from sf_core.settings.trust import (
    SIGNATURES_KEY,
    check_code_was_typed,
    check_paths_were_typed,
    check_wrappers_were_typed,
    signatures_of,
    signed_names,
)
from sf_core.settings.upgrade import CONFIG_VERSION, VERSION_KEY, flags_of_bare_weights, upgraded_config
from sf_core.storage.folder import CODE_KEY, IDENTITY_KEY, RUN_ID_KEY, TYPED_KEY, RunFolder

if TYPE_CHECKING:  # The command line starts without PyTorch.
    from sf_core.models.custom import CustomParts

RECORDED_LIBRARIES = ("sample-forge", "torch", "numpy", "gymnasium", "vizdoom", "ale-py", "mujoco", "envpool")
TRUSTED_KEY = "trusted"  # This is not in the file. `read_saved` lists there the values whose signatures hold.
# A run's config keeps what it began with through every resume.
OF_THE_ORIGIN = ("warm_start", "demonstrations")
# A warm start leaves these behind, and has no early exploration, which would undo what it brings.
OF_THE_START = ("seed", "entropy_floor_env_steps", *OF_THE_ORIGIN, RUN_ID_KEY)
NO_EARLY_EXPLORATION = {"entropy_floor": 0.0, "noise_correlation": 0.0}
# A warm start that changes the algorithm leaves these behind too.
OF_LEARNING = flags_of(LayoutConfig, BatchConfig, RewardConfig, OptimizerConfig, SavingConfig, *ALGORITHM_SECTIONS)

Purpose = Literal["train", "play", "read"]  # Reading builds no env.


class Earlier(NamedTuple):
    """What a command builds on: the run that it resumes or starts from."""

    saved: dict[str, Any]  # This is its config.json, or empty.
    env: str  # The env stays even where the other settings are set aside.
    bare_weights: dict[str, Any] | None  # These are the flags in a checkpoint that has no config.
    path: str  # This is that run's folder.


@dataclass(frozen=True)
class Settings:
    """A resolved config, with what it was resolved from, its run folder, and what else the run stores.

    Attributes:
        saved: The earlier run's config.json, or nothing.
        had_checkpoints: Whether the folder had any when these settings were read.
        results: What the run has made of the flags that leave a choice to it, such as the seed and the layout.
        code_signatures: What tells the user's env and model from others in a report.
        identity: What tells them from others in a resume. See `identity.py`.
        env_files: The files of the env and of the evaluation env, by their flags, if files describe them.
        is_own: Whether this user has made every checkpoint that the run may resume from.
    """

    sources: Sources
    resolved: Resolved
    folder: RunFolder
    saved: Mapping[str, Any]
    had_checkpoints: bool
    results: Mapping[str, Any] = field(default_factory=dict)
    code_signatures: Mapping[str, str] = field(default_factory=dict)
    identity: Mapping[str, str] = field(default_factory=dict)
    env_files: Mapping[str, EnvFiles] = field(default_factory=dict)
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    is_own: bool = True

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def family(self) -> EnvFamily:
        return self.sources.family

    @property
    def env_title(self) -> str:
        """The env's name, or the path from which its file is read."""
        return str(self.env_files["env"].path) if "env" in self.env_files else self.config.run.env

    @property
    def is_resume(self) -> bool:
        """Whether training would carry on from a checkpoint in the run's folder."""
        return self.config.run.restart_behavior == "resume" and self.folder.has_checkpoints

    @property
    def trusted(self) -> set[str]:
        """The flags whose values this user gave, now or when the saved run was made."""
        return {*self.resolved.given, *self.saved.get(TRUSTED_KEY, ())}

    def with_sources(self, **changes: Any) -> "Settings":
        """Resolve the config again, with some fields of its `Sources` replaced."""
        sources = dataclasses.replace(self.sources, **changes)
        return dataclasses.replace(self, sources=sources, resolved=resolve(sources))

    def for_env(self, spec: EnvSpec, custom: "CustomParts | None" = None, num_envs: int = 1) -> "Settings":
        """Resolve the config again, now that the env and the user's model have been tried."""
        if custom is None:
            return self.with_sources(probed=ProbedEnv(spec, num_envs=num_envs))
        probed = ProbedEnv(
            spec,
            has_custom_parts=bool(custom.names),
            acts_with_custom_parts=bool(custom.for_acting().names),
            has_custom_encoder=bool(custom.encoder or custom.model),
            has_memory=custom.has_memory(spec.with_grids(self.config.model.grid_keys).kinds[0]),
            num_envs=num_envs,
        )
        return self.with_sources(probed=probed)

    def env_factory(self, env: Env | None, options: Any = None, render_mode: str | None = None) -> Callable[[], Any]:
        """Return a callable that makes `env` inside the run's wrappers. The env and options default to the run's."""
        config = self.config
        normalizers = [name for name in NORMALIZERS if getattr(config.model, name)]
        env = env or config.run.env
        paths = {config.flat()[flag]: str(files.path) for flag, files in self.env_files.items()}
        return env_factory(
            paths.get(env, env) if isinstance(env, str) else env,
            options or config.env_options,
            render_mode,
            config.wrappers.env_wrappers,
            normalizers if config.wrappers.replace_normalizers else None,
        )

    def evaluation_env_options(self) -> Any:
        """Build the options of the env that is used for evaluation during training."""
        values = self.config.flat()
        other = self.config.evaluation.eval_env
        family = family_of(other) if other else self.family
        for name, replaced in evaluation_flags(family.options).items():
            if values.get(name):
                values[replaced] = values[name]
            elif other:
                values.pop(replaced, None)
        options: Any = build_section(family.options, values)
        return for_one_env(options) if other else options

    def free_form(self) -> list[str]:
        """List the env's flags that may hold any text and are not at their defaults."""
        flags = flags_of(self.family.options)
        values = self.config.flat()
        changed = [name for name in flags if values[name] != self.resolved.default(name) and not flags[name].shared]
        return [name for name in changed if isinstance(values[name], dict) or flags[name].type is Any]

    def values(self) -> dict[str, Any]:
        """Return every flag's value, with the run's own choices filled in."""
        return {**self.config.flat(), **self.results}

    def inherited_flags(self) -> list[str]:
        """List the flags that describe the experiment itself, wherever it is run."""
        return [name for name, each in self.resolved.flags.items() if each.is_inherited]

    def save(self) -> None:
        """Write the config to the run's folder, and a copy of any files of its envs."""
        for flag, files in self.env_files.items():
            files.copy_to(self.folder.env_files[flag])
        self.folder.write_config(self.to_save())

    def to_save(self) -> dict[str, Any]:
        """Return the contents of config.json: every flag, which of them were given, and the software's versions."""
        values = self.values() | {name: self.saved[name] for name in OF_THE_ORIGIN if self.saved.get(name)}
        given = [*self.saved.get(TYPED_KEY, ()), *self.resolved.given]
        config = {
            **self.saved,
            **values,
            TYPED_KEY: {name: values[name] for name in given if name in values},
            CODE_KEY: dict(self.code_signatures),
            IDENTITY_KEY: dict(self.identity),
            RUN_ID_KEY: self.run_id,
            VERSION_KEY: CONFIG_VERSION,
            "versions": {"python": platform.python_version(), **_library_versions()},
            "git_hash": _git_commit(),
        }
        config.pop(TRUSTED_KEY, None)
        signed = sorted(self.trusted & {"env", "eval_env", "env_wrappers", *self.free_form()})
        if self.is_own:
            signed.append(RUN_ID_KEY)
        return config | {SIGNATURES_KEY: signatures_of(config, signed, self.folder)}


def load_settings(flags: Mapping[str, Any], purpose: Purpose = "train", earlier: Earlier | None = None) -> Settings:
    """Resolve the config as far as it can be without the env, and check it.

    `flags` may be a ChainMap of the typed flags over the config file's. Pass `earlier`, the result of `find_earlier`,
    when the run folder is on another machine.
    """
    folder = RunFolder.at(build_section(LocationConfig, flags))
    run = build_section(RunConfig, flags)
    had_checkpoints = folder.has_checkpoints
    saved, earlier_env, bare_weights, earlier_path = earlier or find_earlier(flags)
    env = run.env or earlier_env
    if not env:
        context = "" if folder.is_run else f"{folder.describe_absence()} "
        raise UsageError(f"{context}To start a run, name an env with --env.")
    family = family_of(env)

    given = sample_factory.without_unused_flags(flags, flags_of(family.options))
    if run.seed is None:
        given.pop("seed", None)
    _check_flags_are_the_familys(given, family, env)
    typed = flags.maps[0] if isinstance(flags, ChainMap) else flags
    sources = Sources(
        env,
        family,
        typed={name: value for name, value in given.items() if name in typed},
        file={name: value for name, value in given.items() if name not in typed},
        stored=_stored_layer(saved, family, given) if saved else bare_weights,
    )
    settings = Settings(sources, resolve(sources), folder, saved, had_checkpoints)

    config = settings.config
    if purpose == "train" and config.location.checkpoint:
        raise UsageError("A checkpoint's path names an agent to play. To train from it, give it to --warm_start.")
    if purpose == "train" and config.location.policy_index:
        raise UsageError("--policy_index picks a policy to play. To train from one, give its file to --warm_start.")
    if settings.is_resume:
        settings = dataclasses.replace(settings, is_own=RUN_ID_KEY in saved.get(TRUSTED_KEY, ()))
    if re.fullmatch(r"[0-9a-f]{12}", run_id := str(saved.get(RUN_ID_KEY))):
        settings = dataclasses.replace(settings, run_id=run_id)
    if purpose == "read":
        return settings
    evaluates = purpose == "train" and config.evaluation.eval_every_env_steps > 0
    require_trust(settings, evaluates)
    return dataclasses.replace(settings, env_files=_env_files(settings, RunFolder(Path(earlier_path)), evaluates))


def load_playback_settings(
    flags: Mapping[str, object], section: type, unused: Mapping[str, str], purpose: Purpose = "play"
) -> Settings:
    """Load an existing run's settings for a command other than `train`.

    `section` has the command's own flags. `unused` maps those of them that have no effect to the reason.
    """
    folder = RunFolder.at(build_section(LocationConfig, flags))
    if not folder.is_run:
        raise UsageError(folder.describe_absence())
    if not flags.get("env") and not folder.config.is_file():
        raise UsageError(f"{folder.path} has no config.json to take the env from. Name it with --env.")

    reasons = dict.fromkeys(flags_of(*PLAYBACK_SECTIONS), "it belongs to another command")
    reasons |= dict.fromkeys((*training_flags(), *evaluation_flags(*installed_options())), "it applies to training")
    used = {"preset", *flags_of(LocationConfig, ModelConfig, WrappersConfig, section)}
    reasons = {name: reason for name, reason in reasons.items() if name not in used}
    flags = without_unused(flags, {**reasons, **unused})

    of_the_command = flags_of(section).keys() - {"env", "eval_deterministic"}
    if flags.get("eval_deterministic") in (None, "None"):
        of_the_command.add("eval_deterministic")
    return load_settings({name: value for name, value in flags.items() if name not in of_the_command}, purpose)


def find_earlier(flags: Mapping[str, object]) -> Earlier:
    """Find what these flags build on: the run's own settings, those of a warm start, or none."""
    folder = RunFolder.at(build_section(LocationConfig, flags))
    run = build_section(RunConfig, flags)
    resumes = run.restart_behavior == "resume"
    saved = read_saved(folder) if resumes else {}
    earlier = inherited(saved, flags_of(RunConfig))

    # A run that ended before its first checkpoint has nothing to pass on to a new command.
    differs = any(flags[name] != earlier.get(name, "") for name in ("env", "preset") if name in flags)
    if (differs or ("env" in flags and RUN_ID_KEY in saved)) and not folder.has_checkpoints:
        saved = {}

    origin: RunFolder | None = folder
    if run.warm_start and not (resumes and any(folder.checkpoints.glob("*.pth"))):
        origin = _run_to_start_from(Path(run.warm_start).expanduser(), folder, run.restart_behavior)
        saved = _settings_to_start_from(origin, run.env) if origin else {}
        earlier = inherited(saved, flags_of(RunConfig))
        if run.preset and run.preset != earlier.get("preset"):
            saved = {}
        if saved and "algo" in flags and algorithm_in(flags) is not algorithm_in(saved):
            saved = {name: value for name, value in saved.items() if name not in OF_LEARNING}

    weights = None if saved else _first_weights(run, folder)
    bare_weights = flags_of_bare_weights(weights) if weights else None
    return Earlier(saved, earlier.get("env", ""), bare_weights, str((origin or folder).path))


def read_saved(folder: RunFolder) -> dict[str, Any]:
    """Read a run's saved settings and bring them up to date. The result is empty if it has none."""
    saved = folder.read_config()
    if not saved:
        return {}
    return upgraded_config(saved, folder.config) | {TRUSTED_KEY: signed_names(saved, folder)}


def inherited(saved: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Return the saved values of these flags that apply to a later run."""
    values = {}
    for name, each in flags.items():
        was_given = name in saved.get(TYPED_KEY, ())
        if name in saved and (each.is_inherited or (each.inherit is Inherit.IF_TYPED and was_given)):
            try:
                values[name] = each.parse(saved[name])
            except UsageError as error:
                raise UsageError(f"In the run's config.json, {error} Correct it there.") from None
    return values


def require_trust(settings: Settings, evaluates: bool = False) -> None:
    """Refuse saved values that could import code or name a file, unless they are this user's own.

    Call it before an env is built. `evaluates` extends the check to the evaluation env.
    """
    values = settings.config.flat()
    unused = set() if evaluates else {"eval_env", *evaluation_flags(settings.family.options)}
    trusted = settings.trusted | unused
    for name in {"env", "eval_env"} - {*settings.resolved.given, *unused}:
        is_file = family_of(values[name]).is_file(values[name])  # Its copy has a signature of its own.
        if not is_file and (name not in trusted or is_label(values[name])):
            check_code_was_typed({name: values[name]})
    check_paths_were_typed({name: values[name] for name in settings.free_form() if name not in trusted})
    if "env_wrappers" not in trusted:
        check_wrappers_were_typed(values["env_wrappers"])


def _env_files(settings: Settings, earlier: RunFolder, evaluates: bool) -> dict[str, EnvFiles]:
    """Read the files that the env's flags name now, or else the earlier run's copies of them."""
    values = settings.config.flat()
    given = settings.resolved.given
    return {
        flag: EnvFiles.at(Path(name)) if flag in given else EnvFiles.kept_by(earlier, flag, name)
        for flag in (("env", "eval_env") if evaluates else ("env",))
        if family_of(name := values[flag]).is_file(name)
    }


def _stored_layer(saved: Mapping[str, Any], family: EnvFamily, given: Collection[str]) -> dict[str, Any]:
    values = inherited(saved, training_flags(family.options))
    # A recurrence that merely followed the rollout goes on following it.
    was_never_given = "recurrence" not in (*given, *saved.get(TYPED_KEY, ()))
    if was_never_given and values.get("recurrence") in (1, values.get("rollout")):
        values.pop("recurrence", None)
    return values


def _check_flags_are_the_familys(names: Collection[str], family: EnvFamily, env: str) -> None:
    for other in installed_families():
        foreign = flags_of(other.options).keys() - flags_of(family.options).keys()
        if misplaced := sorted(foreign.intersection(names)):
            raise UsageError(
                f"--{misplaced[0]} is a flag of {other.options.__doc__} envs, and {env} is not one. Leave it out."
            )


def _run_to_start_from(source: Path, folder: RunFolder, restart_behavior: str) -> RunFolder | None:
    """Return the run that holds the --warm_start weights, if there is one."""
    if restart_behavior != "resume" and folder.contains(source):
        raise UsageError(
            f"--warm_start is in the run that would be cleared, {folder.path}. Choose another --experiment."
        )
    run = RunFolder.holding(source) if source.is_file() else RunFolder(source)
    if run and not run.is_run:
        raise UsageError(
            f"--warm_start needs a run or a checkpoint. {RunFolder(source).describe_absence(f'{source.parent}/')}"
        )
    return run


def _settings_to_start_from(run: RunFolder, env: str) -> dict[str, Any]:
    """Read a run's settings, less those of its start, and those that would not apply if `env` names another env."""
    if not (saved := read_saved(run)):
        return {}
    left_out = set(OF_THE_START)
    if env and public_name(env) != public_name(earlier_env := str(saved.get("env"))):
        flags = flags_of(family_of(earlier_env).options)
        left_out |= {name for name, each in flags.items() if each.inherit is Inherit.SAME_ENV}
    return {name: value for name, value in saved.items() if name not in left_out} | NO_EARLY_EXPLORATION


def _first_weights(run: RunConfig, folder: RunFolder) -> Path | None:
    """Return the checkpoint that training would start from, or None if it would build a new model."""
    source = Path(run.warm_start).expanduser()
    candidates = [folder] if run.restart_behavior == "resume" else []
    if run.warm_start and not source.is_file():
        candidates.append(RunFolder(source))
    for candidate in candidates:
        if any(candidate.checkpoints.glob("*.pth")):
            from sf_core.storage.checkpoints import CheckpointStore

            if latest := CheckpointStore(candidate.checkpoints).find("latest"):
                return latest.path
    return source if source.is_file() else None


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
