"""The command line. PyTorch is imported only after the flags have been checked, so mistakes are answered at once."""

import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sf_core import commands
from sf_core.commands import CODE_KEYWORDS, Code
from sf_core.config.command_line import parse_flags
from sf_core.config.commands import (
    PLAYBACK_SECTIONS,
    SEARCH_SECTIONS,
    SWEEP_SECTIONS,
    CloneConfig,
    CollectConfig,
    EnjoyConfig,
    EvalConfig,
    ExportConfig,
    PullConfig,
    PushConfig,
    ReportConfig,
    SourcesConfig,
)
from sf_core.config.flags import build_section
from sf_core.config.sections import LocationConfig, WrappersConfig
from sf_core.envs.registry import installed_families, installed_options
from sf_core.errors import RunError, UsageError, did_you_mean
from sf_core.process_state import ignoring_console_errors
from sf_core.settings.algorithms import documented_defaults
from sf_core.settings.config_file import Flags, training_sections

StoppedBy = signal.Signals | None

# What `train --help` shows.
COMMON_FLAGS = (
    *("config", "env", "env_kwargs", "algo", "experiment", "train_dir", "preset", "seed", "restart_behavior"),
    *("train_for_env_steps", "train_for_seconds", "eval_every_env_steps", "with_wandb"),
    *("device", "num_workers", "num_envs_per_worker", "serial_mode", "deterministic"),
    *("encoder_mlp_layers", "use_rnn", "rollout", "batch_size", "num_epochs"),
    *("learning_rate", "gamma", "exploration_loss_coeff", "reward_scale"),
)


def train(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Train an agent, or carry on training the run in FOLDER."""
    sections = [*training_sections(), SourcesConfig]
    arguments = _with_names(arguments)
    of_families = {str(family.options.__doc__): family.defaults for family in installed_families()}
    defaults = documented_defaults() | of_families
    typed = parse_flags(arguments, "sample-forge train", str(train.__doc__), sections, defaults, common=COMMON_FLAGS)
    return commands.train_with(*commands.for_training(typed, code)).stopped_by


def enjoy(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Watch the agent in FOLDER, or USER/NAME from the Hub. Record it, or score and publish it."""
    return commands.enjoy_with(
        *_parse_playback(_with_names(arguments, hub=True), "enjoy", EnjoyConfig, code)
    ).stopped_by


def evaluate(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Score the agent in FOLDER over many episodes, played in parallel."""
    return commands.evaluate_with(*_parse_playback(_with_names(arguments), "eval", EvalConfig, code))[1]


def export(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Write the agent in FOLDER as ONNX, from raw observation to action."""
    commands.export_with(*_parse_playback(_with_names(arguments), "export", ExportConfig, code))
    return None


def push(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Publish the agent in FOLDER on the Hugging Face Hub as USER/NAME, without playing it."""
    commands.push_with(_parse_playback(_with_names(arguments, hub=True), "push", PushConfig, {})[0])
    return None


def pull(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Download the agent USER/NAME from the Hugging Face Hub into train_dir/NAME."""
    names, flags = _leading_names(arguments, most=1)
    flags = [*(f"--hf_repository={name}" for name in names), *flags]
    typed = parse_flags(flags, "sample-forge pull", str(pull.__doc__), [PullConfig], {})
    if "hf_repository" not in typed:
        raise UsageError("Name the repository to download: sample-forge pull USER/NAME")
    commands.pull_with(typed["hf_repository"], typed)
    return None


def collect(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Play the agent in FOLDER, and write its steps as a Minari data set."""
    flags, code = _parse_playback(_with_names(arguments), "collect", CollectConfig, code)
    if not flags.get("save_to"):
        raise UsageError("Name a folder for the data set: sample-forge collect FOLDER --save_to=DATA --steps=N")
    commands.collect_with(flags, code)
    return None


def clone(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Train an agent in FOLDER to act as the demonstrations in a Minari data set do."""
    about = (
        f"{clone.__doc__} The flags of `sample-forge train` choose its env and model, and are kept for later training."
    )
    sections = [CloneConfig, LocationConfig, SourcesConfig]
    typed = parse_flags(_with_names(arguments), "sample-forge clone", about, sections, {}, training_sections())
    return commands.clone_with(*commands.for_training(typed, code, CloneConfig)).stopped_by


def sweep(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Train over a grid of flags and seeds, here or on Slurm, and rank the runs. Flags may come from FILE.toml."""
    return commands.sweep_with(*_parse_many_runs(arguments, "sweep", SWEEP_SECTIONS, code))


def search(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Tune flags with Optuna, here or on Slurm, and write the best as a config file. Flags may come from FILE.toml."""
    result = commands.search_with(*_parse_many_runs(arguments, "search", SEARCH_SECTIONS, code))
    return result if isinstance(result, signal.Signals) else None


def report(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Rank the runs in FOLDER ..., and plot their curves."""
    places, flags = _leading_names(arguments)
    config = build_section(
        ReportConfig, parse_flags(flags, "sample-forge report", str(report.__doc__), [ReportConfig], {})
    )

    from sf_core.tuning import report as ranking

    ranking.report([Path(place) for place in places or ["train_dir"]], config.metric, Path(config.output).expanduser())
    return None


COMMANDS = {
    "train": train,
    "enjoy": enjoy,
    "eval": evaluate,
    "export": export,
    "push": push,
    "pull": pull,
    "collect": collect,
    "clone": clone,
    "sweep": sweep,
    "search": search,
    "report": report,
}


def main(arguments: Sequence[str] | None = None, **code: Any) -> int:
    """Run a `sample-forge` command line, such as ["train", "--env=doom_basic"], and return its exit status.

    The keywords are those of `train` that are code: env, eval_env, encoder, core, model, extra_head and callback.
    """
    if keyword := min(code.keys() - set(CODE_KEYWORDS), default=None):
        raise TypeError(f"main() takes no keyword {keyword!r}. Put flags in the list of arguments.")
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: sample-forge COMMAND [--flag=value ...]\n")
        print(*(f"  {name:8}{function.__doc__}" for name, function in COMMANDS.items()), sep="\n")
        print("\nsample-forge COMMAND --help describes a command's flags.")
        return 0
    try:
        with commands.command():
            if command not in COMMANDS:
                hint = did_you_mean(command, COMMANDS, "--help lists them.")
                raise UsageError(f"Unknown command {command!r}. {hint}")
            stopped_by = COMMANDS[command](flags, code)
    except (UsageError, RunError) as error:
        with ignoring_console_errors():
            print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        stopped_by = signal.SIGINT
    return 0 if stopped_by is None else 128 + stopped_by


def _parse_playback(arguments: Sequence[str], command: str, section: type, code: Code) -> tuple[Flags, Code]:
    of_envs = [WrappersConfig, *installed_options()] if command in ("enjoy", "eval", "collect") else []
    sections = [LocationConfig, section, *of_envs, SourcesConfig]
    others = [*training_sections(), *PLAYBACK_SECTIONS]
    typed = parse_flags(arguments, f"sample-forge {command}", str(COMMANDS[command].__doc__), sections, {}, others)
    return commands.for_playback(typed, code, section)


def _parse_many_runs(
    arguments: Sequence[str], command: str, command_sections: Sequence[type], code: Code
) -> tuple[Flags, Code]:
    """Parse a command that also takes every flag of `train`, and a config file straight after its name."""
    files, flags = _leading_names(arguments, most=1)
    about = f"{COMMANDS[command].__doc__} Every flag of `sample-forge train` applies too."
    flags = [*(f"--config={file}" for file in files), *flags]
    typed = parse_flags(
        flags, f"sample-forge {command}", about, [*command_sections, SourcesConfig], {}, training_sections()
    )
    given, code = commands.for_training(typed, code, *command_sections)
    return ({"experiment": Path(files[0]).stem} if files else {}) | dict(given), code


def _with_names(arguments: Sequence[str], hub: bool = False) -> list[str]:
    """Turn a run's path straight after the command into --experiment_dir, and with `hub`, USER/NAME into its flag."""
    names, flags = _leading_names(arguments, most=1 + hub)
    named = {"hf_repository" if hub and not _is_path(name) else "experiment_dir": name for name in names}
    return [*(f"--{flag}={name}" for flag, name in named.items()), *flags] if len(named) == len(names) else [*arguments]


def _is_path(name: str) -> bool:
    """Tell a run's path from a repository's name. One that could be either is a path if its first part exists."""
    looks_like_one = re.match(r"[./~]|train_dir/|.*/.*/|.*\.(pth|lmp|mp4|onnx|json|toml|zip)$", name)
    return bool(looks_like_one) or os.path.lexists(name.partition("/")[0])


def _leading_names(arguments: Sequence[str], most: int | None = None) -> tuple[list[str], list[str]]:
    """Split the arguments into those that come before the first flag, and the rest."""
    names = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))[:most]
    return names, list(arguments[len(names) :])
