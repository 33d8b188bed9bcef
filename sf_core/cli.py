"""The command line. PyTorch is imported only after the flags have been checked, so mistakes are answered at once."""

import itertools
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sf_core import commands
from sf_core.commands import CODE_KEYWORDS, Code
from sf_core.config.command_line import parse_flags
from sf_core.config.defaults import IMAGE_DEFAULTS
from sf_core.config.flags import build_section
from sf_core.config.playback import (
    PLAYBACK_SECTIONS,
    EnjoyConfig,
    EvalConfig,
    ExportConfig,
    PullConfig,
    PushConfig,
    RunPathConfig,
)
from sf_core.config.sections import TRAINING_SECTIONS, LocationConfig
from sf_core.config.sweep import SWEEP_SECTIONS, ReportConfig
from sf_core.envs.registry import installed_families, installed_options
from sf_core.errors import RunError, UsageError, did_you_mean

StoppedBy = signal.Signals | None

# What `train --help` shows.
COMMON_FLAGS = (
    *("env", "env_kwargs", "experiment", "train_dir", "preset", "seed", "restart_behavior"),
    *("train_for_env_steps", "train_for_seconds", "eval_every_env_steps", "with_wandb"),
    *("device", "num_workers", "num_envs_per_worker", "serial_mode", "deterministic"),
    *("encoder_mlp_layers", "use_rnn", "rollout", "batch_size", "num_epochs"),
    *("learning_rate", "gamma", "exploration_loss_coeff", "reward_scale"),
)


def train(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Train an agent, or carry on training one."""
    sections = [*TRAINING_SECTIONS.values(), *installed_options()]
    of_families = {str(family.options.__doc__): family.defaults for family in installed_families()}
    defaults = {"images": IMAGE_DEFAULTS} | of_families
    typed = parse_flags(arguments, "sample-forge train", str(train.__doc__), sections, defaults, common=COMMON_FLAGS)
    return commands.train_with(typed, code).stopped_by


def enjoy(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Watch a trained agent, or USER/NAME from the Hub. Record it, or score and publish it."""
    return commands.enjoy_with(_parse_playback(_with_repository(arguments), "enjoy", EnjoyConfig), code).stopped_by


def evaluate(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Score a trained agent over many episodes, played in parallel."""
    return commands.evaluate_with(_parse_playback(arguments, "eval", EvalConfig), code)


def export(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Write a trained agent as ONNX, from raw observation to action."""
    commands.export_with(_parse_playback(arguments, "export", ExportConfig), code)
    return None


def push(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Publish a trained agent on the Hugging Face Hub as USER/NAME, without playing it."""
    typed = _parse_playback(_with_repository(arguments), "push", PushConfig, RunPathConfig)
    path = typed.pop("experiment_dir", None)
    commands.push_with(typed | (commands.location_of(path) if path else {}))
    return None


def pull(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Download the agent USER/NAME from the Hugging Face Hub into train_dir/NAME."""
    typed = parse_flags(_with_repository(arguments), "sample-forge pull", str(pull.__doc__), [PullConfig], {})
    if "hf_repository" not in typed:
        raise UsageError("Name the repository to download: sample-forge pull USER/NAME")
    commands.pull_with(typed["hf_repository"], typed)
    return None


def sweep(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Train over a grid of flags and seeds, here or on Slurm, and rank the runs. Flags may come from FILE.toml."""
    from sf_core.sweeping.sweep import run_sweep
    from sf_core.sweeping.sweep_file import with_file

    if any(code.values()):
        raise UsageError("A sweep's runs are programs of their own, and get no code. Name one with --train_script.")
    files, flags = _leading_names(arguments, most=1)
    training = [*TRAINING_SECTIONS.values(), *installed_options()]
    about = f"{sweep.__doc__} Every flag of `sample-forge train` applies too."
    typed = parse_flags(flags, "sample-forge sweep", about, SWEEP_SECTIONS, {}, training)
    return run_sweep(with_file(Path(files[0]).expanduser(), typed) if files else typed)


def report(arguments: Sequence[str], code: Code) -> StoppedBy:
    """Rank the runs in FOLDER ..., and plot their curves."""
    places, flags = _leading_names(arguments)
    wanted = build_section(
        ReportConfig, parse_flags(flags, "sample-forge report", str(report.__doc__), [ReportConfig], {})
    )

    from sf_core.sweeping import report as ranking

    ranking.report([Path(place) for place in places or ["train_dir"]], wanted.metric, Path(wanted.output).expanduser())
    return None


COMMANDS = {
    "train": train,
    "enjoy": enjoy,
    "eval": evaluate,
    "export": export,
    "push": push,
    "pull": pull,
    "sweep": sweep,
    "report": report,
}


def main(arguments: Sequence[str] | None = None, **code: Any) -> int:
    """Run a `sample-forge` command line, such as ["train", "--env=doom_basic"], and return its exit status.

    The keywords are those of `train` that are code: env, eval_env, encoder, core, model, extra_head and callback.
    """
    for keyword in code.keys() - set(CODE_KEYWORDS):
        raise TypeError(f"main() takes no keyword {keyword!r}. Put flags in the list of arguments.")
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: sample-forge COMMAND [--flag=value ...]\n")
        print(*(f"  {name:8}{function.__doc__}" for name, function in COMMANDS.items()), sep="\n")
        print("\nsample-forge COMMAND --help describes a command's flags.")
        return 0
    with commands.command():
        try:
            if command not in COMMANDS:
                hint = did_you_mean(command, COMMANDS, "--help lists them.")
                raise UsageError(f"Unknown command {command!r}. {hint}")
            stopped_by = COMMANDS[command](flags, code)
        except (UsageError, RunError) as error:
            print(f"Error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            stopped_by = signal.SIGINT
    return 0 if stopped_by is None else 128 + stopped_by


def _parse_playback(arguments: Sequence[str], command: str, *own: type) -> dict[str, Any]:
    families = installed_options()
    sections = [LocationConfig, *own, *(families if command in ("enjoy", "eval") else [])]
    others = [*families, *TRAINING_SECTIONS.values(), *PLAYBACK_SECTIONS]
    return parse_flags(arguments, f"sample-forge {command}", str(COMMANDS[command].__doc__), sections, {}, others)


def _with_repository(arguments: Sequence[str]) -> list[str]:
    """Turn USER/NAME straight after the command into --hf_repository."""
    names, flags = _leading_names(arguments, most=1)
    return [*(f"--hf_repository={name}" for name in names), *flags]


def _leading_names(arguments: Sequence[str], most: int | None = None) -> tuple[list[str], list[str]]:
    """Split the arguments into those that come before the first flag, and the rest."""
    names = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))[:most]
    return names, list(arguments[len(names) :])
