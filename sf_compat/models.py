"""Registration of a script's own encoder, and Sample Factory's helpers for building one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from sf_core.models.encoders import build_convnet

EncoderFactory = Callable[[Any, spaces.Dict], nn.Module]


class Encoder(nn.Module):
    """Base class of a script's encoder.

    `forward` maps a dict of normalised observations, with images channels first, to features [batch, get_out_size()].
    """

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg

    def get_out_size(self) -> int:
        raise NotImplementedError


class ModelFactory:
    """Holds the encoder factory that a script has registered."""

    def __init__(self) -> None:
        self.make_encoder: EncoderFactory | None = None

    def register_encoder_factory(self, make_encoder: EncoderFactory) -> None:
        """Register a function that makes the encoder. It is called as make_encoder(cfg, obs_space)."""
        self.make_encoder = make_encoder


_FACTORY = ModelFactory()


def global_model_factory() -> ModelFactory:
    return _FACTORY


def make_script_encoder(make: EncoderFactory, cfg: Any, shapes: dict[str, tuple[int, ...]]) -> nn.Module:
    """Call a script's encoder factory with a Dict space built from the model's input shapes."""
    return make(cfg, spaces.Dict({key: spaces.Box(-np.inf, np.inf, shape) for key, shape in shapes.items()}))


def nonlinearity(cfg: Any, inplace: bool = False) -> nn.Module:
    """Make the activation module that `cfg.nonlinearity` names."""
    return {"elu": nn.ELU(inplace=inplace), "relu": nn.ReLU(inplace), "tanh": nn.Tanh()}[cfg.nonlinearity]


def create_mlp(layer_sizes: Sequence[int], input_size: int, activation: nn.Module) -> nn.Sequential:
    """Build a stack of linear layers, each followed by `activation`."""
    sizes = zip((input_size, *layer_sizes), layer_sizes, strict=False)
    return nn.Sequential(*(layer for before, after in sizes for layer in (nn.Linear(before, after), activation)))


class _ImageEncoder(Encoder):
    """A convnet followed by an MLP. Its weights are named as in Sample Factory's checkpoints."""

    def __init__(self, cfg: Any, obs_space: spaces.Box) -> None:
        super().__init__(cfg)
        channels, height, width = obs_space.shape
        convnet = build_convnet(cfg.encoder_conv_architecture, (height, width, channels), cfg.nonlinearity)
        head = create_mlp(cfg.encoder_conv_mlp_layers, convnet.out_size, nonlinearity(cfg))
        self._parts = (convnet.layers, head)
        self._out_size = (convnet.out_size, *cfg.encoder_conv_mlp_layers)[-1]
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
    """Make the encoder that `cfg` describes, for images [batch, channels, height, width]."""
    return _ImageEncoder(cfg, obs_space)
