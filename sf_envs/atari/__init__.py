"""Atari games, on ale-py."""

import importlib
from typing import TYPE_CHECKING

from sf_core import EnvFamily
from sf_envs.atari.games import GAMES
from sf_envs.atari.settings import DEFAULTS, AtariOptions
from sf_envs.extras import require_extra

if TYPE_CHECKING:
    import gymnasium as gym


def make_atari_env(name: str, options: AtariOptions, render_mode: str | None = None) -> "gym.Env":
    require_extra("atari", "ale_py", name)
    from sf_envs.atari.env import AtariEnv

    return AtariEnv(GAMES[name], options, render_mode)


def register_ale_ids(env_id: str) -> None:
    """Gymnasium knows ALE's own ids only once ale_py is imported."""
    game = env_id.partition("-")[0].lower().removesuffix("noframeskip")
    if env_id.startswith("ALE/") or game in {rom.replace("_", "") for rom in GAMES.values()}:
        require_extra("atari", "ale_py", env_id)
        importlib.import_module("ale_py")


FAMILY = EnvFamily(tuple(GAMES), make_atari_env, AtariOptions, DEFAULTS, register=register_ale_ids)
