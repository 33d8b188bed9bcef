"""The attention core, against attention that is written out for one step at a time."""

import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from sf_core.models.cores import HEADS, AttentionCore


def plain_outputs(core, inputs, starts):
    """For one env, with a list as its memory."""
    memory, outputs = [], []
    for features, starts_here in zip(inputs, starts, strict=True):
        embedded = functional.layer_norm(core.embedding(features), (core.out_size,))
        memory = [*([] if starts_here else memory), embedded][-core.window :]
        keys, recalled = torch.stack(memory), []
        for head in core.queries(embedded).chunk(HEADS):
            query, by_position = head[: core.out_size], head[-len(memory) :]
            recalled.append((keys @ query / core.out_size**0.5 + by_position).softmax(0) @ keys)
        outputs.append(core.mixing(torch.cat([embedded, *recalled])).relu())
    return torch.stack(outputs)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_are_the_same_however_time_is_cut_into_sequences(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    core = AttentionCore(5, rng.choice([3, 8]), rng.choice([2, 3, 7]))
    inputs, starts = torch.randn(24, 3, 5), torch.rand(24, 3) < rng.choice([0, 0.1, 0.5])
    expected = torch.stack([plain_outputs(core, inputs[:, env], starts[:, env]) for env in range(3)], 1)
    for length in (1, rng.randint(2, 11), 24):
        state, outputs = torch.zeros(3, core.state_size), []
        for own, own_starts in zip(inputs.split(length), starts.split(length), strict=True):
            output, state = core(own, state, own_starts)
            outputs.append(output)
        assert_close(torch.cat(outputs), expected, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(each.square().sum(), list(core.parameters())) for each in (output, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_step_depends_on_its_window_and_on_nothing_earlier_or_later():
    torch.manual_seed(0)
    core, inputs = AttentionCore(5, 16, window=3), torch.randn(8, 1, 5, requires_grad=True)
    outputs, _ = core(inputs, torch.zeros(1, core.state_size), torch.arange(8)[:, None] == 5)

    def sources(step):
        (gradient,) = torch.autograd.grad(outputs[step].sum(), inputs, retain_graph=True)
        return gradient.flatten(1).any(1).nonzero().flatten().tolist()

    assert [sources(step) for step in (0, 4, 5, 6)] == [[0], [2, 3, 4], [5], [5, 6]]
