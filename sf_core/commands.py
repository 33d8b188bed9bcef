"""What each command does with its flags and the user's code. PyTorch is imported only once the flags are checked."""

import contextlib
import functools
import importlib
import os
import signal
from collections import ChainMap
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

from sf_core.config.commands import (
    CloneConfig,
    CollectConfig,
    EnjoyConfig,
    EvalConfig,
    ExportConfig,
    PushConfig,
    TrustConfig,
)
from sf_core.config.flags import build_section, evaluation_flags, flags_of
from sf_core.config.sections import (
    ConsoleConfig,
    LocationConfig,
    ModelConfig,
    RecoveryConfig,
    RunConfig,
    WrappersConfig,
)
from sf_core.envs.gymnasium_envs import is_quicker_in_this_process
from sf_core.envs.registry import installed_options, name_of
from sf_core.envs.simulators import reusing_simulators
from sf_core.errors import UsageError, explaining_system_errors, require_extra
from sf_core.files import FolderInUse
from sf_core.process_state import (
    collecting_only_new_objects,
    restoring_python_generator,
    searching_the_working_directory,
    working_directory,
)
from sf_core.processes.machine import Rank, restoring_descriptor_limit
from sf_core.processes.spawning import fork_server
from sf_core.results import CloneResult, TrainResult
from sf_core.settings.config_file import Flags, expanded, training_sections
from sf_core.settings.identity import Identity, choose_experiment, latest_experiment
from sf_core.settings.loading import Purpose, Settings, load_playback_settings, load_settings
from sf_core.stopping import Interrupted, StopSignals
from sf_core.storage.folder import RunFolder
from sf_core.storage.logs import log_to_console, silenced

if TYPE_CHECKING:
    from sf_core.distributed.rendezvous import Rendezvous
    from sf_core.evaluation.scores import Score
    from sf_core.playback.collection import Transitions
    from sf_core.playback.enjoy import Played
    from sf_core.results import SearchResult
    from sf_core.training.job import UserCode

Code = dict[str, Any]
TrainingFlags = Flags | ChainMap[str, Any]  # A ChainMap keeps the typed flags apart from the config file's.

ENV_KEYWORDS = ("env", "eval_env")
CODE_KEYWORDS = (*ENV_KEYWORDS, "encoder", "core", "model", "extra_head", "callback")


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Set up logging and imports for a command, and afterwards leave the caller's process as it was."""
    if working_directory() is None:
        raise UsageError("The working directory has been deleted. Change to one that exists.")
    with log_to_console(), searching_the_working_directory(), restoring_descriptor_limit(), explaining_system_errors():
        yield


def for_training(flags: Flags, code: Code, *sections: type) -> tuple[ChainMap[str, Any], Code]:
    """Name the envs that are passed as code, and add a config file's flags for training and for other `sections`."""
    # They are batches, or None.
    if "demonstrations" in flags and not isinstance(flags["demonstrations"], str | os.PathLike):
        flags = dict(flags)
        code = dict(code)
        code["demonstrations"] = flags.pop("demonstrations")
    flags, code = with_env_names(flags, code)
    return expanded(flags, *sections, *training_sections()), code


def for_playback(flags: Flags, code: Code, section: type) -> tuple[Flags, Code]:
    """Do the same for a command that uses a trained agent, and whose own flags are in `section`."""
    typed, code = with_env_names(flags, {**code, "eval_env": None})
    given = expanded(typed, section, LocationConfig, ModelConfig, WrappersConfig, *installed_options())
    of_training = evaluation_flags(*installed_options()).keys() - typed.keys()
    return {name: value for name, value in given.items() if name not in of_training}, code


def train_with(flags: TrainingFlags, code: Code) -> TrainResult:
    rank = Rank.detect()
    restart_behavior = build_section(RunConfig, flags).restart_behavior
    if rank.may_restart and restart_behavior != "resume":
        raise UsageError(
            f"--restart_behavior={restart_behavior} would clear the run whenever torchrun restarts it. "
            "Choose a new --experiment instead."
        )
    # Signals come first, because PyTorch's import does not take kindly to an interruption.
    with StopSignals() as signals, silenced(build_section(ConsoleConfig, flags).hides_log):
        with contextlib.suppress(Interrupted), contextlib.ExitStack() as servers, reusing_simulators():
            if rank.size == 1:
                return _train_in_own_folder(flags, code, signals, servers)
            from sf_core.distributed.rendezvous import Rendezvous

            timeout = build_section(RecoveryConfig, flags).rank_timeout_sec
            rendezvous = Rendezvous(rank, timeout, signals.interrupt_if_received)
            with rendezvous.broadcasting_failure():
                return _train_in_own_folder(flags, code, signals, servers, rendezvous)
        return TrainResult(RunFolder.at(build_section(LocationConfig, flags)).path, stopped_by=signals.received)


def _train_in_own_folder(
    flags: TrainingFlags,
    code: Code,
    signals: StopSignals,
    servers: contextlib.ExitStack,
    rendezvous: "Rendezvous | None" = None,
) -> TrainResult:
    """Choose the run's folder and train there. If another experiment takes that folder first, choose again."""

    def get_ready(settings: Settings) -> None:
        settings.env_factory(code.get("env"))  # This refuses an unknown name at once.
        if not settings.config.layout.serial_mode:
            servers.enter_context(fork_server())
        with restoring_python_generator():  # The rich library draws from it when it is first imported.
            importlib.import_module("sf_core.launch.train")

    @functools.cache
    def identify(free_name: str) -> Identity:
        get_ready(settings := load_settings(flags | {"experiment": free_name}))
        from sf_core.launch.preparation import probe_identity

        return probe_identity(settings, user_code(code), signals)

    def choose_name() -> str:
        if rendezvous and not rendezvous.rank.is_main:
            return build_section(LocationConfig, flags).experiment
        return choose_experiment(flags, _has_code(code), identify)

    name = choose_name()
    while True:
        named = flags | {"experiment": name}
        settings = load_settings(named, earlier=rendezvous.share_earlier(named) if rendezvous else None)
        get_ready(settings)
        from sf_core.launch.train import run_training

        try:
            with collecting_only_new_objects():
                return run_training(settings, user_code(code), signals, rendezvous)
        except FolderInUse:
            taken = name
            name = taken if rendezvous else choose_name()
            if name == taken:
                raise


def _has_code(code: Code) -> bool:
    """Return whether a command passes an env or a part of the model as code, which no flag then describes."""
    return any(callable(value) for keyword, value in code.items() if keyword not in ("callback", "eval_env"))


def clone_with(flags: TrainingFlags, code: Code) -> CloneResult:
    options = build_section(CloneConfig, flags)
    flags = {name: value for name, value in flags.items() if name not in flags_of(CloneConfig)}

    @functools.cache
    def identify(free_name: str) -> Identity:
        settings = load_settings(flags | {"experiment": free_name})
        from sf_core.imitation.clone import probed

        return probed(settings, user_code(code))[0].identity

    with silenced(build_section(ConsoleConfig, flags).hides_log):
        settings = load_settings(flags | {"experiment": choose_experiment(flags, _has_code(code), identify)})
        from sf_core.imitation.clone import run_cloning

        return run_cloning(settings, options, user_code(code))


def collect_with(flags: Flags, code: Code) -> "Generator[Transitions, None, None]":
    """Return the batches. Those of a data set are played and written at once, and any others as they are asked for."""
    options = build_section(CollectConfig, flags)
    settings = _playback_settings(flags, CollectConfig, {})

    from sf_core.imitation.writing import record_data_set
    from sf_core.playback.collection import open_collection

    env = code.get("env", settings.config.run.env)
    custom = user_code(code).custom
    if options.save_to:
        return record_data_set(settings, options, env, custom)
    return open_collection(settings, options, env, custom)[1]


def sweep_with(flags: TrainingFlags, code: Code) -> signal.Signals | None:
    from sf_core.tuning.sweep import run_sweep

    with silenced(build_section(ConsoleConfig, flags).quiet):
        return run_sweep(flags, code)


def search_with(flags: TrainingFlags, code: Code) -> "SearchResult | signal.Signals":
    require_extra("search", "optuna", "A search")
    with restoring_python_generator():  # The search's libraries draw from it when they are first imported.
        from sf_core.tuning.search import run_search

    with silenced(build_section(ConsoleConfig, flags).quiet):
        return run_search(flags, code)


def enjoy_with(flags: Flags, code: Code) -> "Played":
    options = build_section(EnjoyConfig, flags)
    if options.hf_repository and not options.push_to_hub and "experiment" not in flags:
        flags["experiment"] = flags.pop("hf_repository")  # USER/NAME, so that no run of the user's own is in the way
        pull_with(options.hf_repository, flags)
    if str(flags.get("num_workers")) == "1":  # Commands for Sample Factory ask for this, and it is how `enjoy` plays.
        del flags["num_workers"]
    settings = _playback_settings(flags, EnjoyConfig, options.unused_flags())

    from sf_core.playback.enjoy import run_playback

    return run_playback(settings, options, code.get("env", settings.config.run.env), user_code(code).custom)


def evaluate_with(flags: Flags, code: Code) -> "tuple[Score | None, signal.Signals | None]":
    options = build_section(EvalConfig, flags)
    settings = _playback_settings(flags, EvalConfig, {})
    episodes = options.sample_env_episodes or options.max_num_episodes
    is_serial = options.num_workers is None and is_quicker_in_this_process(settings.config, code.get("env"), episodes)
    is_serial &= not _has_code(code)
    with contextlib.nullcontext() if is_serial else fork_server():
        from sf_core.evaluation.command import run_evaluation

        return run_evaluation(settings, options, user_code(code), is_serial)


def export_with(flags: Flags, code: Code) -> None:
    options = build_section(ExportConfig, flags)
    settings = _playback_settings(flags, ExportConfig, {}, "read")

    from sf_core.playback.export import run_export

    run_export(settings, options, code.get("env", settings.config.run.env), user_code(code).custom)


def push_with(flags: Flags) -> None:
    options = build_section(PushConfig, flags)
    settings = _playback_settings(flags, PushConfig, {}, "read")

    from sf_core.playback import publication

    publication.push(settings, options)


def pull_with(repository: str, flags: Flags) -> None:
    from sf_core.playback import hub

    hub.check_name(repository)
    location = build_section(LocationConfig, {"experiment": repository.rpartition("/")[2], **flags})
    hub.pull(repository, location, build_section(TrustConfig, flags).trust_author)


def _playback_settings(flags: Flags, section: type, idle: dict[str, str], purpose: Purpose = "play") -> Settings:
    return load_playback_settings(flags | {"experiment": latest_experiment(flags)}, section, idle, purpose)


def with_env_names(flags: Flags, code: Code) -> tuple[Flags, Code]:
    """Give each env that is passed as code a name among the flags. A flag that names another env wins."""
    given = {keyword: value for keyword, value in code.items() if value is not None and keyword not in flags}
    return {keyword: name_of(given[keyword]) for keyword in ENV_KEYWORDS if keyword in given} | flags, given


def user_code(code: Code) -> "UserCode":
    from sf_core.models.custom import CustomParts
    from sf_core.training.job import UserCode

    if not callable(code.get("callback", print)):
        raise UsageError("callback= takes a function of one argument, the run.")
    custom = CustomParts.among(code)
    recording = None
    if code.get("demonstrations") is not None:
        from sf_core.imitation.data import recording_of_batches

        recording = recording_of_batches(code["demonstrations"])
    return UserCode(code.get("env"), code.get("eval_env"), custom, code.get("callback"), recording)
