"""Doom's own flags, and the model and learning settings tuned for it."""

from dataclasses import dataclass
from typing import Any, Literal

from sf_core import Inherit, flag
from sf_envs.doom.scenarios import SCENARIOS

Sense = Literal["depth", "labels", "automap", "sound", "words"]

# These describe the task, so an agent that is carried over to another scenario leaves them behind.
OF_THE_TASK: dict[str, Any] = {"inherit": Inherit.SAME_ENV, "shared": True}


@dataclass(frozen=True)
class DoomOptions:
    """Doom"""

    env_frameskip: int = flag(4, "Frames that each action lasts.", at_least=1)
    res_w: int = flag(128, "Width of the agent's view.", at_least=1, at_most=2048)
    res_h: int = flag(72, "Height of the agent's view.", at_least=1, at_most=2048)
    smooth_resize: bool = flag(False, "Interpolate the view, instead of taking the nearest pixel.", before=False)
    wide_aspect_ratio: bool = flag(False, "Render at 16:9, with a wider field of view, instead of 4:3.")
    senses: tuple[Sense, ...] | None = flag(
        None, "Buffers to observe beside the scenario's own: depth, labels, automap, sound or words.", shared=True
    )
    game_variables: tuple[str, ...] | None = flag(
        None, "Game variables to observe beside the scenario's own, such as HEALTH.", shared=True
    )
    reward_shaping: dict[str, Any] | None = flag(
        None, "VARIABLE=AMOUNT to pay for each unit that a game variable changes, or VARIABLE=RISE,FALL.", **OF_THE_TASK
    )
    doom_map: tuple[str, ...] | None = flag(
        None, "The map, or several to draw from for each episode. Default: the scenario's own.", **OF_THE_TASK
    )
    doom_skill: tuple[int, ...] | None = flag(
        None, "The skill, or several to draw from. Default: the scenario's own.", at_least=1, at_most=5, **OF_THE_TASK
    )
    eval_doom_map: tuple[str, ...] | None = flag(
        None, "The same as --doom_map, for evaluation during training.", replaces="doom_map", **OF_THE_TASK
    )
    eval_doom_skill: tuple[int, ...] | None = flag(
        None,
        "The same as --doom_skill, for evaluation during training.",
        at_least=1,
        at_most=5,
        replaces="doom_skill",
        **OF_THE_TASK,
    )
    num_agents: int = flag(-1, "Agents in a match. -1: the scenario's own.", at_least=-1, at_most=8, **OF_THE_TASK)
    num_bots: int = flag(-1, "Bots in a match. -1: the scenario's own.", at_least=-1, at_most=7, **OF_THE_TASK)
    timelimit: float | None = flag(
        None, "Minutes that an episode lasts. Default: the scenario's own, or 4 in a match.", above=0, **OF_THE_TASK
    )
    isolate_matches: bool = flag(
        True, "Keep the ports of a match between agents in a network namespace of its own.", inherit=Inherit.NEVER
    )
    record_to: str = flag("", "Folder for Doom's own recording of each episode.", inherit=Inherit.NEVER)
    wad_dir: str = flag("", "Folder of the WADs that ViZDoom lacks. Default: download them.", inherit=Inherit.NEVER)


MEASUREMENT_LAYERS = (128, 128)

# docs/doom.md gives the reasons.
DEFAULTS = {
    "train_for_env_steps": 4_000_000,
    "use_rnn": True,
    "measurement_mlp_layers": MEASUREMENT_LAYERS,
    "obs_scale": 255.0,
    "normalization": "clipped",
    "value_head_gain": 0.1,
    "rollout": 16,
    "batch_size": 512,
    "num_batches_per_epoch": 1,
    "num_epochs": 1,
    "learning_rate": 7e-4,
    "lr_schedule": "linear_decay",
    "adam_beta2": 0.99,
    "max_grad_norm": 1.0,
    "gamma": 0.95,
    "final_gamma": 0.99,
    "gae_lambda": 0.8,
    "advantage_floor": 0.03,
    "ppo_clip_ratio": 0.2,
    "ppo_clip_value": 10.0,
    "exploration_loss_coeff": 0.01,
    "balance_loss_coeff": 0.3,
    "balance_information": 0.5,
    "balance_env_steps": None,
}

# For the scenarios that DEFAULTS are not known to suit. With those, the deadly corridor reaches a third of the score.
LONG_HORIZON = {
    "value_head_gain": 1.0,
    "rollout": 32,
    "num_batches_per_epoch": 2,
    "learning_rate": 2e-4,
    "adam_beta2": 0.999,
    "max_grad_norm": 4.0,
    "gamma": 0.99,
    "final_gamma": None,
    "gae_lambda": 0.9,
    "advantage_floor": 1e-7,
    "ppo_clip_value": 0.2,
    "exploration_loss": "symmetric_kl",
    "exploration_loss_coeff": 0.001,
    "balance_loss_coeff": 0.0,
}

SAMPLE_FACTORY = {
    **{"env_frameskip": 4, "res_w": 128, "res_h": 72, "wide_aspect_ratio": False, "num_bots": -1, "timelimit": None},
    **{"obs_scale": 255.0, "measurement_mlp_layers": MEASUREMENT_LAYERS, "heartbeat_reporting_interval": 600.0},
    **{"ppo_clip_value": 0.2, "exploration_loss": "symmetric_kl", "exploration_loss_coeff": 0.001},
}

# docs/doom.md gives the reasons.
FAST = {
    "train_for_env_steps": 5_000_000,
    "res_w": 64,
    "res_h": 48,
    "smooth_resize": True,
    "encoder_conv_architecture": "convnet_tiny",
    "encoder_conv_mlp_layers": (256,),
    "nonlinearity": "relu",
    "rnn_size": 128,
    "rnn_skip": True,
    "num_epochs": 2,
    "learning_rate": 2e-3,
    "exploration_loss_coeff": 0.015,
    "balance_information": 0.3,
}
FAST_EXPLORATION = {
    "intrinsic_reward": "on",
    "entropy_floor": 0.7,
    "value_head_gain": 0.01,
    "advantage_floor": 0.01,
    "exploration_loss_coeff": 0.003,
    "balance_information": 0.0,
    "balance_env_steps": 160_000,
}


def fast_defaults(name: str, options: DoomOptions) -> dict[str, object]:
    """Return the values of --preset=fast, which explores more where the reward is rare."""
    explores = name in SCENARIOS and SCENARIOS[name].has_rare_reward
    return {**FAST, **(FAST_EXPLORATION if explores else {})}
