"""The type aliases, statuses and small helpers that Sample Factory scripts import."""

import argparse
import logging
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from torch import nn

from sf_core import UsageError
from sf_core.envs.spaces import as_gymnasium

Config = argparse.Namespace
Env = gym.Env
ObsSpace = spaces.Space
PolicyID = int

# A script logs outside a run too, and its debug lines show, so this is not the logger of our own messages.
log = logging.getLogger("sf_compat")
log.setLevel(logging.DEBUG)
log.addHandler(logging.StreamHandler())
log.propagate = False


class ExperimentStatus:
    """The statuses that `run_rl` and `enjoy` return."""

    SUCCESS = 0
    FAILURE = 1
    INTERRUPTED = 2


def str2bool(v: str | bool) -> bool:
    """Parse "True" or "False", in any case. Use it as the argparse `type` of a boolean flag."""
    if str(v).lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be True or False, not {v!r}")
    return str(v).lower() == "true"


def calc_num_elements(module: nn.Module, module_input_shape: tuple[int, ...]) -> int:
    """Count the elements of the module's output for one input, whose shape has no batch axis."""
    with torch.no_grad():
        return module(torch.zeros(1, *module_input_shape)).numel()


def convert_space(space: Any) -> spaces.Space:
    """Convert a space of the old Gym to its Gymnasium equivalent."""
    if (converted := as_gymnasium(space)) is not None:
        return converted
    raise UsageError(f"{space!r:.100} has no equivalent here. Describe it with gymnasium.spaces.")
