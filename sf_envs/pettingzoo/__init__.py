"""Some of PettingZoo's envs by name. Any other trains as --env=module:function."""

import importlib
from dataclasses import dataclass
from typing import Any

from sf_core import EnvFamily, flag
from sf_core.config.keywords import Keywords
from sf_core.envs.gymnasium_envs import GymnasiumOptions, make_from_callable
from sf_core.errors import require_extra

# The board games go without their wrappers, which take 40% of a step to guard against moves that the mask rules out.
MAKERS = {
    "pettingzoo_connect_four": "pettingzoo.classic.connect_four.connect_four:raw_env",
    "pettingzoo_tictactoe": "pettingzoo.classic.tictactoe.tictactoe:raw_env",
    "pettingzoo_pursuit": "pettingzoo.sisl.pursuit.pursuit:parallel_env",
    "pettingzoo_simple_spread": "mpe2.simple_spread.simple_spread:parallel_env",
    "pettingzoo_simple_speaker_listener": "mpe2.simple_speaker_listener.simple_speaker_listener:parallel_env",
    "pettingzoo_simple_tag": "mpe2.simple_tag.simple_tag:parallel_env",
}
# The envs are cheap, and a pass of the policy serves only the agents whose turn it is. So there are many.
DEFAULTS = {
    "train_for_env_steps": 2_500_000,
    "num_envs_per_worker": 32,
    "batch_size": 512,
    "num_epochs": 4,
    "learning_rate": 1e-3,
    "lr_schedule": "linear_decay",
    "encoder_conv_mlp_layers": (128,),
}


@dataclass(frozen=True)
class PettingZooOptions:
    """PettingZoo"""

    env_kwargs: Keywords | None = flag(None, "Arguments of the env's constructor: NAME=VALUE ..., or JSON.")


@dataclass(frozen=True)
class ParticleOptions(PettingZooOptions):
    """PettingZoo's particles"""


def make_pettingzoo_env(name: str, options: PettingZooOptions, render_mode: str | None = None) -> Any:
    """Make one of the envs in MAKERS, passing --env_kwargs to its constructor."""
    module, _, function = MAKERS[name].partition(":")
    require_extra("pettingzoo", module.partition(".")[0], name)
    make = getattr(importlib.import_module(module), function)
    return make_from_callable(make, GymnasiumOptions(env_kwargs=options.env_kwargs), render_mode)


_PARTICLES = tuple(name for name, maker in MAKERS.items() if maker.startswith("mpe2."))
_OTHERS = tuple(name for name in MAKERS if name not in _PARTICLES)
FAMILY = EnvFamily(_OTHERS, make_pettingzoo_env, PettingZooOptions, DEFAULTS)
# Their episodes are cut off after 25 steps. With a horizon of 100, simple_spread got worse than random play.
PARTICLES = EnvFamily(_PARTICLES, make_pettingzoo_env, ParticleOptions, DEFAULTS | {"gamma": 0.9})
