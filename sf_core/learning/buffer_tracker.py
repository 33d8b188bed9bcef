"""The learner's account of the slots that it has lent to the samplers."""

import math
import random

from sf_core.errors import RunError
from sf_core.sampling.rollout_buffers import RolloutBuffers


class BufferTracker:
    """With `in_order`, slots are learned from in the order that they were lent, whenever each comes back."""

    def __init__(self, buffers: RolloutBuffers, in_order: bool, seed: int, policy: int = 0) -> None:
        self.buffers, self.in_order, self._policy = buffers, in_order, policy
        self._is_back: dict[int, bool] = {}  # oldest loan first
        self._seeds = random.Random(seed)

    def first_order(self) -> list[int]:
        """Every slot, with the groups taking turns."""
        return sorted(range(len(self.buffers)), key=lambda buffer: buffer % self.buffers.per_group)

    def versions_in_use(self, trajectories_per_batch: int) -> int:
        """The most versions of the weights that loans can be waiting for at once."""
        if self.buffers.mixed:  # any slot may complete a batch
            return len(self.buffers)
        return min(len(self.buffers), math.ceil(len(self.buffers) * self.buffers.width / trajectories_per_batch) + 1)

    def release(self, buffer: int, version: int) -> None:
        self.buffers.set_version_and_seed(buffer, self._policy, version, self._seeds.getrandbits(31))
        self._is_back[buffer] = False

    def outstanding(self) -> list[int]:
        return [buffer for buffer, is_back in self._is_back.items() if not is_back]

    def receive(self, buffer: int) -> list[int]:
        """The slots that can be learned from now."""
        played = self.buffers[buffer].policy_versions[self.buffers.decisions_of(self._policy, buffer, slice(None))]
        published = self.buffers.version_of(buffer, self._policy)
        if (oldest := played.min(initial=published)) < published:
            raise RunError(
                f"New weights are not reaching the actors: they played version {oldest} after version {published} "
                "was published. Memory is not being shared between processes; --serial_mode=True does without."
            )
        self._is_back[buffer] = True
        ready = []
        while self._is_back.get(first := next(iter(self._is_back), buffer) if self.in_order else buffer):
            del self._is_back[first]
            ready.append(first)
        return ready
