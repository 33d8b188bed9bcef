"""Trajectory slots: the shared memory that experience is written to once and learned from."""

from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np

from sf_core.envs.spec import EnvSpec
from sf_core.sampling.shared_arrays import Shapes, SharedArrays

Array = TypeVar("Array")


@dataclass(frozen=True)
class Trajectories(Generic[Array]):
    """Rollouts side by side, time x trajectory x ..., as NumPy arrays or as tensors."""

    # What the policy acts on. These have one more row, where the rollout leaves off.
    obs: dict[str, Array]
    states: Array
    episode_starts: Array
    # What it chose, and which policy it was.
    actions: Array
    action_parameters: Array
    values: Array
    policy_ids: Array
    policy_versions: Array
    # What the env answered.
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array

    @classmethod
    def from_flat(cls, arrays: dict[str, Any]) -> "Trajectories[Any]":
        others = {field.name: arrays[field.name] for field in fields(cls) if field.name != "obs"}
        return cls(obs=_under("obs/", arrays), **others)

    def flat(self) -> dict[str, Array]:
        others = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "obs"}
        return {f"obs/{key}": array for key, array in self.obs.items()} | others


def trajectory_shapes(spec: EnvSpec, state_size: int, rollout: int, count: int) -> Shapes:
    inputs, steps = (rollout + 1, count), (rollout, count)
    return {
        **{f"obs/{key}": ((*inputs, *shape), dtype) for key, (shape, dtype) in spec.inputs.items()},
        "states": ((*inputs, state_size), np.float32),
        "episode_starts": (inputs, np.bool_),
        "actions": ((*steps, spec.actions.columns), np.float32),
        "action_parameters": ((*steps, spec.actions.parameters), np.float32),
        **dict.fromkeys(("values", "rewards"), (steps, np.float32)),
        **dict.fromkeys(("policy_ids", "policy_versions"), (steps, np.int64)),
        **dict.fromkeys(("terminated", "truncated", "valid"), (steps, np.bool_)),
    }


class TrajectorySlots:
    """A slot holds one rollout of one group of envs. Each group owns `per_group` slots, which bounds the backlog."""

    def __init__(self, spec: EnvSpec, state_size: int, rollout: int, width: int, groups: int, per_group: int) -> None:
        self.rollout, self.width, self.groups, self.per_group = rollout, width, groups, per_group
        shapes = dict(trajectory_shapes(spec, state_size, rollout, width))
        for key, (shape, dtype) in spec.inputs.items():
            shapes[f"final_obs/{key}"] = ((rollout, width, *shape), dtype)
        shapes |= dict.fromkeys(("version", "seed"), ((), np.int64))
        self._arrays = SharedArrays({name: ((len(self), *shape), dtype) for name, (shape, dtype) in shapes.items()})
        self._views: dict[int, Trajectories[np.ndarray]] = {}

    def __len__(self) -> int:
        return self.groups * self.per_group

    def __getitem__(self, slot: int) -> Trajectories[np.ndarray]:
        if slot not in self._views:
            self._views[slot] = Trajectories.from_flat({name: array[slot] for name, array in self._arrays.items()})
        return self._views[slot]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}  # a pickled view would be a private copy

    def final_obs(self, slot: int) -> dict[str, np.ndarray]:
        """The last observation of each truncated episode, at the step that truncated it."""
        return {key: array[slot] for key, array in _under("final_obs/", self._arrays).items()}

    def group_of(self, slot: int) -> int:
        return slot // self.per_group

    def set_terms(self, slot: int, version: int, seed: int) -> None:
        """The oldest weights that may fill the slot, and its seed. A deterministic run uses exactly these."""
        self._arrays["version"][slot], self._arrays["seed"][slot] = version, seed

    def version_of(self, slot: int) -> int:
        return int(self._arrays["version"][slot])

    def seed_at(self, slot: int, step: int) -> int:
        return int(self._arrays["seed"][slot]) + step


def _under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
