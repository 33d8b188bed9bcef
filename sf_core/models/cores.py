"""Cores: what carries memory between steps. Sequences are time x batch x features."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sf_core.config.sections import ModelConfig
from sf_core.models.kernels import activate
from sf_core.models.layers import concatenate, linear


class Core(nn.Module):
    """The core of a model without memory, and the interface of those with one."""

    def __init__(self, out_size: int, state_size: int = 0) -> None:
        super().__init__()
        self.out_size, self.state_size = out_size, state_size

    def forward(self, inputs: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs at every step, and the state after the last. Memory and gradient both stop at an episode's start."""
        return inputs, state


class _BiasOfEachStep(torch.autograd.Function):
    """A step's bias gets the gradient of that step's product, so one large product gives the weight's for all steps.

    `hiddens` is filled, as the steps are taken, with what the weight multiplied.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, hiddens: list[Tensor], like: Tensor) -> tuple[Tensor, ...]:
        ctx.hiddens = hiddens
        return bias.to(like.dtype).expand_as(like).unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *each_step: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.cat(each_step)
        return gradients.T @ torch.cat(ctx.hiddens), gradients.sum(0), None, None


class RecurrentCore(Core):
    """The parameters are those of torch's GRU or LSTM; the loop is ours, since theirs cannot reset mid-sequence.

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
        weight = self.weight_hh.detach().to(input_gates.dtype)
        biases = [self.bias_hh] * len(inputs)
        hiddens: list[Tensor] = []
        if torch.is_grad_enabled():
            biases = _BiasOfEachStep.apply(self.weight_hh, self.bias_hh, hiddens, input_gates.detach())
        continues = (~episode_starts).unsqueeze(-1).float()
        cell = self.fused_cell if self.fused and inputs.is_cuda else self.cell
        outputs = []
        for gates, bias, keep in zip(input_gates.unbind(), biases, continues.unbind(), strict=True):
            state = state * keep
            hidden = self.hidden(state).to(weight.dtype)
            hiddens.append(hidden.detach())
            output, state = cell(_dense_float(gates), _dense_float(linear(hidden, weight, bias)), state)
            outputs.append(output)
        return torch.stack(outputs) if len(outputs) > 1 else output[None], state

    def hidden(self, state: Tensor) -> Tensor:
        return state

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the next state, batch x size, from the gates' two products with their biases."""
        raise NotImplementedError

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The same in one kernel. The public `torch.gru_cell` would repeat the input's product at every step."""
        raise NotImplementedError


def _in_float32() -> torch.autocast:
    """Autocast would round a fused cell's state to bfloat16."""
    return torch.autocast("cuda", enabled=False)


def _dense_float(gates: Tensor) -> Tensor:
    return gates.to(torch.float32, memory_format=torch.contiguous_format)


class GruCore(RecurrentCore):
    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=size, gates=3)

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [2 * self.out_size, self.out_size]
        input_switches, input_candidate = input_gates.split_with_sizes(sizes, -1)
        state_switches, state_candidate = state_gates.split_with_sizes(sizes, -1)
        reset, update = (input_switches + state_switches).sigmoid().chunk(2, -1)
        state = torch.lerp(activate("tanh", torch.addcmul(input_candidate, reset, state_candidate)), state, update)
        return state, state

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with _in_float32():
            state, _ = torch.ops.aten._thnn_fused_gru_cell.default(input_gates, state_gates, state)
        return state, state


class LstmCore(RecurrentCore):
    """The state is the hidden vector, then the cell vector."""

    def __init__(self, in_size: int, size: int) -> None:
        super().__init__(in_size, size, state_size=2 * size, gates=4)

    def hidden(self, state: Tensor) -> Tensor:
        return state[:, : self.out_size]

    def cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        write, forget, candidate, read = (input_gates + state_gates).chunk(4, -1)
        memory = forget.sigmoid() * state[:, self.out_size :] + write.sigmoid() * activate("tanh", candidate)
        hidden = read.sigmoid() * activate("tanh", memory)
        return hidden, torch.cat([hidden, memory], -1)

    def fused_cell(self, input_gates: Tensor, state_gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memory = state[:, self.out_size :]
        with _in_float32():
            hidden, memory, _ = torch.ops.aten._thnn_fused_lstm_cell.default(input_gates, state_gates, memory)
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
        return inputs, concatenate(states, -1)


def build_core(in_size: int, config: ModelConfig) -> Core:
    if not config.use_rnn:
        return Core(in_size)
    kind = {"gru": GruCore, "lstm": LstmCore}[config.rnn_type]
    sizes = [in_size] + [config.rnn_size] * (config.rnn_num_layers - 1)
    return StackedCore([kind(size, config.rnn_size) for size in sizes])
