"""Cores: what carries memory between steps. Sequences are time x batch x features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sf_core.config.sections import ModelConfig


class Core(nn.Module):
    """The core of a model without memory, and the interface of those with one."""

    def __init__(self, out_size: int, state_size: int = 0) -> None:
        super().__init__()
        self.out_size, self.state_size = out_size, state_size

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs at every step, and the state after the last. Memory and gradient both stop at an episode's start."""
        return inputs, state


class RecurrentCore(Core):
    """The parameters are those of torch's GRU or LSTM; the loop is ours, since theirs cannot reset mid-sequence."""

    def __init__(self, in_size: int, size: int, state_size: int, gates: int) -> None:
        super().__init__(size, state_size)
        bound = size**-0.5
        self.weight_ih = nn.Parameter(torch.empty(gates * size, in_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(gates * size, size).uniform_(-bound, bound))
        self.bias_ih = nn.Parameter(torch.empty(gates * size).uniform_(-bound, bound))
        self.bias_hh = nn.Parameter(torch.empty(gates * size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        # One large product for all steps. Gates and state stay float32 whatever the products' precision.
        input_gates = linear(inputs, self.weight_ih, self.bias_ih).float()
        continues = (~episode_starts).unsqueeze(-1).float()
        outputs = []
        for gates, keep in zip(input_gates.unbind(), continues.unbind(), strict=True):
            output, state = self.cell(gates, state * keep)
            outputs.append(output)
        return torch.stack(outputs), state

    def cell(self, input_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class GruCore(RecurrentCore):
    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=size, gates=3)

    def cell(self, input_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [2 * self.out_size, self.out_size]
        input_switches, input_candidate = input_gates.split(sizes, -1)
        state_switches, state_candidate = linear(state, self.weight_hh, self.bias_hh).float().split(sizes, -1)
        reset, update = (input_switches + state_switches).sigmoid().chunk(2, -1)
        candidate = torch.addcmul(input_candidate, reset, state_candidate).tanh()
        state = torch.lerp(candidate, state, update)
        return state, state


class LstmCore(RecurrentCore):
    """The state is the hidden vector, then the cell vector."""

    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=2 * size, gates=4)

    def cell(self, input_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memory = state.chunk(2, -1)
        write, forget, candidate, read = (input_gates + linear(hidden, self.weight_hh, self.bias_hh)).chunk(4, -1)
        memory = forget.sigmoid() * memory + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * memory.tanh()
        return hidden, torch.cat([hidden, memory], -1)


class StackedCore(Core):
    """Each layer reads the outputs of the one before. The state is theirs, layer after layer."""

    def __init__(self, layers: list[RecurrentCore]) -> None:
        super().__init__(layers[-1].out_size, sum(layer.state_size for layer in layers))
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for layer, own in zip(self.layers, state.chunk(len(self.layers), -1), strict=True):
            inputs, own = layer(inputs, own, episode_starts)
            states.append(own)
        return inputs, torch.cat(states, -1)


def build_core(in_size: int, config: ModelConfig) -> Core:
    if not config.use_rnn:
        return Core(in_size)
    kind = {"gru": GruCore, "lstm": LstmCore}[config.rnn_type]
    sizes = [in_size] + [config.rnn_size] * (config.rnn_num_layers - 1)
    return StackedCore([kind(size, config.rnn_size) for size in sizes])
