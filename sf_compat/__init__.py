"""Sample Factory's Python names, as a thin layer over sf_core. A script needs only its imports changed."""

from sf_compat.arguments import parse_full_cfg, parse_sf_args
from sf_compat.doom import (
    DOOM_ENVS,
    DoomSpec,
    add_doom_env_args,
    doom_action_space_basic,
    doom_action_space_extended,
    doom_env_by_name,
    doom_override_defaults,
    make_doom_env_from_spec,
    make_vizdoom_encoder,
)
from sf_compat.envs import RewardShapingInterface, TrainingInfoInterface, register_env
from sf_compat.models import Encoder, create_mlp, global_model_factory, make_img_encoder, nonlinearity
from sf_compat.names import (
    Config,
    Env,
    ExperimentStatus,
    ObsSpace,
    PolicyID,
    calc_num_elements,
    convert_space,
    log,
    str2bool,
)
from sf_compat.running import AlgoObserver, Runner, enjoy, make_runner, run_rl

__all__ = [
    "DOOM_ENVS",
    "AlgoObserver",
    "Config",
    "DoomSpec",
    "Encoder",
    "Env",
    "ExperimentStatus",
    "ObsSpace",
    "PolicyID",
    "RewardShapingInterface",
    "Runner",
    "TrainingInfoInterface",
    "add_doom_env_args",
    "calc_num_elements",
    "convert_space",
    "create_mlp",
    "doom_action_space_basic",
    "doom_action_space_extended",
    "doom_env_by_name",
    "doom_override_defaults",
    "enjoy",
    "global_model_factory",
    "log",
    "make_doom_env_from_spec",
    "make_img_encoder",
    "make_runner",
    "make_vizdoom_encoder",
    "nonlinearity",
    "parse_full_cfg",
    "parse_sf_args",
    "register_env",
    "run_rl",
    "str2bool",
]
