"""Encoders, which map a batch of observations to features. Each observation field gets its own."""

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.observations import ObservationField
from sf_core.models.convnets import build_convnet
from sf_core.models.inputs import Inputs
from sf_core.models.layers import concatenate, mlp

MEASUREMENTS_KEY = "measurements"


class Encoder(nn.Module):
    """The base class of encoders, which map `Inputs` to features, [batch, out_size]."""

    out_size: int
    description: str


class VectorEncoder(Encoder):
    """An MLP over one vector field."""

    def __init__(self, field: ObservationField, config: ModelConfig) -> None:
        super().__init__()
        self.key = field.key
        sizes = _own_layers(field, config) or config.encoder_mlp_layers
        self.layers, self.out_size = mlp(field.shape[0], sizes, config.nonlinearity)
        self.description = f"MLP {list(sizes)}"

    def forward(self, inputs: Inputs) -> Tensor:
        return self.layers(inputs[self.key])


class ImageEncoder(Encoder):
    """A convnet and then an MLP over one image field."""

    def __init__(self, field: ObservationField, config: ModelConfig) -> None:
        super().__init__()
        self.key = field.key
        self.convolutions, size, name = build_convnet(
            config.encoder_conv_architecture, field.shape, config.nonlinearity
        )
        self.head, self.out_size = mlp(size, config.encoder_conv_mlp_layers, config.nonlinearity)
        self.description = f"{name}, MLP {list(config.encoder_conv_mlp_layers)}"
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Inputs) -> Tensor:
        # Each piece of the batch goes through every convolution while it is still in the CPU cache.
        features = [_flattened(self.convolutions(images)) for images in inputs.in_pieces(self.key)]
        return self.head(concatenate(features))


def _flattened(maps: Tensor) -> Tensor:
    """Flatten in channels-first order, as checkpoints expect. The gradient is made channels-last, which is faster."""
    if maps.requires_grad:
        maps.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return maps.flatten(1)


def _own_layers(field: ObservationField, config: ModelConfig) -> tuple[int, ...]:
    return config.measurement_mlp_layers if field.key == MEASUREMENTS_KEY else ()


class JoinedEncoder(Encoder):
    """Encodes each observation field and concatenates the features."""

    def __init__(self, fields: list[ObservationField], config: ModelConfig) -> None:
        super().__init__()
        fields = sorted(fields, key=lambda field: bool(_own_layers(field, config)))
        parts = [(ImageEncoder if field.is_image else VectorEncoder)(field, config) for field in fields]
        self.fields = nn.ModuleList(parts)
        self.descriptions = {field.key: part.description for field, part in zip(fields, parts, strict=True)}
        self.out_size = sum(part.out_size for part in parts)

    def forward(self, inputs: Inputs) -> Tensor:
        return concatenate([encoder(inputs) for encoder in self.fields], -1)
