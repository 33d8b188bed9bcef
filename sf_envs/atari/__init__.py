"""Atari games, on ale-py."""

import importlib
from typing import Any

from sf_core import EnvFamily, UsageError
from sf_core.envs.gymnasium_envs import Pool
from sf_core.errors import require_extra
from sf_envs.atari.games import GAMES, frame_limit
from sf_envs.atari.settings import DEFAULTS, FAST, AtariOptions, sample_factory_defaults


def make_atari_env(name: str, options: AtariOptions, render_mode: str | None = None) -> Any:
    """Make one Atari game, or an EnvPool batch of them with --envpool."""
    if options.envpool:
        return _make_pool(GAMES[name], options)
    if options.env_agents:
        raise UsageError("--env_agents sizes an Atari pool. Add --envpool, or use --num_envs_per_worker.")
    for module in ("ale_py", "cv2"):
        require_extra("atari", module, name)
    from sf_envs.atari.env import AtariEnv

    return AtariEnv(GAMES[name], options, render_mode)


def _make_pool(rom: str, options: AtariOptions) -> Pool:
    """Make an EnvPool batch. As in AtariEnv, an episode is a whole game and rewards are its points."""
    skip = options.env_frameskip
    arguments = {"frame_skip": skip, "stack_num": options.env_framestack, "max_episode_steps": frame_limit(rom) // skip}
    pool = Pool(f"{rom.title().replace('_', '')}-v5", options, arguments)
    pool.metadata["frameskip"] = skip
    return pool


def register_ale_ids(env_id: str) -> None:
    """Import ale_py if `env_id` is one of ALE's own ids, which Gymnasium knows only after that import."""
    game = env_id.partition("-")[0].lower().removesuffix("noframeskip")
    if env_id.startswith("ALE/") or game in {rom.replace("_", "") for rom in GAMES.values()}:
        require_extra("atari", "ale_py", env_id)
        importlib.import_module("ale_py")


FAMILY = EnvFamily(
    tuple(GAMES),
    make_atari_env,
    AtariOptions,
    DEFAULTS,
    register=register_ale_ids,
    presets={"fast": FAST, "sample_factory": sample_factory_defaults},
)
