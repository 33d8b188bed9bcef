"""What a resume may change, and keeping the agent of the stage that a change ends."""

import itertools
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from sf_core.config.flags import Inherit, flags_of
from sf_core.config.resolve import changes
from sf_core.envs.vector_options import VectorOptions
from sf_core.errors import UsageError
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.identity import (
    changed_parts,
    defining_flags,
    flags_of_the_env,
    is_same_origin,
    kind_of_env,
    kind_of_saved_env,
    saved_identity,
)
from sf_core.experiment.settings import TRUSTED_KEY, Settings
from sf_core.experiment.starting_point import START_AFRESH
from sf_core.experiment.trust import SIGNATURES_KEY, signatures_of

log = logging.getLogger(__name__)

ENV_CODE, MODEL_CODE = "the env's code", "the model's code"  # these stand among the names of changed flags
OF_THE_ENV = ("*.npy", "milestones", "superseded")  # in a policy's folder
OF_THE_BEST = {"save_best_metric", "eval_env", "eval_env_kwargs"}


def check_flags(settings: Settings) -> set[str]:
    """Return the flags that a resume gives new values, and refuse those that could not take effect."""
    if not settings.is_resume:
        return set()
    changed = changes(settings.config, settings.saved)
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
    run, saved, place = settings.config.run, settings.saved, settings.folder.path
    parts, earlier = changed_parts(settings.identity, saved), saved_identity(saved)
    then, now = kind_of_saved_env(saved), kind_of_env(run.env, settings.identity)
    if ("env" in changed or "env" in parts) and then != now and not then.startswith("<"):
        raise UsageError(
            f"{place} holds an agent for {then}, not {now}. {START_AFRESH} "
            "Add --warm_start too, to begin with its weights."
        )
    is_comparable = earlier.get("env") and settings.identity["env"]
    is_asked_for = run.next_stage or not flags_of_the_env(settings.family.options).isdisjoint(changed)
    if "env" in parts and is_comparable and not is_asked_for:
        raise UsageError(
            f"{place} holds an agent for {then} with other arguments or wrappers. {START_AFRESH} "
            "To train this one on in the changed env, add --next_stage."
        )
    given = settings.config.sac.demonstrations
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
    for name in sorted(defining.intersection(changed)):
        raise UsageError(
            f"{settings.folder.path} has reached its budget, so the change to {name} would have no effect. "
            f"To train on with it, raise --train_for_env_steps. {START_AFRESH}"
        )


def changes_the_env(settings: Settings, changed: Collection[str]) -> bool:
    flags = flags_of_the_env(settings.family.options) - flags_of(VectorOptions).keys()
    return not {*flags, ENV_CODE}.isdisjoint(changed)


def close_stage(settings: Settings, changed: Collection[str], policies: int) -> None:
    """If scores now mean something else, keep the agent so far as a run of its own in the folder `stages`.

    The best checkpoint moves there. If the env changes, so do the replay buffer and the checkpoints that are kept for
    good, which would otherwise be played in an env that they never met.
    """
    folder, saved = settings.folder, settings.saved
    if not (settings.is_resume and saved):
        return
    has_other_env = changes_the_env(settings, changed)
    evaluates = settings.config.evaluation.eval_every_env_steps > 0
    of_the_best = OF_THE_BEST | ({"eval_deterministic"} if evaluates else set())
    has_other_score = bool(saved.get("eval_every_env_steps")) != evaluates or not of_the_best.isdisjoint(changed)
    if not (has_other_env or (has_other_score and any(folder.path.glob("checkpoint_p*/best*.pth")))):
        return

    stage = RunFolder(next(path for n in itertools.count(1) if not (path := folder.stages / str(n)).exists()))
    stage.path.mkdir(parents=True)
    config = {name: value for name, value in saved.items() if name != TRUSTED_KEY}
    stage.write_config(config | {SIGNATURES_KEY: signatures_of(config, saved[TRUSTED_KEY], stage)})
    for policy in range(policies):
        source, destination = folder.of_policy(policy).checkpoints, stage.of_policy(policy).checkpoints
        _keep(CheckpointStore(source), destination, has_other_env)
    log.info("A new stage begins. The last one's agent and best checkpoint are kept in %s", stage.path)


def _keep(store: CheckpointStore, destination: Path, has_other_env: bool) -> None:
    destination.mkdir()
    files = store.files()
    for file in [file for file in files if not file.is_best][-1:]:
        shutil.copyfile(file.path, destination / file.path.name)
    for file in (file for file in files if file.is_best):
        file.path.rename(destination / file.path.name)
    for pattern in OF_THE_ENV if has_other_env else ():
        for path in store.directory.glob(pattern):
            path.rename(destination / path.name)
