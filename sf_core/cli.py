"""The command line. PyTorch is imported only after the flags have been checked, so mistakes are answered at once."""

import signal
import sys
from collections.abc import Sequence

from sf_core.config.command_line import parse_flags
from sf_core.config.sections import TRAINING_SECTIONS, LocationConfig, PlaybackConfig
from sf_core.envs.registry import env_factory, installed_families
from sf_core.errors import RunError, UsageError, did_you_mean
from sf_core.experiment.logs import log_to_console
from sf_core.experiment.settings import load_playback_settings, load_settings
from sf_core.runtime.spawning import warm_up


def train(arguments: Sequence[str]) -> int:
    """Train an agent, or carry on training one."""
    families = installed_families()
    sections = [*TRAINING_SECTIONS.values(), *(family.options for family in families)]
    defaults = {str(family.options.__doc__): family.defaults for family in families}
    settings = load_settings(parse_flags(arguments, "sample-forge train", str(train.__doc__), sections, defaults))
    make_env = env_factory(settings.config.run.env, settings.config.env_options)
    if not settings.config.layout.serial_mode:
        warm_up()

    from sf_core.runtime.training import run_training

    return _exit_status(run_training(settings, make_env).stopped_by)


def enjoy(arguments: Sequence[str]) -> int:
    """Watch a trained agent, record it, or publish it."""
    sections = [LocationConfig, PlaybackConfig, *(family.options for family in installed_families())]
    training = list(TRAINING_SECTIONS.values())
    typed = parse_flags(arguments, "sample-forge enjoy", str(enjoy.__doc__), sections, {}, unlisted=training)
    settings, playback = load_playback_settings(typed)

    from sf_core.playback.enjoy import run_playback

    return _exit_status(run_playback(settings, playback))


COMMANDS = {"train": train, "enjoy": enjoy}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a `sample-forge` command line, such as ["train", "--env=doom_basic"], and return its exit status."""
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: sample-forge COMMAND [--flag=value ...]\n")
        print(*(f"  {name:8}{function.__doc__}" for name, function in COMMANDS.items()), sep="\n")
        print("\nsample-forge COMMAND --help lists a command's flags.")
        return 0
    try:
        if command not in COMMANDS:
            raise UsageError(f"Unknown command {command!r}. {did_you_mean(command, COMMANDS, '--help lists them.')}")
        with log_to_console():
            return COMMANDS[command](flags)
    except (UsageError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return _exit_status(signal.SIGINT)


def _exit_status(stopped_by: signal.Signals | None) -> int:
    return 0 if stopped_by is None else 128 + stopped_by
