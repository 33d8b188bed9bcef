"""Batches for one policy, from rollout buffers that also hold other players' steps or idle steps.

The steps at which an agent acted are packed into a trajectory of their own, and a reward or episode end between two of
them is credited to the first. So the learner sees the same as from a single-agent env.
"""

import numpy as np
import torch

from sf_core.learning.batcher import FINAL, Batch, Batcher, Taken
from sf_core.sampling.rollout_buffers import RolloutBuffers, Trajectories, trajectory_shapes, under_prefix

Columns = dict[str, np.ndarray]  # Each array is [time, agents, ...].


class MultiAgentBatcher(Batcher):
    """A `Batcher` that extracts one policy's steps from shared buffers.

    A buffer is freed once it has been read and less than a batch of trajectories is left.
    """

    def __init__(
        self, buffers: RolloutBuffers, trajectories: int, device: torch.device, overlap: bool, policy: int, kind: int
    ) -> None:
        super().__init__(buffers, trajectories, device, overlap, kind)
        self._policy = policy
        self._kind = kind
        self._read_buffers: list[int] = []
        self.discard_older_than(0)

    def discard_older_than(self, oldest_version: int) -> None:
        """Drop everything gathered so far, and from now on any step taken by weights older than `oldest_version`."""
        self._oldest_version = oldest_version
        self._trajectories_of_group: dict[int, AgentTrajectories] = {}
        self._complete: list[Columns] = []
        self._count = 0
        if self._ahead is not None:
            self._ahead = None, self._ahead[1]

    @property
    def ready(self) -> bool:
        return self._ahead is not None or bool(self._waiting or self._read_buffers) or self._count >= self._size

    def _gather(self) -> Taken:
        if self._count < self._size and self._waiting:
            self._read_buffers.append(buffer := self._waiting.popleft())
            self._extract_steps(buffer)
        batch = self._fill() if self._count >= self._size else None
        freed, self._read_buffers = (self._read_buffers, []) if self._count < self._size else ([], self._read_buffers)
        return batch, freed

    def _extract_steps(self, buffer: int) -> None:
        buffers = self._buffers
        group = self._buffers.group_of(buffer)
        rows = buffers.seen_by(self._kind, buffer)
        assigned = rows.policy_ids == self._policy
        decided = assigned & ~rows.idle[:-1] & (rows.policy_versions >= self._oldest_version)
        if group not in self._trajectories_of_group:
            self._trajectories_of_group[group] = AgentTrajectories(buffers, self._kind)
        self._trajectories_of_group[group].extend(
            rows, buffers.spec.inputs_of(self._kind, buffers.final_obs(buffer)), assigned, decided
        )
        complete = self._trajectories_of_group[group].take_complete()
        if count := complete["valid"].shape[1]:
            self._complete.append(complete)
            self._count += count

    def _fill(self) -> Batch:
        filled = 0
        finals = []
        while filled < self._size:
            complete = self._complete.pop(0)
            count = min(self._size - filled, complete["valid"].shape[1])
            for name, staging in self._staging.items():
                staging.numpy()[:, filled : filled + count] = complete[name][: len(staging), :count]
            final_obs = under_prefix(FINAL, complete)
            finals.append(self._finals(complete["truncated"][:-1], final_obs, slice(0, count), filled))
            if count < complete["valid"].shape[1]:
                self._complete.insert(0, {name: array[:, count:] for name, array in complete.items()})
            filled += count
        self._count -= filled
        return self._batch(finals)


class AgentTrajectories:
    """Accumulates one policy's steps for each agent of an env group, until there are enough for a trajectory."""

    def __init__(self, buffers: RolloutBuffers, kind: int) -> None:
        spec = buffers.spec.kinds[kind]
        self._rollout = buffers.rollout
        shapes = dict(trajectory_shapes(spec, buffers.state_size, 0, buffers.width))
        shapes |= {FINAL + key: shapes[f"obs/{key}"] for key in spec.inputs}
        length = 2 * buffers.rollout + 1
        self._arrays = {name: np.zeros((length, *shape[1:]), dtype) for name, (shape, dtype) in shapes.items()}
        self._lengths = np.zeros(buffers.width, np.int64)

    def extend(
        self, rows: Trajectories[np.ndarray], final_obs: Columns, assigned: np.ndarray, decided: np.ndarray
    ) -> None:
        """Append the policy's steps from one rollout.

        `assigned` and `decided` are [T, agents]: where the policy controlled the agent, and where it also acted.
        """
        stored = self._arrays
        latest = self._lengths + decided.cumsum(0) - 1  # [T, agents]: the row of each agent's latest decision
        self._lengths = latest[-1] + 1

        def where(chosen: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
            steps, agents = chosen.nonzero()
            return (steps, agents), (latest[steps, agents], agents)

        source, target = where(decided)
        for name, array in rows.flat().items():
            if name != "states":
                stored[name][target] = array[source]
        # The state that follows a decision is the next one's, or else what a truncation bootstraps from.
        stored["states"][target[0] + 1, target[1]] = rows.states[1:][source]
        source, target = where(decided & (latest == 0))
        stored["states"][target] = rows.states[source]

        meanwhile = assigned & ~decided & (latest >= 0) & ~rows.episode_starts[:-1]
        source, target = where(meanwhile)
        np.add.at(stored["rewards"], target, rows.rewards[source])
        for name in ("terminated", "truncated"):
            stored[name][where(meanwhile & getattr(rows, name))[1]] = True
        stored["valid"][where(meanwhile & ~rows.valid)[1]] = False
        source, target = where((decided | meanwhile) & rows.truncated)
        for key, array in final_obs.items():
            stored[FINAL + key][target] = array[source]

    def take_complete(self) -> Columns:
        """Remove and return the complete trajectories, each [T + 1, N, ...].

        Row T is the step to bootstrap from, which also begins the agent's next trajectory.
        """
        steps = self._rollout
        (agents,) = (self._lengths > self._rollout).nonzero()
        complete = {}
        for name, array in self._arrays.items():
            complete[name] = array[: steps + 1, agents]
            array[: steps + 1, agents] = array[steps:, agents]
        self._lengths[agents] -= steps
        # If an episode starts before the previous one ended, a worker was lost, and that step's outcome with it.
        complete["valid"][:-1] &= (complete["terminated"] | complete["truncated"])[:-1] | ~complete["episode_starts"][
            1:
        ]
        return complete
