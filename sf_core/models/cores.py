"""Cores: the part of the model that remembers, between the encoder and the decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from sf_core.compiling.tracing import scan
from sf_core.models.layers import Linear, concatenate
from sf_core.models.products import linear

HEADS = 4
MASKED_SCORE = -1e9


class Core(nn.Module):
    """The base class of cores. By itself it is the identity, for a model without an RNN."""

    def __init__(self, out_size: int, state_size: int = 0) -> None:
        super().__init__()
        self.out_size = out_size
        self.state_size = state_size

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Map `inputs`, [T, N, features], and `state`, [N, state_size], to outputs, [T, N, out_size], and the last
        state.

        Where `episode_starts`, [T, N], is true, the state is zeroed, which also stops the gradient.
        """
        return inputs, state


class _BiasOfEachStep(torch.autograd.Function):
    """Computes the recurrent weight's gradient for all time steps in one matrix product.

    It gives each step its own view of the bias, whose gradient equals that of the step's product. The caller appends
    to `hiddens` the hidden states that the weight multiplied, [T, N, size].
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, hiddens: list[Tensor], like: Tensor) -> Tensor:
        ctx.hiddens = hiddens
        return bias.to(like.dtype).expand_as(like)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, each_step: Tensor) -> tuple[Tensor | None, ...]:
        gradients = each_step.flatten(0, 1)
        return linear(gradients.T, ctx.hiddens[0].flatten(0, 1).T), gradients.sum(0), None, None


class RecurrentCore(Core):
    """One GRU or LSTM layer. It has torch's parameters but its own loop, since torch's cannot reset mid-sequence.

    On CUDA, a step's elementwise work is one of PyTorch's fused kernels, unless `fused` is false.
    """

    fused = True

    def __init__(self, in_size: int, size: int, state_size: int, gates: int) -> None:
        super().__init__(size, state_size)
        bound = size**-0.5
        self.weight_ih = nn.Parameter(torch.empty(gates * size, in_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(gates * size, size).uniform_(-bound, bound))
        self.bias_ih = nn.Parameter(torch.empty(gates * size).uniform_(-bound, bound))
        self.bias_hh = nn.Parameter(torch.empty(gates * size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        # One large product for all steps. Gates and state stay float32 whatever the products' precision.
        input_gates = linear(inputs, self.weight_ih, self.bias_ih)
        weight = self.weight_hh.to(input_gates.dtype)
        biases = self.bias_hh.expand(len(inputs), -1)
        hiddens: list[Tensor] = []
        if torch.is_grad_enabled():
            biases = _BiasOfEachStep.apply(self.weight_hh, self.bias_hh, hiddens, input_gates.detach())
            weight = weight.detach()
        continues = (~episode_starts).unsqueeze(-1).float()
        cell = self.fused_cell if self.fused and inputs.is_cuda else self.cell

        def step(state: Tensor, gates: Tensor, bias: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
            state = state * keep
            hidden = self.hidden(state).to(weight.dtype)
            output, state = cell(_dense_float(gates), _dense_float(linear(hidden, weight, bias)), state)
            return state, output, hidden.detach()

        state, outputs, multiplied = scan(step, state, input_gates, biases, continues)
        hiddens.append(multiplied)
        return outputs, state

    def hidden(self, state: Tensor) -> Tensor:
        """Return the part of the state that the recurrent weight multiplies."""
        return state

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Compute one step's output and next state from the input's and the state's gate pre-activations, [N, ...]."""
        raise NotImplementedError

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `cell` in one CUDA kernel.

        The public `torch.gru_cell` would repeat the input's product every step.
        """
        raise NotImplementedError


def _in_float32() -> torch.autocast:
    """Turn off autocast, which would round a fused cell's state to bfloat16."""
    return torch.autocast("cuda", enabled=False)


def _dense_float(gates: Tensor) -> Tensor:
    return gates.to(torch.float32, memory_format=torch.contiguous_format)


class GruCore(RecurrentCore):
    """A GRU layer."""

    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=size, gates=3)

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [2 * self.out_size, self.out_size]
        input_switches, input_candidate = input_gates.split_with_sizes(sizes, -1)
        state_switches, state_candidate = state_gates.split_with_sizes(sizes, -1)
        reset, update = (input_switches + state_switches).sigmoid().chunk(2, -1)
        state = torch.lerp(torch.addcmul(input_candidate, reset, state_candidate).tanh(), state, update)
        return state, state

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with _in_float32():
            state, _ = torch.ops.aten._thnn_fused_gru_cell.default(input_gates, state_gates, state)
        return state, state


class LstmCore(RecurrentCore):
    """An LSTM layer. Its state is the hidden vector followed by the cell vector."""

    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=2 * size, gates=4)

    def hidden(self, state: Tensor) -> Tensor:
        return state[:, : self.out_size]

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        write, forget, candidate, read = (input_gates + state_gates).chunk(4, -1)
        memory = forget.sigmoid() * state[:, self.out_size :] + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * memory.tanh()
        return hidden, torch.cat([hidden, memory], -1)

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memory = state[:, self.out_size :]
        with _in_float32():
            hidden, memory, _ = torch.ops.aten._thnn_fused_lstm_cell.default(input_gates, state_gates, memory)
        return hidden, torch.cat([hidden, memory], -1)


class StackedCore(Core):
    """A stack of cores of one kind. Its state is their states, concatenated in order."""

    def __init__(self, layers: list[Core]) -> None:
        super().__init__(layers[-1].out_size, sum(layer.state_size for layer in layers))
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for layer, layer_state in zip(self.layers, state.chunk(len(self.layers), -1), strict=True):
            inputs, layer_state = layer(inputs, layer_state, episode_starts)
            states.append(layer_state)
        return inputs, concatenate(states, -1)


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
        steps = len(inputs)
        size = self.out_size
        stored, is_filled = state.unflatten(1, (self.window - 1, size + 1)).split([size, 1], -1)
        embedded = functional.layer_norm(self.embedding(inputs.transpose(0, 1)).float(), (size,))
        # A sequence gets a spare key, always masked, since window + T keys usually fill whole vectors of the CPU.
        spare = int(steps > 1)
        kept = slice(steps, steps + self.window - 1)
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
