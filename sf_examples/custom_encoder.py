"""Train with an encoder of your own: python -m sf_examples.custom_encoder"""

from torch import Tensor, nn

import sf_core


class LayerNormEncoder(nn.Module):
    """An MLP with layer normalisation, from observations [batch, size] to features [batch, 64]."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        (size,) = shapes["obs"]
        self.layers = nn.Sequential(nn.Linear(size, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return self.layers(obs["obs"])


if __name__ == "__main__":
    result = sf_core.train("CartPole-v1", encoder=LayerNormEncoder, train_for_env_steps=30_000, experiment="encoder")
    policy = sf_core.load_policy(result.run_dir, encoder=LayerNormEncoder)  # code is never stored in a run
    print("With the pole falling to the right, it pushes", policy.act([0, 0, 0.1, 1], deterministic=True)[0])
