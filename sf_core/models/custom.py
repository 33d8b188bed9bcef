"""Custom model parts: the user's plain torch modules, adapted to our interfaces and checked as they are built."""

import logging
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.compiling.tracing import TRACER, CompileError, scan
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.cores import Core
from sf_core.models.encoders import Encoder
from sf_core.models.network import Network, NetworkOutput
from sf_core.models.normalizers import Inputs, input_shapes

log = logging.getLogger(__name__)

TRIAL_BATCH = 3

Shapes = dict[str, tuple[int, ...]]
Factory = Callable[..., nn.Module]


@dataclass(frozen=True)
class CustomParts:
    """The user's classes or functions that make model parts. docs/custom-models.md gives each one's contract."""

    encoder: Factory | None = None
    core: Factory | None = None
    model: Factory | None = None
    extra_head: Factory | None = None

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> "CustomParts":
        """Pick them out of the keywords that pass the user's code to a command."""
        return cls(*(keywords.get(part) for part in ("encoder", "core", "model", "extra_head")))

    @property
    def names(self) -> list[str]:
        """The names of the parts that are set."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def for_acting(self) -> "CustomParts":
        """Return the parts without the extra head, which only the learner uses."""
        return replace(self, extra_head=None)

    def has_memory(self, spec: EnvSpec) -> bool | None:
        """Return whether the custom parts make the model recurrent, or None if the flags decide."""
        if self.model:
            shapes = input_shapes(spec.fields)
            return Custom("model", self.model, shapes, spec.actions.parameters).state_size > 0
        return True if self.core else None

    def __post_init__(self) -> None:
        for name in self.names:
            if isinstance(getattr(self, name), nn.Module) or not callable(getattr(self, name)):
                raise UsageError(f"{name}= takes a class or a function that makes a module: each process builds one.")
        if self.model and len(self.names) > 1:
            raise UsageError(f"model= replaces the whole network, so it cannot be combined with {self.names}.")


class Samples(NamedTuple):
    """A minibatch as an extra head sees it. Every tensor has one row for each sample."""

    obs: Mapping[str, Tensor]  # These are normalised, as an encoder gets them.
    next_obs: Mapping[str, Tensor]  # Where `done` is true, these begin the next episode.
    actions: Tensor  # There is a column for each choice, counted from zero, and for each real number, before rescaling.
    rewards: Tensor  # These are as the env gave them.
    done: Tensor


class Custom(nn.Module):
    """Wraps a user's module, whose weights we neither initialise nor convert to another precision."""

    def __init__(self, role: str, make: Factory, *arguments: Any) -> None:
        super().__init__()
        self.module = make(*arguments)
        if not isinstance(self.module, nn.Module):
            raise UsageError(f"{role}= made a {type(self.module).__name__}. It must make a torch.nn.Module.")
        self.state_size: int = getattr(self.module, "state_size", 0)
        self._frozen = [module for module in self.module.modules() if not module.training]
        _check_state(self.module)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave in eval mode any submodule that was built in it, as a pretrained one is."""
        super().train(mode)
        for module in self._frozen:
            module.training = False
        return self

    def forward(self, *arguments: Any) -> Any:
        if not TRACER.get():
            return self.module(*arguments)
        before = self._python_state()
        result = self.module(*arguments)
        if self._python_state() != before:
            raise CompileError(f"{type(self.module).__name__} changes its attributes, or draws numbers, in Python")
        return result

    def unroll(
        self, one_step: Callable[..., tuple[Tensor, ...]], state: Tensor, episode_starts: Tensor, *sequences: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Run `one_step(state, *items)` over time, zeroing the state at episode starts.

        It returns its outputs and then the next state. This returns the stacked outputs and the last state.
        """

        def step(state: Tensor, starts: Tensor, *items: Tensor) -> tuple[Tensor, ...]:
            *outputs, state = one_step(state.masked_fill(starts.unsqueeze(-1), 0.0), *items)
            return state, *outputs

        weights = [each for each in self.parameters() if each.requires_grad]
        state, *outputs = scan(step, state, episode_starts, *sequences, weights=weights)
        return outputs, state.float()

    def _python_state(self) -> list[object]:
        """List what a call may change, and a compiled call would not. A recurrent step is run twice there."""
        state: list[object] = [random.getstate(), np.random.get_state()[2]]  # type: ignore[index]
        for module in self.module.modules():
            for value in (*vars(module).values(), *(buffers := list(module.buffers(recurse=False)))):
                is_container = isinstance(value, list | dict | set)
                state.append(value if isinstance(value, int | float) else len(value) if is_container else id(value))
            state += [each._version for each in buffers if self.state_size]
        return state

    @torch.no_grad()
    def try_out(self, contract: str, widths: list[int | None], *arguments: Any) -> list[int]:
        """Run the module once, check that its outputs are [TRIAL_BATCH, width], and return their widths.

        None in `widths` accepts any width. `contract` describes the expected outputs in the error message.
        """
        result = self.eval()(*arguments)
        self.train()
        outputs = result if isinstance(result, tuple) else (result,)
        shapes = [tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__ for output in outputs]
        if len(shapes) != len(widths) or not all(
            len(shape) == 2 and shape[0] == TRIAL_BATCH and width in (None, shape[1])
            for shape, width in zip(shapes, widths, strict=True)
        ):
            raise UsageError(
                f"For a batch of {TRIAL_BATCH}, {type(self.module).__name__} returned {shapes}. "
                f"It must return {contract}."
            )
        return [output.shape[1] for output in outputs]


class CustomEncoder(Encoder):
    """Adapts a user's encoder, which maps a dict of observations to features, [batch, size]."""

    def __init__(self, make: Factory, shapes: Shapes) -> None:
        super().__init__()
        self.custom = Custom("encoder", make, shapes)
        self._keys = list(shapes)
        (self.out_size,) = self.custom.try_out("features, batch x size", [None], _zero_inputs(shapes))

    def forward(self, inputs: Inputs) -> Tensor:
        return self.custom({key: inputs[key] for key in self._keys})


class CustomCore(Core):
    """Adapts a user's core, which takes one step at a time, to sequences."""

    def __init__(self, make: Factory, in_size: int) -> None:
        custom = Custom("core", make, in_size)
        size = custom.state_size
        contract = "(outputs, batch x any size; state, batch x its state_size)"
        arguments = torch.zeros(TRIAL_BATCH, in_size), torch.zeros(TRIAL_BATCH, size)
        super().__init__(custom.try_out(contract, [None, size], *arguments)[0], size)
        self.custom = custom

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self.custom.unroll(lambda state, x: self.custom(x, state), state, episode_starts, inputs)
        return outputs[0], state


class CustomNetwork(Network):
    """Adapts a user's whole network, which takes one step at a time, to sequences."""

    def __init__(self, make: Factory, shapes: Shapes, parameters: int) -> None:
        super().__init__()
        self.custom = Custom("model", make, shapes, parameters)
        self.state_size = self.custom.state_size
        contract = f"(action parameters, batch x {parameters}; values, batch x 1; state, batch x its state_size)"
        state = torch.zeros(TRIAL_BATCH, self.state_size)
        self.custom.try_out(contract, [parameters, 1, self.state_size], _zero_inputs(shapes), state)

    def forward(self, inputs: Inputs, state: Tensor, episode_starts: Tensor) -> NetworkOutput:
        if self.state_size:
            steps = {key: values.unflatten(0, episode_starts.shape) for key, values in inputs.items()}

            def one_step(state: Tensor, *obs: Tensor) -> tuple[Tensor, ...]:
                return self.custom(dict(zip(steps, obs, strict=True)), state)

            outputs, state = self.custom.unroll(one_step, state, episode_starts, *steps.values())
        else:
            *flat, _ = self.custom(dict(inputs), state.new_zeros(episode_starts.numel(), 0))
            outputs = [output.unflatten(0, episode_starts.shape) for output in flat]
        return NetworkOutput(outputs[0], outputs[1].squeeze(-1), state, outputs[0])


class ExtraHead(nn.Module):
    """Adapts a user's head that computes auxiliary losses from the policy's features."""

    def __init__(self, make: Factory, in_size: int) -> None:
        super().__init__()
        self.custom = Custom("extra_head", make, in_size)

    def forward(self, features: Tensor, samples: Samples) -> dict[str, Tensor]:
        """Return named losses, each [samples]. They are not averaged, so that invalid samples can be left out."""
        losses = self.custom(features, samples)
        expected = (len(features),)
        if not isinstance(losses, dict) or any(getattr(loss, "shape", None) != expected for loss in losses.values()):
            raise UsageError(
                f"{type(self.custom.module).__name__} must return a dict of named losses, each of shape (batch,). "
                "Do not average over the batch."
            )
        return losses


def _check_state(root: nn.Module) -> None:
    for name, value in root.state_dict().items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"{type(root).__name__} keeps a {type(value).__name__} as {name}, which can be neither saved nor "
                "sent to the actors. Keep it in tensors, with register_buffer."
            )
    for module in root.modules():
        weights = list(module.parameters(recurse=False))
        is_fixed = weights and not any(each.requires_grad for each in weights)
        if is_fixed and module.training and getattr(module, "track_running_stats", False):
            log.warning(
                "%s has a frozen batch normalisation layer whose running statistics will still change. "
                "To keep them too, call .eval() on it in the constructor.",
                type(root).__name__,
            )


def _zero_inputs(shapes: Shapes) -> dict[str, Tensor]:
    return {key: torch.zeros(TRIAL_BATCH, *shape) for key, shape in shapes.items()}
