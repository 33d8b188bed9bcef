"""The distribution over a row of actions. Leading axes are free; the last holds the row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class ActionDistribution:
    """Independent categorical choices. torch.distributions is avoided: its checks make a GPU wait for the host."""

    def __init__(self, logits: Tensor, choices: Sequence[int]) -> None:
        self.logits = logits
        self._log_probs = [part.log_softmax(-1) for part in logits.split(list(choices), -1)]

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        # The largest probability over exponential noise is an exact categorical draw.
        draws = [part - torch.empty_like(part).exponential_(generator=generator).log_() for part in self._log_probs]
        return torch.stack([draw.argmax(-1) for draw in draws], -1).float()

    def mode(self) -> Tensor:
        return torch.stack([part.argmax(-1) for part in self._log_probs], -1).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        chosen = actions.long().split(1, -1)
        return torch.cat([part.gather(-1, index) for part, index in zip(self._log_probs, chosen, strict=True)], -1).sum(
            -1
        )

    def entropy(self) -> Tensor:
        log_probs = torch.cat(self._log_probs, -1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def symmetric_kl_from_uniform(self) -> Tensor:
        """Half of KL(p || uniform) + KL(uniform || p). Unlike entropy, it pushes harder as an action dies out."""
        terms = [(part.exp() - 1 / part.shape[-1]) * (part + math.log(part.shape[-1])) for part in self._log_probs]
        return torch.cat(terms, -1).sum(-1) / 2
