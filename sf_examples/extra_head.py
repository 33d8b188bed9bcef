"""Add a head that predicts the next observation, with its own loss: python -m sf_examples.extra_head"""

from typing import Any

import torch
from torch import Tensor, nn

import sf_core


class NextObservationHead(nn.Module):
    """Predicts the next observation from the features and the action, and returns a loss for each sample."""

    def __init__(self, in_size: int) -> None:
        super().__init__()
        self.predict = nn.Linear(in_size + 1, 4)  # CartPole has one action and four observed values

    def forward(self, features: Tensor, samples: Any) -> dict[str, Tensor]:
        predicted = self.predict(torch.cat([features, samples.actions], -1))
        errors = (predicted - samples.next_obs["obs"]).square().mean(-1)
        return {"prediction": 0.1 * errors * ~samples.done}  # its curve is train/extra/prediction


if __name__ == "__main__":
    result = sf_core.train("CartPole-v1", extra_head=NextObservationHead, train_for_env_steps=30_000, experiment="head")
