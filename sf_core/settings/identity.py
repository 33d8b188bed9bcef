"""Whether a command is the same experiment as a saved run, which folder it gets, and what a resume may change.

An experiment is its defining flags, and its *identity*: hashes of the user's env and model, which no flag describes.
"""

import itertools
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sf_core.config.flags import Flag, Inherit, build_section, evaluation_flags, flags_of
from sf_core.config.sections import (
    DEFAULT_EXPERIMENT,
    NO_BUDGET,
    LayoutConfig,
    LocationConfig,
    PeriodicEvaluationConfig,
    RecoveryConfig,
    RunConfig,
    SavingConfig,
)
from sf_core.envs.gymnasium_envs import VectorOptions
from sf_core.envs.registry import GYMNASIUM, Env, family_of, is_label, source_of
from sf_core.envs.signature import hash_of_code, short_hash
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.settings.algorithms import DEFAULT_ALGORITHM, algorithm_in, training_flags
from sf_core.settings.loading import TRUSTED_KEY, Settings, inherited, read_saved
from sf_core.settings.trust import SIGNATURES_KEY, signatures_of
from sf_core.storage.folder import IDENTITY_KEY, START_AFRESH, TYPED_KEY, RunFolder

log = logging.getLogger(__name__)


Identity = Mapping[str, str]

VARIES = "varies"  # This stands for the hash of an env's arguments, if two copies have different ones.

# These say how long and where an experiment runs, and what is recorded of it.
_OF_THE_RUNNING = flags_of(RecoveryConfig, LayoutConfig, SavingConfig, PeriodicEvaluationConfig)
NOT_DEFINING = {*_OF_THE_RUNNING, "train_for_env_steps"} - {"async_rl"}

# These stand among the names of the flags that a resume changes.
ENV_CODE = "the env's code"
MODEL_CODE = "the model's code"


def defining_flags(options: type) -> dict[str, Flag]:
    """Return the flags that make a run the experiment that it is. `options` is the section of its env's family."""
    flags = training_flags(options)
    left_out = {*NOT_DEFINING, *evaluation_flags(options)}
    return {name: flag for name, flag in flags.items() if flag.is_inherited and name not in left_out}


def identity_of(settings: Settings, env: Env | None, spec: EnvSpec, model_parts: tuple[Any, ...]) -> dict[str, str]:
    """Describe the run's env, which is made by `env` if it is code, and the custom parts of the model."""
    if files := settings.env_files.get("env"):
        return {"env": files.signature, "env_code": short_hash(files.digest), "model": hash_of_code(*model_parts)}
    name = settings.config.run.env
    code = hash_of_code(source_of(env or name)) + spec.code_hash
    is_code = is_label(name) or (code and family_of(name) is GYMNASIUM)
    signature = f"{spec.signature.rpartition(' ')[0]} {VARIES}" if spec.copies_differ else spec.signature
    return {
        "env": signature if is_code else "",
        "env_code": code if is_code else "",
        "model": hash_of_code(*model_parts),
    }


def saved_identity(saved: Mapping[str, Any]) -> dict[str, str]:
    """Return as much of its identity as a run has saved."""
    identity = saved.get(IDENTITY_KEY)
    return {name: str(text) for name, text in identity.items()} if isinstance(identity, dict) else {}


def changed_parts(identity: Identity, saved: Mapping[str, Any]) -> set[str]:
    """Return the parts of an identity that differ from a saved run's."""
    earlier = saved_identity(saved)
    changed = {name for name, text in earlier.items() if identity.get(name, text) != text}
    kinds, _, hashes = zip(*(each.get("env", "").rpartition(" ") for each in (identity, earlier)), strict=True)
    return changed - {"env"} if VARIES in hashes and kinds[0] == kinds[1] else changed


def kind_of_env(name: str, identity: Identity) -> str:
    """Return an env's id, or else its class, however it was named or passed."""
    return identity.get("env", "").rpartition(" ")[0] or name.rpartition(":")[2]


def kind_of_saved_env(saved: Mapping[str, Any]) -> str:
    return kind_of_env(str(saved.get("env")), saved_identity(saved))


def is_made_as_saved(settings: Settings, probe: Callable[[], EnvSpec]) -> bool:
    """Return whether the env has the files, or the arguments and wrappers, that the run saved. It may call `probe`."""
    signature = saved_identity(settings.saved).get("env", "")
    if not re.search(r" [0-9a-f]{6}$", signature):
        return True
    return signature == (settings.env_files.get("env") or probe()).signature


def flags_of_the_env(options: type) -> set[str]:
    """Return the flags that say how the env of training is made, but for its name."""
    return {"env_wrappers", *flags_of(options)} - evaluation_flags(options).keys()


def choose_experiment(typed: Mapping[str, Any], has_code: bool, identify: Callable[[str], Identity]) -> str:
    """Return the folder's name for a command that trains: the one that it gives, its own run's, or a free one.

    `identify` returns the command's identity, given a free name. It builds the env, so it is called only if the
    command `has_code`, or a run had.
    """
    location = build_section(LocationConfig, typed)
    run = build_section(RunConfig, typed)
    if "experiment" in typed or not (run.env or run.warm_start):
        return latest_experiment(typed)
    names = (f"{DEFAULT_EXPERIMENT}_{number}" if number > 1 else DEFAULT_EXPERIMENT for number in itertools.count(1))
    free = next(name for name in names if not _is_taken(RunFolder(Path(location.train_dir, name))))
    resumes = run.restart_behavior == "resume"
    runs: dict[str, Mapping[str, Any]] = {}
    for folder in filter(_is_taken, _unnamed_runs(location)):
        # One without a config is still being made, or holds bare weights, which any command may train on.
        if (saved := read_saved(folder)) or (resumes and folder.has_checkpoints):
            runs[folder.path.name] = saved

    def identity_beside(saved: Mapping[str, Any]) -> Identity:
        return identify(free) if has_code or any(saved_identity(saved).values()) else {}

    # A run of exactly these flags comes before one that had more.
    for strict, (name, saved) in itertools.product((True, False) if resumes else (True,), runs.items()):
        if (not saved or _has_the_flags(typed, saved, strict)) and not changed_parts(identity_beside(saved), saved):
            return name

    # Starting again may change the settings, but it never clears another env's agent.
    of_this_env = [
        name
        for name, saved in ({} if resumes else runs).items()
        if kind_of_saved_env(saved) == kind_of_env(run.env, identity_beside(saved))
    ]
    if len(of_this_env) > 1:
        raise UsageError(
            f"--restart_behavior={run.restart_behavior} could mean {' or '.join(of_this_env)}, and none has these "
            "settings. Name one with --experiment."
        )
    if not of_this_env and free != DEFAULT_EXPERIMENT:
        log.info(f"The env, its code or the settings differ from those of the earlier runs, so this one is {free}.")
    return of_this_env[0] if of_this_env else free


def latest_experiment(typed: Mapping[str, Any]) -> str:
    """Return the name that a command gives, or else that of the unnamed run that was trained last, on --env if any."""
    location = build_section(LocationConfig, typed)
    runs = [] if "experiment" in typed else [run for run in _unnamed_runs(location) if run.has_checkpoints]
    if len(runs) < 2:
        return runs[0].path.name if runs else location.experiment

    def preference(run: RunFolder) -> tuple[bool, int]:
        has_config = run.config.is_file()
        return run.read_config().get("env") == typed.get("env", ""), run.config.stat().st_mtime_ns if has_config else 0

    latest = max(reversed(runs), key=preference)
    log.info("Using %s, the latest of %d runs without a name. --experiment chooses another.", latest.path, len(runs))
    return latest.path.name


def _unnamed_runs(location: LocationConfig) -> Iterator[RunFolder]:
    paths = Path(location.train_dir).expanduser().glob(f"{DEFAULT_EXPERIMENT}*")
    numbered = (path for path in paths if re.fullmatch(rf"{DEFAULT_EXPERIMENT}(_[1-9]\d{{0,5}})?", path.name))
    return map(RunFolder, sorted(numbered, key=lambda path: (len(path.name), path.name)))


def _is_taken(folder: RunFolder) -> bool:
    return folder.has_checkpoints or folder.is_in_use


def _has_the_flags(typed: Mapping[str, Any], saved: Mapping[str, Any], strict: bool) -> bool:
    """Return whether a command's defining flags are those of a saved run.

    Unless `strict`, a command that raises the run's budget may leave out its seed and its other settings.
    """
    family = family_of(str(saved.get("env")))
    run = build_section(RunConfig, typed)
    flags = defining_flags(family.options)
    earlier = {name: flag.default for name, flag in flags.items()} | inherited(saved, flags)
    now = {name: flags[name].parse(value) for name, value in typed.items() if name in flags}
    if "algo" in now:
        now["algo"] = algorithm_in(now).name
    # These values leave the choice to the run, which saves what it chose.
    now = {name: value for name, value in now.items() if value not in (None, -1) or earlier[name] == value}
    if any(value != earlier[name] for name, value in now.items()) or not is_same_origin(run.warm_start, saved):
        return False
    if run.warm_start:  # The run also lists the flags of the one that it began from.
        return True

    left_out = flags.keys() & saved.get(TYPED_KEY, {}).keys() - now.keys()
    budget = inherited(saved, flags_of(RunConfig)).get("train_for_env_steps", NO_BUDGET)
    if not strict and budget < run.train_for_env_steps != NO_BUDGET:
        left_out &= {"algo", *flags_of_the_env(family.options)}
    return all(
        earlier[name] in (None, ()) or (name, earlier[name]) == ("algo", DEFAULT_ALGORITHM.name) for name in left_out
    )


def is_same_origin(warm_start: str, saved: Mapping[str, Any]) -> bool:
    """Return whether a saved run began from these weights. Both may be empty."""
    paths = (
        Path(path).expanduser().resolve() if path else None for path in (warm_start, str(saved.get("warm_start") or ""))
    )
    return len(set(paths)) == 1


def check_flags(settings: Settings) -> set[str]:
    """Return the flags that a resume gives new values, and refuse those that could not take effect."""
    if not settings.is_resume:
        return set()
    changed = settings.resolved.changes()
    for name, (flag, old, new) in changed.items():
        if flag.inherit is Inherit.FIXED:
            raise UsageError(
                f"--{name} cannot change from {old} to {new}: the saved weights depend on it. {START_AFRESH}"
            )
    if (origin := settings.config.run.warm_start) and not is_same_origin(origin, settings.saved):
        raise UsageError(
            f"{settings.folder.path} has an agent of its own, so --warm_start cannot apply. {START_AFRESH}"
        )
    return set(changed)


def check_code(settings: Settings, changed: Collection[str]) -> set[str]:
    """Return which of the user's code a resume changes, and refuse another env or other demonstrations."""
    if not (settings.is_resume and settings.saved):
        return set()
    run = settings.config.run
    saved = settings.saved
    place = settings.folder.path
    parts = changed_parts(settings.identity, saved)
    earlier = saved_identity(saved)
    then = kind_of_saved_env(saved)
    now = kind_of_env(run.env, settings.identity)
    if ("env" in changed or "env" in parts) and then != now and not then.startswith("<"):
        raise UsageError(
            f"{place} holds an agent for {then}, not {now}. {START_AFRESH} "
            "Add --warm_start too, to begin with its weights."
        )
    is_comparable = earlier.get("env") and settings.identity["env"]
    is_asked_for = run.next_stage or not flags_of_the_env(settings.family.options).isdisjoint(changed)
    if "env" in parts and is_comparable and not is_asked_for:
        difference = "other contents" if "env" in settings.env_files else "other arguments or wrappers"
        raise UsageError(
            f"{place} holds an agent for {then} with {difference}. {START_AFRESH} "
            "To train this one on in the changed env, add --next_stage."
        )
    given = run.demonstrations
    is_known = given and given == saved.get("demonstrations") and "demonstrations" not in earlier
    if settings.identity.get("demonstrations") not in (None, earlier.get("demonstrations")) and not is_known:
        raise UsageError(
            f"Demonstrations fill a new replay buffer, and {place} has begun without these. {START_AFRESH}"
        )
    has_other_env = is_comparable and ("env" in parts or ("env_code" in parts and "env" not in changed))
    return {name for name, differs in ((ENV_CODE, has_other_env), (MODEL_CODE, "model" in parts)) if differs}


def check_finished_run(settings: Settings, changed: Collection[str]) -> None:
    """Refuse to answer for another experiment with a run that has spent its budget."""
    defining = {*defining_flags(settings.family.options), "eval_deterministic", ENV_CODE, MODEL_CODE} - {"env"}
    if names := sorted(defining.intersection(changed)):
        raise UsageError(
            f"{settings.folder.path} has reached its budget, so the change to {names[0]} would have no effect. "
            f"To train on with it, raise --train_for_env_steps. {START_AFRESH}"
        )


def changes_the_env(settings: Settings, changed: Collection[str]) -> bool:
    flags = flags_of_the_env(settings.family.options) - flags_of(VectorOptions).keys()
    return not {*flags, ENV_CODE}.isdisjoint(changed)


def close_stage(settings: Settings, changed: Collection[str], policies: int) -> None:
    """If scores now mean something else, keep the agent so far as a run of its own in the folder `stages`."""
    folder = settings.folder
    saved = settings.saved
    if not (settings.is_resume and saved):
        return
    has_other_env = changes_the_env(settings, changed)
    evaluates = settings.config.evaluation.eval_every_env_steps > 0
    of_the_best = {"save_best_metric", "eval_env", *evaluation_flags(settings.family.options)}
    of_the_best |= {"eval_deterministic"} if evaluates else set()
    has_other_score = bool(saved.get("eval_every_env_steps")) != evaluates or not of_the_best.isdisjoint(changed)
    if not (has_other_env or (has_other_score and any(folder.path.glob("checkpoint_p*/best*.pth")))):
        return

    from sf_core.storage.checkpoints import CheckpointStore  # The command line starts without PyTorch.

    stage = RunFolder(next(path for n in itertools.count(1) if not (path := folder.stages / str(n)).exists()))
    stage.path.mkdir(parents=True)
    config = {name: value for name, value in saved.items() if name != TRUSTED_KEY}
    stage.write_config(config | {SIGNATURES_KEY: signatures_of(config, saved[TRUSTED_KEY], stage)})
    for flag, copies in folder.env_files.items():
        if copies.is_dir():
            shutil.copytree(copies, stage.env_files[flag], symlinks=True)
    for policy in range(policies):
        store = CheckpointStore(folder.of_policy(policy).checkpoints)
        store.keep_stage(stage.of_policy(policy).checkpoints, has_other_env)
    log.info("A new stage begins. The last one's agent and best checkpoint are kept in %s", stage.path)
