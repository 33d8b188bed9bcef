"""Combining settings: a typed flag wins over the saved run, then the given defaults, then the flag's own."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from sf_core.config.algorithms import PPO
from sf_core.config.flags import Flag, Inherit, build_section
from sf_core.config.sections import TRAINING_SECTIONS, Config, training_flags
from sf_core.errors import UsageError, did_you_mean

log = logging.getLogger(__name__)

TYPED_KEY = "cli_args"  # where a saved config lists the flags that were typed


def check_known_flags(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise UsageError(f"Unknown flag --{name}. {did_you_mean(name, known, '--help-all lists them.', '--')}")


def without_unused(typed: Mapping[str, Any], reasons: Mapping[str, str]) -> dict[str, Any]:
    """Return the typed flags less those that can have no effect, and warn of each of those with its reason."""
    for name in sorted(typed.keys() & reasons.keys()):
        log.warning("--%s has no effect, because %s.", name, reasons[name])
    return {name: value for name, value in typed.items() if name not in reasons}


def with_native_renamed(stored: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Upgrade the flags that a search or a config file stored when --compile was called --native."""
    values = dict(stored)
    if values.pop(f"{prefix}native", True) is False:
        values.setdefault(f"{prefix}compile", "off")
    return values


def inherited(saved: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """The saved values that apply to a later run."""
    values = {}
    for name, spec in flags.items():
        if saved and name not in saved and spec.before is not None:
            values[name] = spec.before
        if name not in saved or spec.inherit is Inherit.NEVER:
            continue
        if spec.inherit is Inherit.IF_TYPED and name not in saved.get(TYPED_KEY, ()):
            continue
        try:
            values[name] = spec.parse(saved[name])
        except UsageError as error:
            raise UsageError(f"In the run's config.json, {error} Correct it there.") from None
    return values


def resolve_config(
    typed: Mapping[str, object],
    saved: Mapping[str, Any],
    defaults: Mapping[str, object],
    env_options: type,
    has_memory: bool | None = None,  # of a custom model; None follows --use_rnn
) -> Config:
    flags = training_flags(env_options)
    check_known_flags(typed, flags)
    kept = inherited(saved, flags)
    _forget_derived_recurrence(kept, saved)
    values = {**defaults, **kept, **typed}
    sections = {name: build_section(section, values) for name, section in TRAINING_SECTIONS.items()}
    config = Config(**sections, env_options=build_section(env_options, values))
    return _with_recurrence(config, config.model.use_rnn if has_memory is None else has_memory)


def changes(config: Config, saved: Mapping[str, Any]) -> dict[str, tuple[Flag, Any, Any]]:
    """The settings that differ from what the saved run passes on, as (flag, old, new)."""
    flags = training_flags(type(config.env_options))
    now = config.flat()
    return {name: (flags[name], old, now[name]) for name, old in inherited(saved, flags).items() if now[name] != old}


def _forget_derived_recurrence(kept: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Drop a saved recurrence that merely followed the rollout, so that it follows a newly typed one too."""
    if "recurrence" not in saved.get(TYPED_KEY, ()) and kept.get("recurrence") in (1, kept.get("rollout")):
        kept.pop("recurrence", None)


def _with_recurrence(config: Config, has_memory: bool) -> Config:
    batch = config.batch
    if batch.recurrence == -1:
        batch = dataclasses.replace(batch, recurrence=batch.rollout if has_memory else 1)
    if config.algorithm.algo == PPO:  # SAC draws its minibatches from a replay buffer
        batch.check_fit()
    if has_memory and batch.recurrence == 1:
        raise UsageError("An RNN cannot learn to remember with a recurrence of 1. Raise --recurrence and --rollout.")
    return dataclasses.replace(config, batch=batch)
