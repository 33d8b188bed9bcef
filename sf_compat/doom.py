"""Sample Factory's names for setting up Doom in a script."""

from typing import Any, NamedTuple

import gymnasium as gym
import torch
from gymnasium import spaces
from torch import Tensor

from sf_compat.arguments import Parser
from sf_compat.models import Encoder, create_mlp, make_img_encoder, nonlinearity
from sf_core.config.flags import build_section, flags_of
from sf_envs.doom import FAMILY, make_doom_env
from sf_envs.doom.settings import MEASUREMENT_LAYERS, SAMPLE_FACTORY, DoomOptions


class DoomSpec(NamedTuple):
    """A Doom scenario, identified by its env name."""

    name: str


DOOM_ENVS = [DoomSpec(name) for name in FAMILY.names]


def add_doom_env_args(parser: Parser) -> None:
    """Add Doom's own flags, such as --res_w and --num_bots, to the parser."""
    parser.add_flags({name: flag for name, flag in flags_of(DoomOptions).items() if name != "env_frameskip"})


def doom_override_defaults(parser: Parser) -> None:
    """Set the parser's defaults to those that Sample Factory uses for Doom."""
    parser.set_defaults(**{name: SAMPLE_FACTORY[name] for name in SAMPLE_FACTORY.keys() - {"measurement_mlp_layers"}})


def make_doom_env_from_spec(
    spec: DoomSpec, env_name: str, cfg: Any, env_config: Any, render_mode: str | None = None
) -> gym.Env:
    """Make a Doom env. With `spec` bound, this has the signature that `register_env` takes."""
    return make_doom_env(spec.name, build_section(DoomOptions, vars(cfg)), render_mode and "rgb_array_list")


class _DoomEncoder(Encoder):
    """Encodes the screen with a convnet and any measurements with an MLP, and concatenates the two."""

    def __init__(self, cfg: Any, obs_space: Any) -> None:
        super().__init__(cfg)
        self.basic_encoder = make_img_encoder(cfg, obs_space["obs"])
        self.measurements_head = None
        self._out_size = self.basic_encoder.get_out_size()
        if "measurements" in obs_space.spaces:
            self.measurements_head = create_mlp(
                MEASUREMENT_LAYERS, obs_space["measurements"].shape[0], nonlinearity(cfg)
            )
            self._out_size += MEASUREMENT_LAYERS[-1]

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        seen = self.basic_encoder(obs["obs"])
        return torch.cat([seen, self.measurements_head(obs["measurements"])], 1) if self.measurements_head else seen

    def get_out_size(self) -> int:
        return self._out_size


def make_vizdoom_encoder(cfg: Any, obs_space: spaces.Dict) -> Encoder:
    """Make the Doom encoder. Registering this function selects our built-in equivalent, which is faster."""
    return _DoomEncoder(cfg, obs_space)
