"""Adam with gradient clipping, on PyTorch's own kernels.

`torch.optim.Adam` itself would import the compiler stack, which takes over a second, and adds overhead to each step.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from sf_core.algo.ranks import ALONE, Ranks
from sf_core.config.sections import OptimizerConfig


class Adam:
    """The Adam optimiser. `step` also runs the backward pass, sums gradients over ranks and clips them."""

    def __init__(self, parameters: Iterable[Tensor], config: OptimizerConfig) -> None:
        self.lr: float | Tensor = config.learning_rate
        self.parameters, self.config = list(parameters), config
        self._state: dict[int, dict[str, Tensor]] = {}

    def step(self, loss: Tensor, ranks: Ranks = ALONE) -> Tensor:
        """Backpropagate `loss` and take one step, unless it or its gradient is not finite.

        Returns the unclipped norm.
        """
        for parameter in self.parameters:
            # Ranks must add up the same tensors, even if one of them has no use for a parameter.
            parameter.grad = torch.zeros_like(parameter) if ranks.size > 1 and parameter.requires_grad else None
        loss.backward()
        gradients = {index: each.grad for index, each in enumerate(self.parameters) if each.grad is not None}
        with torch.no_grad():
            ranks.add_up([*gradients.values(), total := loss.clone()])
            return self._step(gradients, total)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in the format of `torch.optim.Adam`."""
        config = self.config
        group = {
            "lr": float(self.lr),
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_eps,
            "weight_decay": 0,
            "amsgrad": False,
            "params": list(range(len(self.parameters))),
        }
        return {"state": self._state, "param_groups": [group]}

    def load_moments(self, state: dict[int, dict[str, Any]]) -> None:
        """Load the moments and step counts from the "state" entry of a state dict."""
        for index, saved in state.items():
            for name, tensor in self.state_of(index).items():
                tensor.copy_(torch.as_tensor(saved[name]).reshape(tensor.shape))

    def state_of(self, index: int) -> dict[str, Tensor]:
        """Return the step count and the moments of the parameter at `index`, which start at zero."""
        if index not in self._state:
            # The fused kernel walks memory in order, so a moment is laid out as its parameter is.
            parameter = self.parameters[index]
            step = torch.zeros((), device=parameter.device)
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._state[index] = {"step": step, **moments}
        return self._state[index]

    def _step(self, by_index: dict[int, Tensor], loss: Tensor) -> Tensor:
        config, gradients = self.config, list(by_index.values())
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if config.max_grad_norm:
            torch._foreach_mul_(gradients, (config.max_grad_norm / (norm + 1e-6)).clamp_(max=1.0))
        self._update_parameters(by_index, ~(norm + loss).isfinite())
        return norm

    def _update_parameters(self, by_index: dict[int, Tensor], non_finite: Tensor) -> None:
        """Update the parameters, unless `non_finite`. Only the fused kernel can skip a step without a host sync."""
        config, gradients = self.config, list(by_index.values())
        states = [self.state_of(index) for index in by_index]
        means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        adam(
            [self.parameters[index] for index in by_index],
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            found_inf=non_finite.float(),
            amsgrad=False,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            lr=self.lr,
            weight_decay=0,
            eps=config.adam_eps,
            maximize=False,
        )
