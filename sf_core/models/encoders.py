"""Encoders: from one raw observation field to features. Each owns its field's normaliser."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.observations import PLAIN_KEY, ObservationField
from sf_core.errors import UsageError
from sf_core.models.normalizers import Normalizer, cache_sized_pieces

CONVNETS = {  # (channels, kernel, stride) of each layer
    "convnet_simple": ((32, 8, 4), (64, 4, 2), (128, 3, 2)),
    "convnet_impala": ((16, 8, 4), (32, 4, 2)),
    "convnet_atari": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
}


class Encoder(nn.Module):
    out_size: int

    def __init__(self, field: ObservationField, config: ModelConfig) -> None:
        super().__init__()
        self.key = field.key
        offset, divisor = (config.obs_subtract_mean, config.obs_scale) if field.key == PLAIN_KEY else (0.0, 1.0)
        self.normalizer = Normalizer(field.shape, config.normalize_input, offset, divisor)


class VectorEncoder(Encoder):
    def __init__(self, field: ObservationField, config: ModelConfig) -> None:
        super().__init__(field, config)
        self.layers, self.out_size = _mlp(field.shape[0], config.encoder_mlp_layers, config.nonlinearity)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layers(self.normalizer(vectors))


class ImageEncoder(Encoder):
    """Takes images as batch x height x width x channels, the layout that convolutions are fastest in."""

    def __init__(self, field: ObservationField, config: ModelConfig) -> None:
        super().__init__(field, config)
        height, width, channels = field.shape
        self.convolutions = nn.Sequential()
        for out_channels, kernel, stride in CONVNETS[config.encoder_conv_architecture]:
            if min(height, width) < kernel:
                raise UsageError(
                    f"Image {field.key!r} ({field.shape[0]}x{field.shape[1]}) is too small for "
                    f"{config.encoder_conv_architecture}. Enlarge it, or flatten it to a vector."
                )
            self.convolutions.append(nn.Conv2d(channels, out_channels, kernel, stride))
            self.convolutions.append(_activation(config.nonlinearity))
            height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, out_channels
        self.head, self.out_size = _mlp(height * width * channels, config.encoder_conv_mlp_layers, config.nonlinearity)

    def forward(self, images: Tensor) -> Tensor:
        # A piece goes through every convolution while it is in the cache; backpropagation follows piece by piece.
        features = [
            self.convolutions(self.normalizer(piece).permute(0, 3, 1, 2)).flatten(1)
            for piece in cache_sized_pieces(images)
        ]
        return self.head(torch.cat(features))


def build_encoder(field: ObservationField, config: ModelConfig) -> Encoder:
    return ImageEncoder(field, config) if field.is_image else VectorEncoder(field, config)


def _mlp(in_size: int, sizes: Sequence[int], nonlinearity: str) -> tuple[nn.Sequential, int]:
    layers = nn.Sequential()
    for size in sizes:
        layers.extend([nn.Linear(in_size, size), _activation(nonlinearity)])
        in_size = size
    return layers, in_size


def _activation(name: str) -> nn.Module:
    return {"elu": nn.ELU(inplace=True), "relu": nn.ReLU(inplace=True), "tanh": nn.Tanh()}[name]
