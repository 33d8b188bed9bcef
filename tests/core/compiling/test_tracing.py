"""Compiled functions that change tensors in place, loop and scan; what cannot be compiled; and the cache."""

import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sf_core.compiling import xla
from sf_core.compiling.compiler import EAGER
from sf_core.compiling.tracing import CompileError, loop, scan, trace
from sf_core.compiling.xla import Xla
from sf_core.errors import UsageError
from sf_core.models.custom import Custom


def test_a_function_changes_its_tensors_at_each_call_and_not_when_it_is_compiled():
    memory, count = torch.arange(7.0), torch.zeros((), dtype=torch.int64)
    table, unaligned = memory[1:].view(2, 3), torch.frombuffer(bytearray(12), dtype=torch.float32, offset=4)

    def function(added):
        column = table[:, 0]
        table.T.add_(added)
        count.add_(1)
        return {"column": column * 1, "other": unaligned + 1}

    compiled = Xla()(function)
    compiled.prepare(torch.zeros(2))
    assert memory.tolist() == list(range(7)) and count == 0
    assert compiled(torch.tensor([10.0, 20.0]))["column"].tolist() == [11, 24]
    memory[1], unaligned[0] = 0, 5
    result = compiled(torch.tensor([1.0, 1.0]))
    assert (result["column"].tolist(), result["other"].tolist()) == ([1, 25], [6, 1])
    assert memory.tolist() == [0, 1, 13, 14, 25, 26, 27] and count == 2


@pytest.mark.parametrize("compiler", [EAGER, Xla()], ids=["eager", "compiled"])
def test_nested_loops_carry_what_they_change(compiler):
    total = torch.ones(())

    def function(rows):
        count = torch.zeros(())

        def outer(row):
            (running,) = loop(lambda number: [total.add_(number).clone()], row)
            return [running, count.add_(1) * total]

        return *loop(outer, rows), count + total

    results = compiler(function)(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert [each.tolist() for each in results] == [[[2, 4], [7, 11]], [4, 22], 13] and total == 11


def test_a_scan_has_the_gradients_of_its_unrolled_loop():
    cell, inputs, state = (
        nn.GRUCell(3, 4),
        torch.randn(5, 2, 3, requires_grad=True),
        torch.randn(2, 4, requires_grad=True),
    )
    resets, weights = torch.rand(5, 2, 1) < 0.3, list(cell.parameters())

    def step(state, x, reset):
        state = cell(x, state.masked_fill(reset, 0.0))
        return state, state.sum(1)

    def function():
        last, outputs = scan(step, state, inputs, resets, weights=weights)
        return torch.autograd.grad(outputs.square().sum() + last.sum(), [inputs, state, *weights])

    assert_close(Xla().bind(function)(), function(), rtol=1e-4, atol=1e-5)
    assert trace(function).program.count('"addmm"') == 4  # the cell's two, forwards and again backwards


def view_from_outside(x):
    first = x[0]
    return loop(lambda item: [first * 2 + x.add_(item)], torch.ones(2))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "reads a tensor with numpy"),
        (lambda x: torch.tensor(x.tolist()), "reads a tensor with tolist"),
        (lambda x: x.view(torch.int32) + 1, "another dtype"),
        (lambda x: torch.add(x, 1, out=x), "does not know the operator aten.add"),
        (view_from_outside, "taken outside"),
        (lambda x: x + torch.rand_like(x), "does not know the operator aten.rand_like"),
        (lambda x: x[x > 0], "the compiler failed"),
    ],
)
def test_what_a_program_would_freeze_or_lacks_is_refused(function, reason):
    with pytest.raises(UsageError, match=reason):
        Xla()(function)(torch.ones(2))


def test_a_compiler_that_is_not_required_leaves_such_a_function_eager():
    compiled = Xla(is_required=False)(lambda x: x * x.sum().item())
    assert [compiled(torch.full((2,), number)).tolist() for number in (1.0, 2.0)] == [[2, 2], [8, 8]]


@pytest.mark.parametrize(
    "effect",
    [
        lambda module: setattr(module, "calls", module.calls + 1),
        lambda module: module.seen.append(1),
        lambda module: setattr(module, "mean", module.mean + 1),
        lambda module: random.random(),
    ],
)
def test_a_users_module_that_keeps_state_in_python_is_refused(effect):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, []
            self.register_buffer("mean", torch.zeros(1))

        def forward(self, x):
            effect(self)
            return x

    with pytest.raises(CompileError, match="Stateful changes its attributes, or draws numbers"):
        trace(lambda: Custom("encoder", Stateful)(torch.ones(1)))


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Path(tmp_path, "sample-forge", "compiled")


def test_the_cache_drops_what_was_used_longest_ago_and_ignores_damage(own_cache, monkeypatch):
    monkeypatch.setattr(xla, "MOST_BYTES", 2500)
    for age, key in enumerate("ab"):
        xla.store_cached(key, key.encode() * 1000)
        os.utime(own_cache / key, (age, age))
    assert xla.load_cached("a") == b"a" * 1000
    xla.store_cached("c", b"c" * 1000)
    assert sorted(path.name for path in own_cache.iterdir()) == ["a", "c"]
    (own_cache / "a").write_bytes((own_cache / "a").read_bytes()[:-1])
    assert xla.load_cached("a") is None and xla.load_cached("c")


def test_a_cache_that_others_can_write_is_done_without(own_cache):
    xla.store_cached("a", b"code")
    own_cache.chmod(0o777)
    assert xla.load_cached("a") is None
    assert Xla()(torch.neg)(torch.ones(1)).item() == -1 and [path.name for path in own_cache.iterdir()] == ["a"]
