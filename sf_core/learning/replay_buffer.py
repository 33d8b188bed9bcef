"""The replay buffer, and its file."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, describe_os_error
from sf_core.files import writing
from sf_core.learning.batcher import Batch
from sf_core.models.devices import CPU

log = logging.getLogger(__name__)

FILE_NAME = "replay_buffer.npy"
PIECE_BYTES = 64_000_000  # The file is read and written this much at a time, so that the host needs no whole copy.


class Steps(NamedTuple):
    """Some steps, as float32 tensors [..., size] and [...]. Observations are raw, with their fields side by side."""

    obs: Tensor
    action: Tensor
    next_obs: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    continues: Tensor  # It is 1 if the next record is the next step of the same episode.

    def as_rows(self) -> Tensor:
        """Return the fields side by side, as a buffer and its file hold them."""
        return torch.cat([*self[:3], torch.stack(self[3:], -1)], -1)


def transition_dtype(spec: EnvSpec) -> np.dtype:
    """Describe one of the `Steps` as a record of the file."""
    inputs = sum(field.shape[0] for field in spec.observations.fields)
    shapes = {"obs": (inputs,), "action": (spec.actions.columns,), "next_obs": (inputs,)}
    scalars = [(name, np.float32) for name in Steps._fields[3:]]
    return np.dtype([*((name, np.float32, shape) for name, shape in shapes.items()), *scalars])


def transitions_of_batch(batch: Batch, spec: EnvSpec) -> Steps:
    """Return a batch's valid steps, env by env. One that a time limit cut short leads to the final observation."""
    rows = batch.trajectories
    obs = _joined(rows.obs, spec)
    next_obs = obs[1:].index_put((batch.final_steps, batch.final_columns), _joined(batch.final_obs, spec))
    continues = rows.valid.roll(-1, 0) & ~(rows.terminated | rows.truncated)
    continues[-1] = False
    columns, steps = torch.where(rows.valid.T)
    fields = obs, rows.actions, next_obs, rows.rewards, rows.terminated, rows.truncated, continues
    return Steps(*(each[steps, columns].float() for each in fields))


def transitions_of_demonstration(episode: Demonstration, spec: EnvSpec) -> Steps:
    """Return an episode's steps. Without a final observation, the last one is of use only if it ends the task."""
    obs = _joined({key: torch.tensor(array) for key, array in episode.obs.items()}, spec)
    count = len(episode) if episode.terminated else len(obs) - 1
    next_obs = torch.cat([obs[1:], torch.zeros_like(obs[:1])])
    actions, rewards = (torch.tensor(each[:count], dtype=torch.float32) for each in (episode.actions, episode.rewards))
    terminated, truncated, continues = torch.zeros(3, count)
    terminated[-1:] = float(episode.terminated)
    continues[:-1] = 1
    return Steps(obs[:count], actions, next_obs[:count], rewards, terminated, truncated, continues)


def _joined(obs: dict[str, Tensor], spec: EnvSpec) -> Tensor:
    by_field = spec.by_field(obs)
    return torch.cat([by_field[field.key].float() for field in spec.observations.fields], -1)


class Stretches(NamedTuple):
    """Runs of consecutive steps: the first and last of each, their rewards, and how many steps each has."""

    first: Steps
    last: Steps
    rewards: Tensor  # [steps, ...], and 0 beyond the last
    lengths: Tensor


class ReplayBuffer:
    """The latest `capacity` steps, as the rows of one tensor on `device` that is allocated once."""

    def __init__(self, dtype: np.dtype, capacity: int, device: torch.device = CPU) -> None:
        self._dtype = dtype
        self._sizes = [dtype[name].shape[0] for name in Steps._fields[:3]]
        self._rows = torch.empty(int(capacity), dtype.itemsize // 4, device=device)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, steps: Steps) -> None:
        """Add steps, each in place of the oldest once the buffer is full."""
        self._add_rows(steps.as_rows())

    def draw(self, random: np.random.Generator, shape: tuple[int, ...], recency: float) -> Tensor:
        """Draw indices, each with a chance that is its place from the oldest to the power of `recency`."""
        places = (len(self) * random.random(shape) ** (1 / (1 + recency))).astype(np.int64)
        indices = (self._added + places.clip(max=len(self) - 1)) % len(self)
        return torch.from_numpy(indices).to(self._rows.device, non_blocking=True)

    def stretches(self, indices: Tensor, length: int) -> Stretches:
        """Follow each index for `length` steps, or until its episode or rollout ends."""
        stored = self._fields_of(self._rows)
        offsets = torch.arange(length, device=indices.device).view(-1, *[1] * indices.ndim)
        following = (indices + offsets) % len(self)
        reached = torch.cat([torch.ones_like(following[:1]), stored.continues[following[:-1]].cumprod(0)])
        lengths = reached.sum(0)
        last = (indices + lengths.long() - 1) % len(self)
        first_steps, last_steps = (self._fields_of(functional.embedding(each, self._rows)) for each in (indices, last))
        return Stretches(first_steps, last_steps, stored.reward[following] * reached, lengths)

    def _fields_of(self, rows: Tensor) -> Steps:
        *vectors, scalars = rows.split([*self._sizes, rows.shape[-1] - sum(self._sizes)], -1)
        return Steps(*vectors, *scalars.unbind(-1))

    def _add_rows(self, rows: Tensor) -> None:
        rows = rows[-len(self._rows) :]
        start = self._added % len(self._rows)
        fitting = min(len(rows), len(self._rows) - start)
        self._rows[start : start + fitting] = rows[:fitting]
        self._rows[: len(rows) - fitting] = rows[fitting:]
        self._added += len(rows)

    @property
    def _piece(self) -> int:
        return max(1, PIECE_BYTES // self._dtype.itemsize)

    def save(self, folder: Path) -> None:
        """Write the steps, oldest first, as one NumPy array of records."""
        oldest = self._added % len(self._rows) if self._added > len(self._rows) else 0
        header = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False, "shape": (len(self),)}
        with writing(folder / FILE_NAME, "Make room on that disk.") as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for part in (self._rows[oldest : len(self)], self._rows[:oldest]):
                file.writelines(piece.numpy(force=True).ravel().data for piece in part.split(self._piece))

    def load(self, folder: Path) -> bool:
        """Replace the contents with the newest of the saved steps that fit. Return whether there were any to use."""
        if not (path := folder / FILE_NAME).is_file():
            return False
        try:
            steps = np.lib.format.open_memmap(path, mode="r")[-len(self._rows) :]
            if steps.dtype != self._dtype or steps.ndim != 1:
                raise ValueError("its steps do not fit this env")
            if not np.isfinite([(numbers := steps.view(np.float32)).min(), numbers.max()]).all():
                raise ValueError("it holds numbers that are not finite")
        except OSError as error:  # The file may be sound, so the run must not go on without it.
            raise RunError(
                f"Cannot read {path}: {describe_os_error(error, 'Put that right, or delete the file.')}"
            ) from None
        except Exception as error:  # Damage can surface as nearly any error.
            log.warning("%s cannot be loaded (%s). It is kept as %s.", path, error, f"{path.stem}.damaged")
            path.replace(path.with_suffix(".damaged"))
            return False
        self._added = 0
        rows = numbers.reshape(len(steps), -1)
        for first in range(0, len(rows), self._piece):
            self._add_rows(torch.tensor(rows[first : first + self._piece]))
        return True
