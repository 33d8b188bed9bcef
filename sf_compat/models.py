"""A script's own encoder, and the parts that it is usually made of."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from sf_core.models.convnets import build_convnet

EncoderFactory = Callable[[Any, spaces.Dict], nn.Module]


class Encoder(nn.Module):
    """`forward` takes a dict of normalised observations, with images channels first."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg

    def get_out_size(self) -> int:
        raise NotImplementedError


class ModelFactory:
    def __init__(self) -> None:
        self.make_encoder: EncoderFactory | None = None

    def register_encoder_factory(self, make_encoder: EncoderFactory) -> None:
        """It is called as make_encoder(cfg, obs_space)."""
        self.make_encoder = make_encoder


_FACTORY = ModelFactory()


def global_model_factory() -> ModelFactory:
    return _FACTORY


def make_script_encoder(make: EncoderFactory, cfg: Any, shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    return make(cfg, spaces.Dict({key: spaces.Box(-np.inf, np.inf, shape) for key, shape in shapes.items()}))


def nonlinearity(cfg: Any, inplace: bool = False) -> nn.Module:
    return {"elu": nn.ELU(inplace=inplace), "relu": nn.ReLU(inplace), "tanh": nn.Tanh()}[cfg.nonlinearity]


def create_mlp(layer_sizes: Sequence[int], input_size: int, activation: nn.Module) -> nn.Sequential:
    sizes = zip((input_size, *layer_sizes), layer_sizes, strict=False)
    return nn.Sequential(*(layer for before, after in sizes for layer in (nn.Linear(before, after), activation)))


class _ImageEncoder(Encoder):
    """Its weights have the names that they have in Sample Factory."""

    def __init__(self, cfg: Any, obs_space: spaces.Box) -> None:
        super().__init__(cfg)
        channels, height, width = obs_space.shape
        convnet = build_convnet(cfg.encoder_conv_architecture, (height, width, channels), cfg.nonlinearity)
        head = create_mlp(cfg.encoder_conv_mlp_layers, convnet.out_size, nonlinearity(cfg))
        self._parts, self._out_size = (convnet.layers, head), (convnet.out_size, *cfg.encoder_conv_mlp_layers)[-1]
        if cfg.encoder_conv_architecture == "resnet_impala":
            self.conv_head, self.mlp_layers = self._parts
        else:
            self.enc = nn.ModuleDict({"conv_head": convnet.layers, "mlp_layers": head})

    def forward(self, images: Tensor) -> Tensor:
        convolutions, head = self._parts
        return head(convolutions(images).flatten(1))

    def get_out_size(self) -> int:
        return self._out_size


def make_img_encoder(cfg: Any, obs_space: spaces.Box) -> Encoder:
    return _ImageEncoder(cfg, obs_space)
