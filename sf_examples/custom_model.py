"""A whole model of your own, with the full command line around it.

python -m sf_examples.custom_model train --env=CartPole-v1 --learning_rate=0.01 --train_for_env_steps=50000
python -m sf_examples.custom_model enjoy --save_video
"""

import sys

from torch import Tensor, nn

import sf_core


class LinearPolicy(nn.Module):
    """A linear actor, beside a critic with a hidden layer."""

    state_size = 0  # no memory

    def __init__(self, shapes: dict[str, tuple[int, ...]], action_parameters: int) -> None:
        super().__init__()
        (size,) = shapes["obs"]
        self.actor = nn.Linear(size, action_parameters)
        self.critic = nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 1))
        nn.init.zeros_(self.actor.weight)

    def forward(self, obs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.actor(obs["obs"]), self.critic(obs["obs"]), state


if __name__ == "__main__":
    sys.exit(sf_core.main(model=LinearPolicy))
