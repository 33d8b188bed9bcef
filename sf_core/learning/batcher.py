"""Gathering full rollout buffers into training batches, and keeping track of those that are released."""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sf_core.envs.arrays import Array, library_of, to_numpy
from sf_core.errors import RunError
from sf_core.models.devices import staging_buffer, wait_for
from sf_core.sampling.rollout_buffers import RolloutBuffers, Trajectories, under_prefix

FINAL = "final_obs/"


@dataclass(frozen=True)
class Batch:
    """A training batch: trajectories, [T, N, ...], and the final observations, [K, ...], of their K truncations."""

    trajectories: Trajectories[Tensor]
    final_obs: dict[str, Tensor]
    final_steps: Tensor  # [K]: the time step of each final observation
    final_columns: Tensor  # [K]: the trajectory of each final observation
    uploaded: "Batch | None" = None  # This is a copy on the device, if one was made ahead.
    bonuses: Tensor | None = None  # [T, N]: intrinsic rewards, in the units of scaled ones

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`, reusing the uploaded copy if there is one."""
        if self.uploaded is not None:
            # Stale samples were marked invalid after the upload. Clone, since the next batch reuses this memory.
            self.uploaded.trajectories.valid.copy_(self.trajectories.valid.clone(), non_blocking=True)
            return self.uploaded
        if self.trajectories.valid.device == device:
            return self
        return Batch.from_flat({name: tensor.to(device, non_blocking=True) for name, tensor in self.flat().items()})

    def flat(self) -> dict[str, Tensor]:
        """Return every tensor in one dict, the inverse of `from_flat`."""
        finals = {f"{FINAL}{key}": tensor for key, tensor in self.final_obs.items()}
        places = {"final_steps": self.final_steps, "final_columns": self.final_columns}
        return self.trajectories.flat() | finals | places | ({} if self.bonuses is None else {"bonuses": self.bonuses})

    @classmethod
    def from_flat(cls, tensors: dict[str, Tensor]) -> "Batch":
        return cls(
            Trajectories.from_flat(tensors),
            final_obs=under_prefix(FINAL, tensors),
            final_steps=tensors["final_steps"],
            final_columns=tensors["final_columns"],
            bonuses=tensors.get("bonuses"),
        )

    def padded(self, finals: int) -> "Batch":
        """Fix the shapes: add bonuses of zero, and final observations up to `finals`, which belong to step -1."""

        def pad(tensor: Tensor, value: int = 0) -> Tensor:
            return torch.cat([tensor, tensor.new_full((finals - len(tensor), *tensor.shape[1:]), value)])

        final_obs = {key: pad(tensor) for key, tensor in self.final_obs.items()}
        bonuses = torch.zeros_like(self.trajectories.rewards) if self.bonuses is None else self.bonuses
        return Batch(self.trajectories, final_obs, pad(self.final_steps, -1), pad(self.final_columns), bonuses=bonuses)


# This is a batch, if there was enough for one, and the buffers that are now free.
Taken = tuple[Batch | None, list[int]]
Finals = tuple[Array, Array, dict[str, Array]]  # These are the steps, the columns and the observations.


class Batcher:
    """Copies full rollout buffers, in the order added, into batches of `trajectories` trajectories.

    A buffer may be split over two batches. A batch is where the buffers are: in host memory, or on their device.
    """

    def __init__(
        self, buffers: RolloutBuffers, trajectories: int, device: torch.device, overlap: bool = False, kind: int = 0
    ) -> None:
        self._buffers = buffers
        self._size = trajectories
        self._device = device
        self._overlap = overlap
        self._stream = torch.cuda.Stream(device) if overlap and device.type == "cuda" else None
        self._ahead: Taken | None = None
        self._waiting: deque[int] = deque()
        self._taken = 0  # An earlier batch has this many trajectories of the first waiting buffer.
        self._staging = {
            name: staging_buffer((len(array), trajectories, *array.shape[2:]), array, device)
            for name, array in buffers.seen_by(kind, 0).flat().items()
        }

    def empty_batch(self) -> Batch:
        """Return a batch with no truncations, in the memory that every batch will use."""
        rows = Trajectories.from_flat(self._staging)
        nowhere = rows.agent_ids.new_zeros(0)
        return Batch(rows, {key: obs[0, :0] for key, obs in rows.obs.items()}, nowhere, nowhere)

    def add(self, buffer: int) -> None:
        """Queue a full buffer."""
        self._waiting.append(buffer)

    @property
    def ready(self) -> bool:
        """Whether `take` can be called."""
        return self._ahead is not None or len(self._waiting) * self._buffers.width - self._taken >= self._size

    def prepare_next(self) -> None:
        """With `overlap`, gather and upload the next batch now. Call it once the host has finished reading the last."""
        if self._overlap and self.ready:
            self._ahead = self.take()

    def take(self) -> Taken:
        """Return the next batch and the buffers that it freed. The next call reuses the batch's memory."""
        if self._ahead is not None:
            taken = self._ahead
            self._ahead = None
            return taken
        batch, freed = self._gather()
        if self._overlap and batch is not None:
            with torch.cuda.stream(self._stream):
                batch = replace(batch, uploaded=batch.to(self._device))
                wait_for(self._device)  # This waits for this stream alone, so the update under way goes on.
        return batch, freed

    def _gather(self) -> Taken:
        freed = []
        finals = []
        filled = 0
        while filled < self._size:
            buffer = self._waiting[0]
            count = min(self._size - filled, self._buffers.width - self._taken)
            source = slice(self._taken, self._taken + count)
            for name, array in self._buffers[buffer].flat().items():
                staging = self._staging[name] if self._buffers.device else self._staging[name].numpy()
                staging[:, filled : filled + count] = array[:, source]
            finals.append(
                self._finals(self._buffers[buffer].truncated, self._buffers.final_obs(buffer), source, filled)
            )

            filled += count
            self._taken = (self._taken + count) % self._buffers.width
            if self._taken == 0:
                freed.append(self._waiting.popleft())
        return self._batch(finals), freed

    @staticmethod
    def _finals(truncated: Array, final_obs: dict[str, Array], source: slice, filled: int) -> Finals:
        steps, columns = library_of(truncated).where(truncated[:, source])
        return steps, columns + filled, {key: array[:, source][steps, columns] for key, array in final_obs.items()}

    def _batch(self, finals: list[Finals]) -> Batch:
        steps, columns, final_obs = zip(*finals, strict=True)
        joined = {key: _join([part[key] for part in final_obs]) for key in final_obs[0]}
        return Batch(Trajectories.from_flat(self._staging), joined, _join(steps), _join(columns))


def _join(parts: Sequence[Array]) -> Tensor:
    return torch.as_tensor(library_of(parts[0]).concatenate(parts))


class BufferTracker:
    """Tracks which rollout buffers the rollout workers hold.

    With `in_order`, full buffers reach the learner in the order they were released, so that deterministic training does
    not depend on worker timing.
    """

    def __init__(self, buffers: RolloutBuffers, in_order: bool, seed: int, policy: int = 0) -> None:
        self.buffers = buffers
        self.in_order = in_order
        self._policy = policy
        self._received: dict[int, bool] = {}  # The keys are buffers, in their order of release.
        self._seeds = random.Random(seed)

    def first_order(self) -> list[int]:
        """Return every buffer in the order of first release: every env group's first, then their second, and so on."""
        return sorted(range(len(self.buffers)), key=lambda buffer: buffer % self.buffers.per_group)

    def versions_in_use(self, trajectories_per_batch: int) -> int:
        """Return the most weight versions that released buffers can need at once."""
        if self.buffers.mixed:  # Any buffer may complete a batch.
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
        if (oldest := to_numpy(played).min(initial=published)) < published:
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
