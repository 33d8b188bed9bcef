"""Config files, and expanding --config and --experiment_dir into the flags that they stand for."""

import contextlib
import json
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sf_core.config.commands import (
    PLAYBACK_SECTIONS,
    SEARCH_SECTIONS,
    SWEEP_SECTIONS,
    CloneConfig,
    CollectConfig,
    ExportConfig,
    ReportConfig,
    SourcesConfig,
)
from sf_core.config.flags import Flag, build_section, flags_of, without_unused
from sf_core.config.sample_factory import NO_EFFECT
from sf_core.envs.registry import installed_options
from sf_core.errors import UsageError, did_you_mean
from sf_core.settings.algorithms import TRAINING_SECTIONS
from sf_core.settings.upgrade import upgraded_flags
from sf_core.storage.folder import RunFolder, parse_toml, read_settings_file, write_settings_file

Flags = dict[str, Any]

OTHER_SECTIONS = (
    CollectConfig,
    CloneConfig,
    *PLAYBACK_SECTIONS,
    ExportConfig,
    *SWEEP_SECTIONS,
    *SEARCH_SECTIONS,
    ReportConfig,
)


def training_sections() -> list[type]:
    """List the sections of `train`, with those of every installed env family."""
    return [*TRAINING_SECTIONS, *installed_options()]


def expanded(typed: Mapping[str, Any], *sections: type) -> ChainMap[str, Any]:
    """Return the typed flags over those of the config file, if there is one, with a run's path split into its flags.

    One file may serve every command, so only the flags of `sections` are taken from it. A typed flag wins even if
    one source varies it, in a grid or a search space, and the other gives it one value.
    """
    typed = _with_location(typed)
    path = _take("config", typed)
    if not path:
        return ChainMap(typed)
    flags = flags_of(*reversed(sections))
    written = _read(Path(path).expanduser(), flags)
    varying = "grid" if "grid" in flags else "search_space"
    if varying in flags and (varying in written or varying in typed):
        typed_table = flags[varying].parse(typed.get(varying)) or {}
        written_table = flags[varying].parse(written.get(varying)) or {}
        typed[varying] = {name: values for name, values in written_table.items() if name not in typed} | typed_table
        written = {name: value for name, value in written.items() if name not in typed_table}
    return ChainMap(typed, written)


def write_config_file(path: Path, flags: Mapping[str, Any], comment: str) -> None:
    """Write flags as TOML. It has no None, so that and dicts are written as the text that a command line would have."""

    def written(value: Any) -> str:
        value = "None" if value is None else json.dumps(value) if isinstance(value, dict) else value
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

    def as_toml(values: Flags) -> str:
        lines = [f"{name} = {written(value)}" for name, value in values.items()]
        return "\n".join([f"# {' '.join(comment.split())}", *lines])

    write_settings_file(path, dict(flags), as_toml)


def location_of(path: Path) -> Flags:
    """Return the flags that name a run's folder, or one checkpoint in a run."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    checkpoint = Flags()
    if path.is_file():
        if not (path.suffix == ".pth" and (run := RunFolder.holding(path))):
            raise UsageError(f"{path} is not a checkpoint in a run. Give a run's folder, or a .pth file inside one.")
        policy = re.match(r"checkpoint_p(\d+)/", path.relative_to(run.path).as_posix())
        checkpoint = {"checkpoint": str(path), "policy_index": int(policy[1]) if policy else 0}
        path = run.path
    return {"train_dir": str(path.parent), "experiment": path.name, **checkpoint}


def _with_location(flags: Mapping[str, Any]) -> Flags:
    flags = dict(flags)
    if not (path := _take("experiment_dir", flags)):
        return flags
    location = location_of(Path(path))
    return without_unused(flags, dict.fromkeys(location, "the run's path is given")) | location


def _take(name: str, flags: Flags) -> str:
    value = flags.pop(name, None)
    return "" if value is None else str(getattr(build_section(SourcesConfig, {name: value}), name))


def _parse(text: str) -> Flags:
    """Parse TOML, and also an env's arguments that it holds as JSON, so that the files of their arrays are found."""
    values = upgraded_flags(parse_toml(text))
    for name in ("env_kwargs", "eval_env_kwargs"):
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # The flag reads any other form.
            values[name] = dict(json.loads(values[name]).items())
    return values


def _read(path: Path, of_the_command: dict[str, Flag]) -> Flags:
    """Check every key and value of a config file, and return those of the command's `of_the_command` flags."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name a TOML file of flags, or give them as --name=value.")
    written = read_settings_file(path, _parse)
    known = flags_of(*OTHER_SECTIONS, *training_sections(), SourcesConfig) | of_the_command
    for name, value in written.items():
        if name == "config":
            raise UsageError(f"In {path}, config names another file, which is not supported. Copy its flags in.")
        if name not in known and name not in NO_EFFECT:
            is_heading = isinstance(value, dict) and value.keys() & known.keys()
            hint = did_you_mean(name.replace("-", "_").strip("_").lower(), known, "--help-all lists the flags.")
            advice = "Leave out that heading." if is_heading and not hint.startswith("Did") else hint
            raise UsageError(f"In {path}, {name!r:.100} is not a flag. {advice}")
        try:
            if name in known:
                known[name].parse(value)
        except UsageError as error:
            raise UsageError(f"In {path}, {str(error).removeprefix('--')}") from None
    location = _with_location(written)
    return {name: value for name, value in location.items() if name in of_the_command or name not in known}
