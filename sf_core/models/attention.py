"""A core that attends to a window of past steps."""

import torch
from torch import Tensor
from torch.nn import functional

from sf_core.models.cores import Core
from sf_core.models.layers import Linear

HEADS = 4
MASKED_SCORE = -1e9


class AttentionCore(Core):
    """One layer of attention (Vaswani et al. 2017) from each step to the last `window` steps of its episode.

    The steps' embeddings are both keys and values, since the layers before and after can stand in for those two
    projections. Each head also scores how many steps back a key is, so no output depends on where a sequence begins.

    The state has a slot for each earlier step of the window, oldest first: its embedding, and then 1. An empty slot is
    all zeros, so a zeroed state is an empty memory.
    """

    def __init__(self, in_size: int, size: int, window: int) -> None:
        super().__init__(size, (window - 1) * (size + 1))
        self.window = window
        self.embedding = Linear(in_size, size)
        self.queries = Linear(size, HEADS * (size + window))
        self.mixing = Linear((1 + HEADS) * size, size)

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        steps, size = len(inputs), self.out_size
        stored, is_filled = state.unflatten(1, (self.window - 1, size + 1)).split([size, 1], -1)
        embedded = functional.layer_norm(self.embedding(inputs.transpose(0, 1)).float(), (size,))
        # A sequence gets a spare key, always masked, since window + T keys usually fill whole vectors of the CPU.
        spare, kept = int(steps > 1), slice(steps, steps + self.window - 1)
        memory = torch.cat([stored, embedded, embedded[:, :spare]], 1)  # [N, keys, size]

        # Episodes are numbered from the one that the state belongs to. An empty slot belongs to none.
        episodes = episode_starts.T.float().cumsum(1)
        of_keys = torch.cat([is_filled[..., 0] - 1, episodes, episodes[:, :spare]], 1)
        masks = (episodes[:, :, None, None] != of_keys[:, None, None]) * MASKED_SCORE

        queries, by_position = self.queries(embedded).unflatten(-1, (HEADS, -1)).split([size, self.window], -1)
        biases = (_over_keys(by_position) + masks).flatten(1, 2)  # [N, T * HEADS, keys]
        weights = torch.baddbmm(biases, queries.flatten(1, 2), memory.mT, alpha=size**-0.5).softmax(-1)
        recalled = (weights @ memory).unflatten(1, (steps, HEADS)).flatten(2)
        outputs = self.mixing(torch.cat([embedded, recalled], -1)).relu()

        is_kept = (of_keys[:, kept] == episodes[:, -1:]).float()[..., None]
        return outputs.transpose(0, 1), torch.cat([memory[:, kept] * is_kept, is_kept], -1).flatten(1)


def _over_keys(scores: Tensor) -> Tensor:
    """Spread scores [N, T, HEADS, window] over the window + T keys, so that step t's begin at key t. Mask the rest."""
    steps = scores.shape[1]
    if steps == 1:
        return scores
    # Rows that are read back one element shorter each begin one element later.
    padded = functional.pad(scores, (0, steps), value=MASKED_SCORE)
    shifted = padded.flatten(1)[:, :-steps].unflatten(1, (steps, -1))
    return functional.pad(shifted, (0, 1), value=MASKED_SCORE).view_as(padded)
