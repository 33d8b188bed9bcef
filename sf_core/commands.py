"""What each command does with its flags and the user's code. PyTorch is imported only once the flags are checked."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sf_core.config.flags import build_section
from sf_core.config.playback import EnjoyConfig, EvalConfig, ExportConfig, PushConfig, TrustConfig
from sf_core.config.sections import LocationConfig, RecoveryConfig
from sf_core.distributed.rendezvous import Rendezvous
from sf_core.envs.registry import env_factory, name_of
from sf_core.errors import UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.logs import log_to_console
from sf_core.experiment.settings import load_playback_settings, load_settings, saved_settings_for
from sf_core.process_state import restoring_python_generator, searching_the_working_directory
from sf_core.processes.rank import Rank
from sf_core.processes.resources import restoring_descriptor_limit
from sf_core.processes.spawning import fork_server
from sf_core.stopping import Interrupted, StopSignals
from sf_core.training.result import TrainResult

if TYPE_CHECKING:
    from sf_core.playback.enjoy import Played
    from sf_core.training.job import UserCode

Flags = dict[str, Any]
Code = dict[str, Any]

ENV_KEYWORDS = ("env", "eval_env")
CODE_KEYWORDS = (*ENV_KEYWORDS, "encoder", "core", "model", "extra_head", "callback")


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Set up logging and imports for a command, and afterwards leave the caller's process as it was."""
    with log_to_console(), searching_the_working_directory(), restoring_descriptor_limit():
        yield


def train_with(flags: Flags, code: Code) -> TrainResult:
    flags, code = with_env_names(flags, code)
    rank, patience = Rank.detect(), build_section(RecoveryConfig, flags).rank_timeout_sec
    with StopSignals() as signals:  # first, because PyTorch's import does not take kindly to an interruption
        with contextlib.suppress(Interrupted):
            rendezvous = Rendezvous(rank, patience, signals.interrupt_if_received)
            with rendezvous.broadcasting_failure():
                settings = load_settings(
                    flags, earlier=rendezvous.exchange(saved_settings_for(flags) if rank.is_main else None)[0]
                )
                env_factory(code.get("env", settings.config.run.env), settings.config.env_options)  # refuses a name now
                with contextlib.nullcontext() if settings.config.layout.serial_mode else fork_server():
                    with restoring_python_generator():  # rich draws from it when it is first imported
                        from sf_core.launch.train import run_training

                    return run_training(settings, user_code(code), signals, rendezvous)
        return TrainResult(RunFolder.at(build_section(LocationConfig, flags)).path, stopped_by=signals.received)


def enjoy_with(flags: Flags, code: Code) -> "Played":
    flags, code = with_env_names(flags, {**code, "eval_env": None})
    wanted = build_section(EnjoyConfig, flags)
    if wanted.hf_repository and not wanted.push_to_hub and "experiment" not in flags:
        flags["experiment"] = flags.pop("hf_repository")  # USER/NAME, so that no run of the user's own is in the way
        pull_with(wanted.hf_repository, flags)
    settings = load_playback_settings(flags, EnjoyConfig, wanted.unused_flags())

    from sf_core.playback.enjoy import run_playback

    return run_playback(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)


def evaluate_with(flags: Flags, code: Code) -> signal.Signals | None:
    flags, code = with_env_names(flags, {**code, "eval_env": None})
    wanted, settings = build_section(EvalConfig, flags), load_playback_settings(flags, EvalConfig, {})
    with fork_server():
        from sf_core.evaluation.command import run_evaluation

        return run_evaluation(settings, wanted, user_code(code))


def export_with(flags: Flags, code: Code) -> None:
    flags, code = with_env_names(flags, {**code, "eval_env": None})
    wanted, settings = build_section(ExportConfig, flags), load_playback_settings(flags, ExportConfig, {}, "read")

    from sf_core.playback.export import run_export

    run_export(settings, wanted, code.get("env", settings.config.run.env), user_code(code).custom)


def push_with(flags: Flags) -> None:
    wanted, settings = build_section(PushConfig, flags), load_playback_settings(flags, PushConfig, {}, "read")

    from sf_core.playback import publication

    publication.push(settings, wanted)


def pull_with(repository: str, flags: Flags) -> None:
    from sf_core.playback import download, hub

    hub.check_name(repository)
    location = build_section(LocationConfig, {"experiment": repository.rpartition("/")[2], **flags})
    download.pull(repository, location, build_section(TrustConfig, flags).trust_author)


def location_of(run_dir: str | Path) -> Flags:
    place = Path(os.path.normpath(Path(run_dir).expanduser().absolute()))
    return {"train_dir": place.parent, "experiment": place.name}


def with_env_names(flags: Flags, code: Code) -> tuple[Flags, Code]:
    """Give each env that is passed as code a name among the flags. A flag that names another env wins."""
    given = {keyword: value for keyword, value in code.items() if value is not None and keyword not in flags}
    return {keyword: name_of(given[keyword]) for keyword in ENV_KEYWORDS if keyword in given} | flags, given


def user_code(code: Code) -> "UserCode":
    from sf_core.models.custom import CustomParts
    from sf_core.training.job import UserCode

    if not callable(code.get("callback", print)):
        raise UsageError("callback= takes a function of one argument, the run.")
    custom = CustomParts(*(code.get(part) for part in ("encoder", "core", "model", "extra_head")))
    return UserCode(code.get("env"), code.get("eval_env"), custom, code.get("callback"))
