"""The learner's record of the rollout buffers that it has released to the rollout workers."""

import math
import random

from sf_core.errors import RunError
from sf_core.sampling.rollout_buffers import RolloutBuffers


class BufferTracker:
    """Tracks which rollout buffers the rollout workers hold.

    With `in_order`, full buffers reach the learner in the order they were released, so that deterministic training does
    not depend on worker timing.
    """

    def __init__(self, buffers: RolloutBuffers, in_order: bool, seed: int, policy: int = 0) -> None:
        self.buffers, self.in_order, self._policy = buffers, in_order, policy
        self._received: dict[int, bool] = {}  # by buffer, in order of release
        self._seeds = random.Random(seed)

    def first_order(self) -> list[int]:
        """Return every buffer in the order of first release: every env group's first, then their second, and so on."""
        return sorted(range(len(self.buffers)), key=lambda buffer: buffer % self.buffers.per_group)

    def versions_in_use(self, trajectories_per_batch: int) -> int:
        """Return the most weight versions that released buffers can need at once."""
        if self.buffers.mixed:  # any buffer may complete a batch
            return len(self.buffers)
        return min(len(self.buffers), math.ceil(len(self.buffers) * self.buffers.width / trajectories_per_batch) + 1)

    def release(self, buffer: int, version: int) -> None:
        """Record that a buffer goes to its rollout worker, to be filled by weights no older than `version`."""
        self.buffers.set_version_and_seed(buffer, self._policy, version, self._seeds.getrandbits(31))
        self._received[buffer] = False

    def outstanding(self) -> list[int]:
        """Return the buffers that were released and have not come back."""
        return [buffer for buffer, received in self._received.items() if not received]

    def receive(self, buffer: int) -> list[int]:
        """Record that a buffer came back full, and return the buffers that can be learned from now."""
        played = self.buffers[buffer].policy_versions[self.buffers.decisions_of(self._policy, buffer, slice(None))]
        published = self.buffers.version_of(buffer, self._policy)
        if (oldest := played.min(initial=published)) < published:
            raise RunError(
                f"New weights are not reaching the actors: they played version {oldest} after version {published} "
                "was published. Memory is not being shared between processes; --serial_mode=True does without."
            )
        self._received[buffer] = True
        ready = []
        while self._received.get(first := next(iter(self._received), buffer) if self.in_order else buffer):
            del self._received[first]
            ready.append(first)
        return ready
