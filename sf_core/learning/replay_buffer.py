"""The replay buffer, and its file."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, describe_os_error
from sf_core.files import writing
from sf_core.learning.batcher import Batch

log = logging.getLogger(__name__)

FILE_NAME = "replay_buffer.npy"


def transition_dtype(spec: EnvSpec) -> np.dtype:
    """Describe one step. Observations are raw, with their fields side by side.

    `continues` is 1 if the next record is the next step of the same episode.
    """
    inputs = sum(field.shape[0] for field in spec.observations.fields)
    shapes = {"obs": (inputs,), "action": (spec.actions.columns,), "next_obs": (inputs,)}
    scalars = [(name, np.float32) for name in ("reward", "terminated", "truncated", "continues")]
    return np.dtype([*((name, np.float32, shape) for name, shape in shapes.items()), *scalars])


def columns_of_fields(spec: EnvSpec) -> dict[str, slice]:
    """Return where each field lies in a stored observation."""
    fields = spec.observations.fields
    bounds = itertools.pairwise(itertools.accumulate((field.shape[0] for field in fields), initial=0))
    return {field.key: slice(start, stop) for field, (start, stop) in zip(fields, bounds, strict=True)}


def transitions_of_batch(batch: Batch, spec: EnvSpec) -> np.ndarray:
    """Return a batch's valid steps, env by env. One that a time limit cut short leads to the final observation."""
    rows = batch.trajectories
    obs = _joined(rows.obs, spec)
    steps = np.empty(tuple(rows.valid.shape), transition_dtype(spec))
    steps["obs"] = obs[:-1]
    steps["action"] = rows.actions
    steps["next_obs"] = obs[1:]
    steps["next_obs"][batch.final_steps.numpy(), batch.final_columns.numpy()] = _joined(batch.final_obs, spec)
    steps["reward"] = rows.rewards
    steps["terminated"] = rows.terminated
    steps["truncated"] = rows.truncated
    steps["continues"] = rows.valid.roll(-1, 0) & ~(rows.terminated | rows.truncated)
    steps["continues"][-1] = 0
    return steps.T[rows.valid.numpy().T]


def transitions_of_demonstration(episode: Demonstration, spec: EnvSpec) -> np.ndarray:
    """Return an episode's steps. Without a final observation, the last one is of use only if it ends the task."""
    obs = _joined(episode.obs, spec)
    steps = np.zeros(len(episode), transition_dtype(spec))
    steps["obs"] = obs[: len(steps)]
    steps["action"] = episode.actions
    steps["reward"] = episode.rewards
    steps["next_obs"][: len(obs) - 1] = obs[1:]
    steps["terminated"][-1] = episode.terminated
    steps = steps if episode.terminated else steps[: len(obs) - 1]
    steps["continues"][:-1] = 1
    return steps


def _joined(obs: Mapping[str, object], spec: EnvSpec) -> np.ndarray:
    return np.concatenate([np.asarray(obs[field.key]) for field in spec.observations.fields], -1)


class Stretches(NamedTuple):
    """Runs of consecutive steps: the first and last of each, their rewards, and how many steps each has."""

    first: np.ndarray
    last: np.ndarray
    rewards: np.ndarray  # [steps, ...], and 0 beyond the last
    lengths: np.ndarray


class ReplayBuffer:
    """The latest `capacity` steps, in one array that is allocated once."""

    def __init__(self, dtype: np.dtype, capacity: int) -> None:
        self._steps = np.empty(capacity, dtype)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._steps))

    def add(self, steps: np.ndarray) -> None:
        """Add steps, each in place of the oldest once the buffer is full."""
        steps = steps[-len(self._steps) :]
        start = self._added % len(self._steps)
        fitting = min(len(steps), len(self._steps) - start)
        self._steps[start : start + fitting] = steps[:fitting]
        self._steps[: len(steps) - fitting] = steps[fitting:]
        self._added += len(steps)

    def draw(self, random: np.random.Generator, shape: tuple[int, ...], recency: float) -> np.ndarray:
        """Draw indices, each with a chance that is its place from the oldest to the power of `recency`."""
        places = (len(self) * random.random(shape) ** (1 / (1 + recency))).astype(np.int64)
        return (self._added + places.clip(max=len(self) - 1)) % len(self)

    def stretches(self, indices: np.ndarray, length: int) -> Stretches:
        """Follow each index for `length` steps, or until its episode or rollout ends."""
        rewards = np.zeros((length, *indices.shape), np.float32)
        counts = np.zeros(indices.shape, np.float32)
        last = indices
        goes_on = np.ones(indices.shape, bool)
        for step in range(length):
            if step:
                goes_on &= self._steps["continues"][last] == 1
                last = (last + goes_on) % len(self)
            rewards[step] = self._steps["reward"][last] * goes_on
            counts = counts + goes_on
        return Stretches(self._steps.take(indices), self._steps.take(last), rewards, counts)

    def save(self, folder: Path) -> None:
        """Write the steps, oldest first, as one NumPy array. They go straight from the buffer, with no copy."""
        oldest = self._added % len(self._steps) if self._added > len(self._steps) else 0
        header = np.lib.format.header_data_from_array_1_0(self._steps[: len(self)])
        with writing(folder / FILE_NAME, "Make room on that disk.") as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(
                part.view(np.uint8).data for part in (self._steps[oldest : len(self)], self._steps[:oldest])
            )

    def load(self, folder: Path) -> bool:
        """Replace the contents with the newest of the saved steps that fit. Return whether there were any to use."""
        if not (path := folder / FILE_NAME).is_file():
            return False
        try:
            steps = np.lib.format.open_memmap(path, mode="r")[-len(self._steps) :]
            if steps.dtype != self._steps.dtype or steps.ndim != 1:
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
        self.add(steps)
        return True
