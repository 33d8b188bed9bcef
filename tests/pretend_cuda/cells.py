"""Stand-ins for the fused cells, which only CUDA has. PyTorch's own derivatives call the backward ones."""

import torch

aten = torch.ops.aten


def check(gates, input_gates, hidden_gates, state):
    assert input_gates.shape == hidden_gates.shape == (len(state), gates * state.shape[1]) and state.dim() == 2
    assert input_gates.dtype is hidden_gates.dtype is state.dtype is torch.float32


def gru(input_gates, hidden_gates, state):
    check(3, input_gates, hidden_gates, state)
    reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, 1)
    remembered = hidden_gates.chunk(3, 1)[2]
    candidate = (input_gates.chunk(3, 1)[2] + reset * remembered).tanh()
    return update * state + (1 - update) * candidate, torch.cat([reset, update, candidate, state, remembered], 1)


def gru_backward(gradient, saved, has_bias):
    reset, update, candidate, state, remembered = saved.chunk(5, 1)
    inner = gradient * (1 - update) * (1 - candidate**2)
    switches = [inner * remembered * reset * (1 - reset), gradient * (state - candidate) * update * (1 - update)]
    return torch.cat([*switches, inner], 1), torch.cat([*switches, inner * reset], 1), gradient * update, None, None


def lstm(input_gates, hidden_gates, memory):
    check(4, input_gates, hidden_gates, memory)
    write, forget, _, read = (input_gates + hidden_gates).sigmoid().chunk(4, 1)
    candidate = (input_gates + hidden_gates).chunk(4, 1)[2].tanh()
    memory = forget * memory + write * candidate
    return read * memory.tanh(), memory, torch.cat([write, forget, candidate, read], 1)


def lstm_backward(of_hidden, of_memory, before, after, saved, has_bias):
    write, forget, candidate, read = saved.chunk(4, 1)
    of_hidden, of_memory = (0 if each is None else each for each in (of_hidden, of_memory))
    total = of_memory + of_hidden * read * (1 - after.tanh() ** 2)
    gates = [
        total * candidate * write * (1 - write),
        total * before * forget * (1 - forget),
        total * write * (1 - candidate**2),
        of_hidden * after.tanh() * read * (1 - read),
    ]
    return torch.cat(gates, 1), total * forget, None


FUSED_CELLS = {
    aten._thnn_fused_gru_cell.default: gru,
    aten._thnn_fused_gru_cell_backward.default: gru_backward,
    aten._thnn_fused_lstm_cell.default: lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_backward,
}
