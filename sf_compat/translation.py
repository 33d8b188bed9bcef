"""Translation of a script's `cfg` and registrations into the flags, code and env family that sf_core takes."""

import contextlib
import copy
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from sf_compat.arguments import PLAYBACK, TRAINING, Cfg, ForTheEnv, Parser, as_scripts_have_it, stock_defaults
from sf_compat.doom import make_vizdoom_encoder
from sf_compat.envs import REGISTERED, make_script_env
from sf_compat.models import global_model_factory, make_script_encoder
from sf_core import EnvFamily, UsageError, flag
from sf_core.config import sample_factory
from sf_core.config.flags import flags_of
from sf_core.config.sections import LocationConfig
from sf_core.envs.registry import offering
from sf_core.errors import did_you_mean
from sf_core.settings.loading import load_settings
from sf_envs import doom

# These are read before any family's defaults.
READ_FIRST = {"env", "restart_behavior", "warm_start", *flags_of(LocationConfig)}


class Translation(NamedTuple):
    """The arguments for one of sf_core's commands: flag values, and the user's code by keyword."""

    flags: dict[str, Any]
    code: dict[str, Any]
    cfg: Cfg  # It has a saved run's values too.


@contextlib.contextmanager
def translated(cfg: Cfg, trains: bool) -> Iterator[Translation]:
    """Yield the translation of `cfg`, with the script's env registered as an env family meanwhile.

    As a family, its flags are saved with a run, and a saved run's values override its defaults.
    """
    if cfg.env not in REGISTERED:
        raise UsageError(f"No env {cfg.env!r} is registered. {did_you_mean(cfg.env, REGISTERED, 'Call register_env.')}")
    options = _options_of(cfg)
    stock = vars(Parser(evaluation=True).parse_args([]))
    script_flags = flags_of(options)
    training = TRAINING | flags_of(options)
    chosen = {name: value for name, value in cfg.untyped().items() if name in script_flags or value != stock.get(name)}
    defaults = stock_defaults() | {name: chosen.pop(name) for name in chosen.keys() & training.keys() - READ_FIRST}
    flags = sample_factory.without_unused_flags(chosen | cfg.typed(), script_flags)
    flags = {name: value for name, value in flags.items() if name in training or (name in PLAYBACK and not trains)}
    flags["experiment"] = cfg.experiment  # A script finds its run by that name, typed or not.

    resolved = copy.copy(cfg)
    make_encoder = global_model_factory().make_encoder
    code = {}
    names = {}
    if make_encoder is make_vizdoom_encoder:  # The built-in encoder is the same, and faster.
        names = dict(doom.FAMILY.encoder_names)
        defaults["measurement_mlp_layers"] = doom.FAMILY.defaults["measurement_mlp_layers"]
    elif make_encoder is not None:
        code["encoder"] = functools.partial(make_script_encoder, make_encoder, resolved)
    make = functools.partial(make_script_env, REGISTERED[cfg.env], resolved)
    presets: dict[str, Any] = {sample_factory.PRESET: defaults}
    if flags_of(doom.FAMILY.options).keys() <= vars(cfg).keys():  # The script has called `add_doom_env_args`.
        presets["fast"] = doom.FAMILY.defaults_under("fast", cfg.env, None)
    # Our preset starts from our own defaults, so only the script's own flags have theirs under it.
    of_the_script = {name: value for name, value in defaults.items() if name in script_flags}
    family = EnvFamily(
        (cfg.env,), make, options, of_the_script, names, presets=presets, env_defaults={cfg.env: defaults}
    )
    with offering(family):
        config = load_settings({name: flags[name] for name in flags.keys() & training.keys()}, "read").config
        vars(resolved).update({name: as_scripts_have_it(value) for name, value in config.flat().items()})
        yield Translation(flags, code, resolved)


def _options_of(cfg: Cfg) -> type:
    """Build a flag dataclass of the script's own flags.

    A value that JSON cannot hold is left out: it reaches the env through `cfg`, and is not saved.
    """
    ours = {"cli_args", *TRAINING, *PLAYBACK, *sample_factory.NO_EFFECT} - flags_of(ForTheEnv).keys()
    if isinstance(cfg.num_agents, int):  # The script or Doom has given it a meaning. Otherwise it is a list, or None.
        ours.remove("num_agents")
    names = [name for name, value in vars(cfg).items() if name not in ours and _is_plain(value)]
    fields = [(name, Any, _declaration_of(name, cfg)) for name in names]
    return dataclasses.make_dataclass("ScriptOptions", fields, frozen=True)


def _declaration_of(name: str, cfg: Cfg) -> Any:
    """Declare a script's flag. One of Doom's keeps its rules, but only its inheritance if the script has its own."""
    if not (of_doom := flags_of(doom.FAMILY.options).get(name)):
        return flag(None, "")
    if name in cfg.added_by_script:
        return flag(None, "", inherit=of_doom.inherit)
    return flag(of_doom.default, "", inherit=of_doom.inherit, shared=of_doom.shared, replaces=of_doom.replaces)


def _is_plain(value: object) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(json.dumps(value)) == value
    return False
