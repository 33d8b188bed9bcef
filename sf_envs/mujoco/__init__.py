"""Gymnasium's MuJoCo tasks, under Sample Factory's names and under their own ids."""

import functools
import warnings
from typing import Any

import gymnasium as gym

from sf_core import EnvFamily
from sf_core.envs.gymnasium_envs import make_registered
from sf_core.envs.opengl import choose_backend
from sf_core.errors import require_extra
from sf_envs.mujoco.settings import DEFAULTS, MujocoOptions, sample_factory_defaults

# Version 4 is what Sample Factory's agents were trained on.
IDS = {
    "mujoco_ant": "Ant-v4",
    "mujoco_doublependulum": "InvertedDoublePendulum-v4",
    "mujoco_halfcheetah": "HalfCheetah-v4",
    "mujoco_hopper": "Hopper-v4",
    "mujoco_humanoid": "Humanoid-v4",
    "mujoco_pendulum": "InvertedPendulum-v4",
    "mujoco_pusher": "Pusher-v5",  # Version 4 does not run on MuJoCo 3 or later.
    "mujoco_reacher": "Reacher-v4",
    "mujoco_standup": "HumanoidStandup-v4",
    "mujoco_swimmer": "Swimmer-v4",
    "mujoco_walker": "Walker2d-v4",
}
OWN_IDS = {*IDS.values(), *(env_id.replace("-v4", "-v5") for env_id in IDS.values())}


def make_mujoco_env(name: str, options: MujocoOptions, render_mode: str | None = None) -> Any:
    """Make a MuJoCo task from its Sample Factory name or its Gymnasium id."""
    require_extra("mujoco", "mujoco", name)
    if render_mode:
        choose_backend()
    import mujoco

    mujoco.set_mju_user_warning(_warn_once)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date")
        return make_registered(gym.spec(IDS.get(name, name)), options, render_mode)


@functools.cache
def _warn_once(message: str) -> None:
    """Show each of MuJoCo's warnings once.

    Its own handler repeats them for every env, and writes MUJOCO_LOG.TXT into the working directory.
    """
    if "deprecated" not in message:  # Those are about Gymnasium's model files, which the user cannot change.
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)


PRESETS = {"sample_factory": sample_factory_defaults}
FAMILY = EnvFamily((*IDS, *sorted(OWN_IDS)), make_mujoco_env, MujocoOptions, DEFAULTS, presets=PRESETS)
