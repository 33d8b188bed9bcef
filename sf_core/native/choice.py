"""Which runs can take the native path, and why the others cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sf_core.config.sections import Config
from sf_core.models import kernels
from sf_core.models.actor_critic import ActorCritic
from sf_core.native import library

MOST_PARAMETERS = 1_000_000  # beyond it the arithmetic outweighs PyTorch's cost per call, and threads pay


@dataclass(frozen=True)
class NativeChoice:
    """For acting and for learning, why it is left to PyTorch. None means that it is native."""

    against_acting: str | None
    against_learning: str | None

    def __str__(self) -> str:
        acting, learning = self.against_acting, self.against_learning
        if acting and learning:
            return f"off, because {learning}"
        version = kernels.VERSIONS[kernels.USABLE_VERSIONS[-1]]
        if acting:
            return f"learning runs in C ({version}). Acting stays in PyTorch, because {acting}"
        if learning:
            return f"acting runs in C ({version}). Learning stays in PyTorch, because {learning}"
        return f"acting and learning run in C ({version})"


def choose_native(
    config: Config, models: Sequence[ActorCritic], learns_on_cpu: bool, acts_on_cpu: bool, ranks: int
) -> NativeChoice:
    """Decide for a run with these models, one for each kind of agent."""
    of_models = [reason for model in models for applies, reason in _against_model(config, model) if applies]
    of_update = [reason for applies, reason in _against_update(config, ranks) if applies]
    acting, learning = ([] if on_cpu else ["it runs on a GPU"] for on_cpu in (acts_on_cpu, learns_on_cpu))
    return NativeChoice(next(iter(of_models + acting), None), next(iter(of_models + learning + of_update), None))


def _against_model(config: Config, model: ActorCritic) -> Iterator[tuple[bool, str]]:
    yield not config.layout.native, "--native is off"
    yield model.spec.has_images, "the model reads images"
    yield bool(model.custom_parts), "the model has parts of your own"
    yield model.state_size > 0, "the model has an RNN"
    yield not config.model.encoder_mlp_layers, "the encoder has no layers"
    yield bool(config.model.continuous_tanh_scale), "--continuous_tanh_scale is set"
    yield config.layout.precision == "bfloat16", "--precision is bfloat16"
    size = sum(map(torch.numel, model.parameters()))
    yield size > MOST_PARAMETERS, f"the model has over {MOST_PARAMETERS:,} parameters"
    yield not library.is_compiled(), "it was not compiled. For faster training, install again with a C compiler"


def _against_update(config: Config, ranks: int) -> Iterator[tuple[bool, str]]:
    loss = config.loss
    yield ranks > 1, "the gradients of several ranks are summed"
    yield config.optimizer.optimizer != "adam", f"--optimizer is {config.optimizer.optimizer}"
    yield loss.with_vtrace, "--with_vtrace is on"
    yield loss.exploration_loss != "entropy", f"--exploration_loss is {loss.exploration_loss}"
    yield bool(loss.balance_loss_coeff), "--balance_loss_coeff is set"
