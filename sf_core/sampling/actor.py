"""Batched inference: choosing actions for any number of waiting env groups in one forward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sf_core.compiling.compiler import EAGER, Compiler
from sf_core.envs.arrays import Array
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import staging_buffer, wait_for
from sf_core.models.products import keep_packed
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import RolloutBuffers

Numbered = list[tuple[int, Array]]


class Pass(NamedTuple):
    """A forward pass, and the arrays that it reads and writes, which are of the rollout buffers' kind."""

    run: Callable[[], object]
    inputs: list[Array]
    outputs: list[Array]


class Actor:
    """Runs one player's model on the observations in the rollout buffers, and writes its actions back.

    A compiled pass has a fixed number of rows. On a CPU that is one env group's, and on a GPU a power of two.
    """

    def __init__(
        self,
        model: ActorCritic,
        buffers: RolloutBuffers,
        device: torch.device,
        player: int = 0,
        kind: int = 0,
        compiler: Compiler = EAGER,
    ) -> None:
        self.model = model.to(device).for_acting()
        if compiler.is_eager:  # A recorded pass would go on using the first copies.
            keep_packed(self.model.parameters())
        self.version = -1  # This counts the optimiser steps that produced the model's weights.
        self._buffers = buffers
        self._device = device
        self._player = player
        self._kind = kind
        self._compiler = compiler
        self._arrays_of = functools.cache(self._list_arrays)
        self._staging_of = functools.cache(self._make_staging)
        self._pass_of = functools.cache(self._make_pass)
        self._takes_one_group = device.type == "cpu" and not compiler.is_eager
        if self._takes_one_group:
            self._pass_of(buffers.width)

    def act(self, positions: Sequence[Position]) -> None:
        """Choose this player's actions at each position, and store them with the values and next RNN states."""
        buffers = self._buffers
        waiting = []
        end = 0
        if self._takes_one_group and len(positions) > 1:
            for position in positions:
                self.act([position])
            return
        for buffer, step in positions:
            decisions: Any = buffers.decisions_of(self._player, buffer, step) if buffers.mixed else None
            start = end
            end = end + (buffers.width if decisions is None else int(np.count_nonzero(decisions)))
            waiting.append(
                (self._arrays_of(buffer), step if decisions is None else (step, decisions), slice(start, end))
            )

        rows = buffers.width if self._takes_one_group else end if self._compiler.is_eager else power_of_two(end)
        run, staged_inputs, staged_outputs = self._pass_of(rows)
        for (inputs, _, _), samples, place in waiting:
            for index, array in inputs:
                staged_inputs[index][place] = array[samples]
        run()
        for (_, outputs, versions), samples, place in waiting:
            for index, array in outputs:
                array[samples] = staged_outputs[index][place]
            versions[samples] = self.version

    def _all_arrays(self, buffer: int) -> tuple[list[Array], list[Array]]:
        """List a buffer's arrays for a pass's inputs and for its outputs. Each is indexed by the step."""
        rows = self._buffers.seen_by(self._kind, buffer)
        values = rows.values[..., None][..., : int(self._buffers.has_values)]
        inputs = [*rows.obs.values(), rows.states, rows.episode_starts, self._buffers.noise(buffer)]
        return inputs, [rows.actions, rows.action_parameters, values, rows.states[1:]]

    def _list_arrays(self, buffer: int) -> tuple[Numbered, Numbered, Array]:
        """Number the inputs and outputs that are not empty, and add the versions."""
        both = self._all_arrays(buffer)
        inputs, outputs = ([pair for pair in enumerate(arrays) if 0 not in pair[1].shape] for arrays in both)
        return inputs, outputs, self._buffers[buffer].policy_versions

    def _make_staging(self, rows: int) -> tuple[list[Tensor], Tensor]:
        inputs, outputs = self._all_arrays(0)
        joined = staging_buffer((rows, sum(each.shape[2] for each in outputs)), outputs[0], self._device)
        return [staging_buffer((rows, *each.shape[2:]), each, self._device) for each in inputs], joined

    def _make_pass(self, rows: int) -> Pass:
        # An eager pass can have any size, so passes of similar sizes share their memory.
        inputs, output = self._staging_of(power_of_two(rows) if self._compiler.is_eager else rows)
        inputs = [each[:rows] for each in inputs]
        output = output[:rows]
        on_cpu = self._device.type == "cpu"
        decide = self._decide if on_cpu else self._compiler(self._decide)

        def run() -> None:
            output.copy_(decide(*(each.to(self._device, non_blocking=True) for each in inputs)), non_blocking=True)
            if output.is_cpu:
                wait_for(self._device)

        outputs = output.split([each.shape[2] for each in self._all_arrays(0)[1]], 1)
        arrays = ([each if self._buffers.device else each.numpy() for each in tensors] for tensors in (inputs, outputs))
        return Pass(self._compiler.bind(run) if on_cpu else run, *arrays)  # A CPU has no transfer to leave out.

    @torch.no_grad()
    def _decide(self, *inputs: Tensor) -> Tensor:
        """Return the outputs side by side, so that they take one copy."""
        *obs, states, starts, noise = inputs
        by_key = dict(zip(self._buffers.seen_by(self._kind, 0).obs, obs, strict=True))
        actions, parameters, values, states, _ = self.model.act(by_key, states, starts, noise)
        if self._buffers.has_values:
            return torch.cat([actions, parameters, values[:, None], states], 1)
        return torch.cat([actions, parameters, states], 1)


def power_of_two(rows: int) -> int:
    """Round up to a power of two."""
    return 1 << (int(rows) - 1).bit_length()
