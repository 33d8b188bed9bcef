"""Encoders, which map a batch of observations to features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sf_core.config.sections import ModelConfig
from sf_core.envs.field_groups import FieldGroup, columns_of
from sf_core.envs.observations import ObservationField
from sf_core.envs.spaces import grouped
from sf_core.models.layers import Activation, Conv2d, concatenate, mlp
from sf_core.models.normalizers import Inputs

PLAIN_CONVNETS = {  # (channels, kernel, stride, padding) of each layer
    "convnet_simple": ((32, 8, 4, 0), (64, 4, 2, 0), (128, 3, 2, 0)),
    "convnet_impala": ((16, 8, 4, 0), (32, 4, 2, 0)),
    "convnet_atari": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),
    "convnet_tiny": ((16, 4, 4, 0), (32, 2, 2, 0)),  # It reads every pixel if the sides are multiples of 8.
}
RESNET_CHANNELS = (16, 32, 32)
SMALL_SIDE = 8  # The small convnet halves an image only while it is larger than this.

MEASUREMENTS_KEY = "measurements"


class Convnet(NamedTuple):
    """Convolutional layers, the size of their flattened output, and a name to show the user."""

    layers: nn.Sequential
    out_size: int
    name: str


class ResidualBlock(nn.Module):
    """IMPALA's residual block: two 3x3 convolutions and a skip connection."""

    def __init__(self, channels: int, nonlinearity: str) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            Activation(nonlinearity),
            nn.Conv2d(channels, channels, 3, padding=1),
            Activation(nonlinearity),
            nn.Conv2d(channels, channels, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def build_convnet(name: str, shape: tuple[int, ...], nonlinearity: str) -> Convnet:
    """Build the named convnet for images of `shape`, [height, width, channels], or a smaller one for tiny images."""
    if name == "resnet_impala":
        return Convnet(*_resnet(shape, nonlinearity), name)
    layers, size = _plain(PLAIN_CONVNETS[name], shape, nonlinearity)
    if size:
        return Convnet(layers, size, name)
    strides = [2 if max(shape[:2]) > SMALL_SIDE * factor else 1 for factor in (2, 1)]
    small = ((16, 3, strides[0], 1), (32, 3, strides[1], 1))
    return Convnet(*_plain(small, shape, nonlinearity), f"two 3x3 convolutions (it is too small for {name})")


def _plain(plan: tuple[tuple[int, ...], ...], shape: tuple[int, ...], nonlinearity: str) -> tuple[nn.Sequential, int]:
    """Build a stack of convolutions and return it with its output size, which is zero if the image is too small."""
    height, width, channels = shape
    layers = nn.Sequential()
    for out_channels, kernel, stride, padding in plan:
        layers.append(Conv2d(channels, out_channels, kernel, stride, padding))
        layers.append(Activation(nonlinearity, in_place=True))
        height, width = (max(0, (side + 2 * padding - kernel) // stride + 1) for side in (height, width))
        channels = out_channels
    return layers, height * width * channels


def _resnet(shape: tuple[int, ...], nonlinearity: str) -> tuple[nn.Sequential, int]:
    """IMPALA's deep network (Espeholt et al. 2018)."""
    height, width, channels = shape
    layers = nn.Sequential()
    for out_channels in RESNET_CHANNELS:
        layers.extend([nn.Conv2d(channels, out_channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
        layers.extend(ResidualBlock(out_channels, nonlinearity) for _ in range(2))
        height = (height + 1) // 2
        width = (width + 1) // 2
        channels = out_channels
    return layers.append(Activation(nonlinearity)), height * width * channels


class Encoder(nn.Module):
    """The base class of encoders, which map `Inputs` to features, [batch, out_size]."""

    out_size: int
    description: str


class Columns(nn.Module):
    """Picks the `chosen` fields, in their order, out of a batch in which all those `among` lie side by side."""

    indices: Tensor | None

    def __init__(self, chosen: Sequence[ObservationField], among: Sequence[ObservationField]) -> None:
        super().__init__()
        columns = columns_of(chosen, among)
        self._span = columns if isinstance(columns, slice) and len(chosen) < len(among) else None
        indices = None if isinstance(columns, slice) else torch.from_numpy(columns)
        self.register_buffer("indices", indices, persistent=False)

    def forward(self, batch: Tensor) -> Tensor:
        if self.indices is not None:
            return batch.index_select(1, self.indices)
        return batch[:, self._span].contiguous() if self._span else batch


class SideBySide(nn.Module):
    """Maps `Inputs` to some vector fields as one tensor, [batch, size], whichever groups they are stored in."""

    def __init__(self, fields: Sequence[ObservationField], groups: Sequence[FieldGroup]) -> None:
        super().__init__()
        groups = [group for group in groups if any(field.key in group.columns for field in fields)]
        self._keys = [group.key for group in groups]
        self.columns = Columns(fields, [field for group in groups for field in group.fields])

    def forward(self, inputs: Inputs) -> Tensor:
        return self.columns(concatenate([inputs.of_group(key) for key in self._keys], -1))


class VectorEncoder(Encoder):
    """An MLP over some vector fields, side by side."""

    def __init__(self, fields: list[ObservationField], groups: Sequence[FieldGroup], config: ModelConfig) -> None:
        super().__init__()
        self.key = "+".join(field.key for field in fields)
        self.vectors = SideBySide(fields, groups)
        sizes = _own_layers(fields[0], config) or config.encoder_mlp_layers
        self.layers, self.out_size = mlp(sum(field.shape[0] for field in fields), sizes, config.nonlinearity)
        self.description = f"{'shared ' if len(fields) > 1 else ''}MLP {list(sizes)}"

    def forward(self, inputs: Inputs) -> Tensor:
        return self.layers(self.vectors(inputs))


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
        self._window = [_pixels_read(self.convolutions, side) for side in field.shape[:2]]
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: Inputs) -> Tensor:
        # Each piece of the batch goes through every convolution while it is still in the CPU cache.
        features = [_flattened(self.convolutions(images)) for images in inputs.in_pieces(self.key, *self._window)]
        return self.head(concatenate(features))


def _pixels_read(layers: nn.Sequential, side: int) -> int:
    """Count the first pixels along a side that reach the output. A stride that does not fit leaves out the last."""
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    if any(any(layer.padding) for layer in convolutions):
        return side
    for layer in convolutions:
        side = (side - layer.kernel_size[0]) // layer.stride[0] + 1
    for layer in reversed(convolutions):
        side = (side - 1) * layer.stride[0] + layer.kernel_size[0]
    return side


def _flattened(maps: Tensor) -> Tensor:
    """Flatten in channels-first order, as checkpoints expect. The gradient is made channels-last, which is faster."""
    if maps.requires_grad:
        maps.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return maps.flatten(1)


def _own_layers(field: ObservationField, config: ModelConfig) -> tuple[int, ...]:
    return config.measurement_mlp_layers if field.key == MEASUREMENTS_KEY else ()


def fields_by_encoder(fields: list[ObservationField], config: ModelConfig) -> list[list[ObservationField]]:
    """Group the fields that one encoder reads. Measurements with layers of their own come last."""

    def reader(field: ObservationField) -> str | None:
        is_alone = field.is_image or config.encoder_per_key or _own_layers(field, config)
        return field.key if is_alone else None

    return grouped(sorted(fields, key=lambda field: bool(_own_layers(field, config))), reader)


class JoinedEncoder(Encoder):
    """Encodes each image, and the vectors together, and concatenates the features."""

    def __init__(self, fields: list[ObservationField], groups: Sequence[FieldGroup], config: ModelConfig) -> None:
        super().__init__()
        shares = fields_by_encoder(fields, config)
        parts = [
            ImageEncoder(share[0], config) if share[0].is_image else VectorEncoder(share, groups, config)
            for share in shares
        ]
        self.fields = nn.ModuleList(parts)
        self.descriptions = {
            field.key: part.description for share, part in zip(shares, parts, strict=True) for field in share
        }
        self.out_size = sum(part.out_size for part in parts)

    def forward(self, inputs: Inputs) -> Tensor:
        return concatenate([encoder(inputs) for encoder in self.fields], -1)
