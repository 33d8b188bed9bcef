"""Adam (Kingma and Ba 2015) and LAMB (You et al. 2020) with gradient clipping, and schedules for their settings.

Unlike `torch.optim.Adam`, they can be compiled, and skip a step without making the host wait for a GPU. Over a
schedule, `progress` goes from 0 to 1.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sf_core.config.sections import OptimizerConfig
from sf_core.models.ranks import ALONE, Ranks

Section = TypeVar("Section")

LAMB_WEIGHT_DECAY = 1e-4
LEAST_TRUST = 0.01
LARGEST_NORM = 10.0  # A larger tensor takes no larger steps.

ADAPTATION_FACTOR = 1.5


class TensorConfig(Generic[Section]):
    """Holds `section`, a copy of a section of the config in which each float is a scalar tensor on `device`."""

    def __init__(self, section: Any, device: torch.device) -> None:
        self._values = {
            each.name: getattr(section, each.name) for each in dataclasses.fields(section) if each.type is float
        }
        self._tensor = torch.zeros(len(self._values), device=device)
        self.section: Section = copy.copy(section)
        vars(self.section).update(zip(self._values, self._tensor.unbind(), strict=True))
        self._upload()

    def update(self, values: Mapping[str, object]) -> None:
        """Set the floats that are among `values`, in place."""
        changed = {name: values[name] for name, old in self._values.items() if values.get(name, old) != old}
        if changed:
            self._values |= changed
            self._upload()

    def _upload(self) -> None:
        self._tensor.copy_(torch.tensor(list(self._values.values()), dtype=torch.float32), non_blocking=True)


class Adam:
    """The Adam optimiser. `step` also runs the backward pass, sums gradients over ranks and clips them.

    `lr` is a tensor, to be changed in place.
    """

    def __init__(self, parameters: Iterable[Tensor], config: OptimizerConfig) -> None:
        self.parameters = list(parameters)
        self._config = config
        self._device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.lr = torch.full((), config.learning_rate, dtype=torch.float64, device=self._device)
        self.settings = TensorConfig[OptimizerConfig](config, self._device)
        self._steps = torch.zeros(len(self.parameters), device=self._device)
        self._moments = {
            index: (torch.zeros_like(each), torch.zeros_like(each))
            for index, each in enumerate(self.parameters)
            if each.requires_grad
        }

    def configure(self, config: OptimizerConfig) -> None:
        """Take new settings, but for the learning rate."""
        self._config = config
        self.settings.update(vars(config))

    def step(
        self, loss: Tensor, ranks: Ranks = ALONE, held: Sequence[Tensor] = (), skip: Tensor | None = None
    ) -> Tensor:
        """Backpropagate `loss` and take one step, unless `skip`, or the loss or its gradient is not finite.

        Parameters that are `held`, or that the loss does not depend on, keep their moments too. Returns the gradient's
        unclipped norm.
        """
        gradients = self._gradients(loss, ranks, held)
        if not gradients:  # A custom model's value may have no weight of its own.
            return torch.zeros_like(loss)
        with torch.no_grad():
            ranks.add_up([*gradients.values(), total := loss.clone()])
            norm = torch.stack([torch.linalg.vector_norm(each) for each in gradients.values()]).norm()
            limit: Any = self.settings.section.max_grad_norm
            is_taken = (norm + total).isfinite()
            is_taken = is_taken if skip is None else is_taken.logical_and(~skip)
            clipping = torch.where(limit > 0, limit / (norm + 1e-6), 1.0).clamp(max=1.0)
            self._update(gradients, torch.where(is_taken, clipping, 0.0), is_taken.float())
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return the state in the format of `torch.optim.Adam`, which leaves out parameters that have taken no step."""
        config = self._config
        group = {
            "lr": float(self.lr),
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_eps,
            "weight_decay": 0,
            "amsgrad": False,
            "params": list(range(len(self.parameters))),
        }
        steps = self._steps.tolist()
        return {
            "state": {index: self._state_of(index) for index in self._moments if steps[index]},
            "param_groups": [group],
        }

    def load_moments(self, state: dict[int, dict[str, Any]]) -> None:
        """Load the moments and step counts from the "state" entry of a state dict."""
        for index, saved in state.items():
            if self.parameters[index].requires_grad:
                for name, tensor in self._state_of(index).items():
                    tensor.copy_(torch.as_tensor(saved[name]).reshape(tensor.shape))

    def _state_of(self, index: int) -> dict[str, Tensor]:
        mean, square = self._moments[index]
        return {"step": self._steps[index], "exp_avg": mean, "exp_avg_sq": square}

    def _gradients(self, loss: Tensor, ranks: Ranks, held: Sequence[Tensor]) -> dict[int, Tensor]:
        """Return the gradients by their parameters' indices."""
        indices = [index for index in self._moments if not any(self.parameters[index] is each for each in held)]
        trained = [self.parameters[index] for index in indices]
        found = torch.autograd.grad(loss, trained, allow_unused=True) if trained and loss.requires_grad else ()
        if ranks.size > 1:  # Ranks add up the same tensors in place, even if one of them has no use for a parameter.
            pairs = zip(trained, found, strict=True)
            found = tuple(torch.zeros_like(each) if gradient is None else gradient.clone() for each, gradient in pairs)
        return {index: gradient for index, gradient in zip(indices, found, strict=False) if gradient is not None}

    def _update(self, gradients: dict[int, Tensor], scale: Tensor, taken: Tensor) -> None:
        """Update the moments and the parameters. A step that is not `taken` is weighted by zero throughout."""
        config = self.settings.section
        self._steps += taken * _indicator(tuple(gradients), len(self._steps), self._device)
        steps = self._steps.clamp(min=1)
        lr = taken * self.lr.float()
        mean_rate = taken * (1 - config.adam_beta1)
        square_rate = taken * (1 - config.adam_beta2)
        # Both bias corrections are folded into these scalars, which spares passes over the tensors.
        root = (1 - config.adam_beta2**steps).sqrt()
        gains = (root / (1 - config.adam_beta1**steps)).unbind()
        epsilons = (config.adam_eps * root).unbind()
        for index, gradient in gradients.items():
            mean, square = self._moments[index]
            scratch = (gradient * scale).nan_to_num_(0.0, 0.0, 0.0)
            mean.lerp_(scratch, mean_rate)
            square.lerp_(scratch.square_(), square_rate)
            self._move(self.parameters[index], mean / square.sqrt().add_(epsilons[index]), gains[index], lr)

    def _move(self, weights: Tensor, direction: Tensor, gain: Tensor, lr: Tensor) -> None:
        """Move `weights` against Adam's direction, which is `gain` times `direction`."""
        weights.addcmul_(direction, gain * lr, value=-1)


class Lamb(Adam):
    """The LAMB optimiser: Adam's direction, with each tensor's step sized by that tensor's norm."""

    def _move(self, weights: Tensor, direction: Tensor, gain: Tensor, lr: Tensor) -> None:
        direction = gain * direction + LAMB_WEIGHT_DECAY * weights
        size = weights.norm().clamp(max=LARGEST_NORM)
        length = direction.norm()
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0).clamp(min=LEAST_TRUST)
        super()._move(weights, direction, trust, lr)


@functools.cache
def _indicator(indices: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    return torch.tensor([float(index in indices) for index in range(size)]).to(device, non_blocking=True)


def scheduled_lr(schedule: str, base_lr: float, progress: float) -> float:
    return faded(base_lr, progress) if schedule == "linear_decay" else base_lr


def faded(value: float, progress: float) -> float:
    """Decay `value` linearly to zero."""
    return value * max(0.0, 1 - progress)


def scheduled_discount(first: float, last: float | None, progress: float) -> float:
    """Move the discount from `first` to `last`, linearly in the horizon 1 / (1 - discount).

    A short horizon learns sooner, and a long one learns more in the end.
    """
    if last is None:
        return first
    share = min(1.0, progress)
    return 1 - 1 / ((1 - share) / (1 - first) + share / (1 - last))


def kl_adapted_lr(lr: Tensor, divergence: Tensor, threshold: float, lowest: float, highest: float) -> Tensor:
    """Lower the learning rate if the KL divergence is over twice `threshold`, and raise it if under half.

    It uses only tensor operations, so the host does not wait for the GPU.
    """
    direction = (divergence < threshold / 2).float() - (divergence > 2 * threshold).float()
    return (lr * ADAPTATION_FACTOR**direction).clamp(lowest, highest)
