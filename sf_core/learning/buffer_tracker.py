"""The learner's account of the slots that it has lent to the samplers."""

import math
import random

from sf_core.errors import RunError
from sf_core.sampling.rollout_buffers import TrajectorySlots


class Loans:
    """With `in_order`, slots are learned from in the order that they were lent, whenever each comes back."""

    def __init__(self, slots: TrajectorySlots, in_order: bool, seed: int, policy: int = 0) -> None:
        self.slots, self.in_order, self._policy = slots, in_order, policy
        self._is_back: dict[int, bool] = {}  # oldest loan first
        self._seeds = random.Random(seed)

    def first_order(self) -> list[int]:
        """Every slot, with the groups taking turns."""
        return sorted(range(len(self.slots)), key=lambda slot: slot % self.slots.per_group)

    def versions_in_use(self, trajectories_per_batch: int) -> int:
        """The most versions of the weights that loans can be waiting for at once."""
        if self.slots.mixed:  # any slot may complete a batch
            return len(self.slots)
        return min(len(self.slots), math.ceil(len(self.slots) * self.slots.width / trajectories_per_batch) + 1)

    def lend(self, slot: int, version: int) -> None:
        self.slots.set_terms(slot, self._policy, version, self._seeds.getrandbits(31))
        self._is_back[slot] = False

    def outstanding(self) -> list[int]:
        return [slot for slot, is_back in self._is_back.items() if not is_back]

    def take_back(self, slot: int) -> list[int]:
        """The slots that can be learned from now."""
        played = self.slots[slot].policy_versions[self.slots.decisions_of(self._policy, slot, slice(None))]
        published = self.slots.version_of(slot, self._policy)
        if (oldest := played.min(initial=published)) < published:
            raise RunError(
                f"New weights are not reaching the actors: they played version {oldest} after version {published} "
                "was published. Memory is not being shared between processes; --serial_mode=True does without."
            )
        self._is_back[slot] = True
        ready = []
        while self._is_back.get(first := next(iter(self._is_back), slot) if self.in_order else slot):
            del self._is_back[first]
            ready.append(first)
        return ready
