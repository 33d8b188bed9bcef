"""Train with a memory of your own, on CartPole without its velocities: python -m sf_examples.custom_core"""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import sf_core


def make_env() -> gym.Env:
    """Make a CartPole that observes only the cart's position and the pole's angle."""
    positions = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], positions)


class DifferenceCore(nn.Module):
    """A recurrent core whose state is its last input, so that it sees how the input changed.

    `forward` takes one step, with inputs and state [batch, in_size]. The framework loops over time and resets the
    state.
    """

    def __init__(self, in_size: int) -> None:
        super().__init__()
        self.state_size = in_size
        self.layers = nn.Sequential(nn.Linear(2 * in_size, 64), nn.Tanh())

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers(torch.cat([inputs, 10 * (inputs - state)], -1)), inputs


if __name__ == "__main__":
    result = sf_core.train(
        make_env,
        core=DifferenceCore,
        encoder_mlp_layers=[],
        recurrence=4,
        learning_rate=3e-3,
        train_for_env_steps=40_000,
        experiment="core",
    )
