"""The list of the settings that may leave the machine, for the Hub or for Weights & Biases. Nothing else does."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import gymnasium as gym

from sf_core.config.flags import Flag, evaluation_flags, flags_of
from sf_core.envs.wrappers import NamedWrapper
from sf_core.settings.env_files import public_name
from sf_core.settings.loading import RECORDED_LIBRARIES, Settings
from sf_core.settings.trust import WITHHELD, may_hold_a_path, may_name_a_file
from sf_core.settings.upgrade import CONFIG_VERSION, VERSION_KEY

OF_GYMNASIUMS_MAKE = ("max_episode_steps",)  # Every registered env takes this argument.


@dataclass(frozen=True)
class SharedSettings:
    """A config to publish, and the names of the values that are withheld from it."""

    values: dict[str, Any]
    withheld: list[str]

    def __str__(self) -> str:
        told = [
            f"{name} {self.values[name]!s:.300}"
            for name in ("env", "env_kwargs", "env_wrappers")
            if self.values.get(name)
        ]
        without = f", without the values of {', '.join(self.withheld)}" if self.withheld else ""
        return f"the settings of the model and of learning, library versions, {', '.join(told)}{without}"


def shared_settings(settings: Settings, also: Collection[str] = ()) -> SharedSettings:
    """Return the flags that another run would inherit.

    The user's own env, wrappers and family may take anything as an argument, so each of their values is withheld unless
    it is a switch, is a declared number or choice, is declared `shared`, or is named in `also`.
    """
    withheld: list[str] = []
    every_value = settings.values()
    not_for_playing = ("eval_env", *evaluation_flags(settings.family.options))
    values = {name: every_value[name] for name in settings.inherited_flags() if name not in not_for_playing}
    values["env"] = public_name(values["env"])

    def shown(name: str, value: Any, is_allowed: bool) -> Any:
        if is_allowed or name in also or isinstance(value, bool | None):
            return value
        withheld.append(name)
        return WITHHELD

    is_gymnasiums = _comes_with_gymnasium(values["env"])
    for name, flag in flags_of(settings.family.options).items():
        value = values.get(name)
        if name == "env_kwargs" and isinstance(value, dict):
            values[name] = {
                key: shown(key, each, key in OF_GYMNASIUMS_MAKE or (is_gymnasiums and _is_plain(each)))
                for key, each in value.items()
            }
        elif name in values and not (flag.shared or _is_number_or_choice(flag)):
            is_default = value == settings.resolved.default(name)
            values[name] = shown(name, value, is_default)
            if is_default and value and not isinstance(value, int | float):  # The family supplies it again.
                del values[name]

    wrappers = []
    for wrapper in map(NamedWrapper.parse, values["env_wrappers"]):
        is_allowed = not (wrapper.arguments or wrapper.keywords) or not (wrapper.module or may_name_a_file(wrapper))
        is_shown = shown(wrapper.name, wrapper.text, is_allowed) == wrapper.text
        wrappers.append(wrapper.text if is_shown else f"{wrapper.text.partition('(')[0]}({WITHHELD!r})")

    saved = settings.saved.get("versions")
    versions = {
        name: saved[name] for name in ("python", *RECORDED_LIBRARIES) if isinstance(saved, dict) and name in saved
    }
    return SharedSettings(
        values | {"env_wrappers": wrappers, VERSION_KEY: CONFIG_VERSION, "versions": versions}, withheld
    )


def _comes_with_gymnasium(env: str) -> bool:
    """Return whether the env is one whose arguments are known to be options of a public task."""
    is_registered = env in gym.registry and str(gym.registry[env].entry_point).startswith("gymnasium.envs.")
    return is_registered or env.startswith(("ALE/", "mujoco_"))


def _is_plain(value: Any) -> bool:
    return not may_hold_a_path(value) and len(str(value)) < 1000


def _is_number_or_choice(flag: Flag) -> bool:
    kinds = (flag.type,) if get_origin(flag.type) in (None, Literal) else get_args(flag.type)
    return all(kind in (bool, int, float, type(None), Ellipsis) or get_origin(kind) is Literal for kind in kinds)
