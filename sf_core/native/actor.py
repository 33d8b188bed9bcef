"""Choosing actions in C."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from sf_core.native.library import load_functions
from sf_core.native.network import NativeNetwork
from sf_core.native.structs import pointer_to
from sf_core.sampling.inference import Actor
from sf_core.sampling.rollout import Position


class NativeActor(Actor):
    """An `Actor` that reads and writes the rollout buffers from C, in one call for each position."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._random = ctypes.c_uint64()
        super().__init__(*arguments, **keywords)
        network, buffers, kind = NativeNetwork(self.model), self._buffers, self._kind
        self._network, self._act = network.struct, load_functions().act
        self._rows_of = functools.cache(lambda buffer: network.trajectories(buffers.seen_by(kind, buffer)))

    def seed(self, seed: int) -> None:
        self._random.value = seed

    def act(self, positions: Sequence[Position]) -> None:
        buffers = self._buffers
        for buffer, step in positions:
            if not 0 <= step < buffers.rollout:
                raise IndexError(f"A rollout of {buffers.rollout} steps has no step {step}.")
            own = buffers.decisions_of(self._player, buffer, step)
            chosen = None if isinstance(own, slice) else pointer_to(own, (buffers.width,), bool)
            self._act(self._network, self._rows_of(buffer), step, chosen, self.version, self._random)
            if self._noise.is_on(self.version):
                self._noise.apply(buffers.seen_by(self._kind, buffer), step, own, self.version)
