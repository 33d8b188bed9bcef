"""Rollout buffers: the memory that rollout and inference workers write and the learner reads."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from sf_core.envs.arrays import Array, Device, zeros
from sf_core.envs.spec import EnvSpec
from sf_core.sampling.shared_arrays import Shapes, SharedArrays

Values = TypeVar("Values")

NOT_YET = -1  # This stands for a version that is still being learned.


@dataclass(frozen=True)
class Trajectories(Generic[Values]):
    """N trajectories of T steps, as NumPy arrays or tensors, each [T, N, ...] unless noted."""

    # The policy's inputs, [T + 1, N, ...]. The last row is for bootstrapping, and begins the next rollout.
    obs: dict[str, Values]
    states: Values
    episode_starts: Values
    idle: Values
    # The policy's outputs, and which player gave them. An agent has a player even while it is idle.
    actions: Values
    action_parameters: Values
    values: Values
    policy_ids: Values
    policy_versions: Values
    # The env's outputs.
    rewards: Values
    terminated: Values
    truncated: Values
    valid: Values
    agent_ids: Values  # These say which of the sampler's agents it is, so that its trajectories can be joined up.

    @classmethod
    def from_flat(cls, arrays: dict[str, Any]) -> "Trajectories[Any]":
        others = {field.name: arrays[field.name] for field in fields(cls) if field.name != "obs"}
        return cls(obs=under_prefix("obs/", arrays), **others)

    def flat(self) -> dict[str, Values]:
        """Return every array in one dict, with observations under "obs/<key>". It is the inverse of `from_flat`."""
        others = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "obs"}
        return {f"obs/{key}": array for key, array in self.obs.items()} | others


def trajectory_shapes(spec: EnvSpec, state_size: int, rollout: int, count: int) -> Shapes:
    """Return the shape and dtype of each array of `Trajectories.flat`, for T = `rollout` and N = `count`."""
    inputs = (rollout + 1, count)
    steps = (rollout, count)
    return {
        **{f"obs/{key}": ((*inputs, *shape), dtype) for key, (shape, dtype) in spec.inputs.items()},
        "states": ((*inputs, state_size), np.float32),
        **dict.fromkeys(("episode_starts", "idle"), (inputs, np.bool_)),
        "actions": ((*steps, spec.action_columns), np.float32),
        "action_parameters": ((*steps, max(kind.actions.parameters for kind in spec.kinds)), np.float32),
        **dict.fromkeys(("values", "rewards"), (steps, np.float32)),
        **dict.fromkeys(("policy_ids", "policy_versions", "agent_ids"), (steps, np.int64)),
        **dict.fromkeys(("terminated", "truncated", "valid"), (steps, np.bool_)),
    }


def noise_sizes(spec: EnvSpec) -> tuple[int, int]:
    """Return the most real numbers, and the most options of choices, that any kind of agent's action has."""
    return max(kind.actions.reals for kind in spec.kinds), max(sum(kind.actions.choices) for kind in spec.kinds)


def are_mixed(policies: int, is_multi_agent: bool) -> bool:
    """Return whether buffers hold anything but policy 0's actions: other players' steps, or idle ones."""
    return policies > 1 or is_multi_agent


class RolloutBuffers:
    """All the rollout buffers of a run. Each holds one rollout of one env group, [T, width, ...].

    Each group owns `per_group` buffers, which bounds how far sampling can run ahead of the learner. Unless they
    `has_values`, the values stay zero, which spares a compiled actor its critic.

    They are NumPy arrays in shared memory, or else tensors on a `device`, which only one process can use.
    """

    def __init__(
        self,
        spec: EnvSpec,
        state_size: int,
        rollout: int,
        width: int,
        groups: int,
        per_group: int,
        policies: int = 1,
        has_values: bool = True,
        device: Device = None,
    ) -> None:
        self.rollout = rollout
        self.width = width
        self.groups = groups
        self.per_group = per_group
        self.spec = spec
        self.state_size = state_size
        self.policies = policies
        self.has_values = has_values
        self.device = device
        self.mixed = are_mixed(policies, bool(spec.agents))
        shapes = dict(trajectory_shapes(spec, state_size, rollout, width))
        for key, (shape, dtype) in spec.inputs.items():
            shapes[f"final_obs/{key}"] = ((rollout, width, *shape), dtype)
        shapes["noise"] = (rollout, width, sum(noise_sizes(spec))), np.float32
        self._shapes = {name: ((len(self), *shape), dtype) for name, (shape, dtype) in shapes.items()}
        orders = {"version": ((len(self), policies, 2), np.int64), "seed": ((len(self),), np.int64)}
        self._shared = SharedArrays(orders if device else orders | self._shapes)
        self._views: dict[int | tuple[int, int], Trajectories[Array]] = {}
        if not device:
            self._shared["agent_ids"][:] = np.arange(groups * width).reshape(groups, 1, width).repeat(per_group, 0)

    @functools.cached_property
    def _arrays(self) -> dict[str, Array]:
        """Tensors are allocated only in the process that uses them, and hold one env group."""
        if not self.device:
            return self._shared
        tensors = {name: zeros(shape, dtype, self.device) for name, (shape, dtype) in self._shapes.items()}
        tensors["agent_ids"][:] = torch.arange(self.width, device=self.device)
        return tensors

    def __len__(self) -> int:
        return self.groups * self.per_group

    def __getitem__(self, buffer: int) -> Trajectories[Array]:
        if buffer not in self._views:
            self._views[buffer] = Trajectories.from_flat({name: self._arrays[name][buffer] for name in self._shapes})
        return self._views[buffer]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}  # A pickled view would be a private copy.

    def seen_by(self, kind: int, buffer: int) -> Trajectories[Array]:
        """Return a view of a buffer with only the inputs and action columns of one kind of agent."""
        if (kind, buffer) not in self._views:
            rows = self[buffer]
            actions = self.spec.kinds[kind].actions
            self._views[kind, buffer] = replace(
                rows,
                obs=self.spec.inputs_of(kind, rows.obs),
                actions=rows.actions[..., : actions.columns],
                action_parameters=rows.action_parameters[..., : actions.parameters],
            )
        return self._views[kind, buffer]

    def players_at(self, buffer: int, step: int) -> set[int]:
        """Return the players that have to act at a step."""
        return set(self[buffer].policy_ids[step, ~self[buffer].idle[step]].tolist()) if self.mixed else {0}

    def decisions_of(self, player: int, buffer: int, steps: int | slice) -> np.ndarray | slice:
        """Return a mask of the samples at `steps` where the player acts, or a full slice if buffers are not mixed."""
        if not self.mixed:
            return slice(None)
        return (self[buffer].policy_ids[steps] == player) & ~self[buffer].idle[:-1][steps]

    def final_obs(self, buffer: int) -> dict[str, Array]:
        """Return the final observations, [T, width, ...], which are written only at steps that truncate an episode."""
        return {key: array[buffer] for key, array in under_prefix("final_obs/", self._arrays).items()}

    def noise(self, buffer: int) -> Array:
        """Return what the buffer's actions are sampled with, [T, width, columns]."""
        return self._arrays["noise"][buffer]

    def group_of(self, buffer: int) -> int:
        return buffer // self.per_group

    def set_version_and_seed(self, buffer: int, policy: int, version: int, seed: int) -> None:
        """Set the oldest weights that may fill the buffer, and its seed. A deterministic run uses exactly these."""
        self._shared["version"][buffer, policy] = version
        if policy == 0:
            self._shared["seed"][buffer] = seed

    def set_later_version(self, buffer: int, policy: int, version: int) -> None:
        """Set the weights of a deterministic run for the second half of the buffer, or NOT_YET to make it wait."""
        self._shared["version"][buffer, policy, 1] = version

    def version_of(self, buffer: int, policy: int, step: int = 0) -> int:
        """Return the oldest version of a policy's weights that may fill a step of the buffer."""
        return self._shared["version"].item(buffer, policy, int(2 * step >= self.rollout))

    def seed_at(self, buffer: int, step: int) -> int:
        """Return the seed for the envs' global generators at a step of a deterministic run."""
        return int(self._shared["seed"][buffer]) + step


def under_prefix(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
