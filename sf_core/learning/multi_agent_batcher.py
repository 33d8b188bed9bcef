"""Batches for one policy, out of slots that it shares with other players or with idle steps.

Each seat's decisions are closed up into a trajectory of their own, and what happens between two of them is credited to
the first. So the learner sees what it would see of an env with one agent.
"""

import numpy as np
import torch

from sf_core.learning.batcher import FINAL, Batch, Batcher, Taken
from sf_core.sampling.rollout_buffers import RolloutBuffers, Trajectories, trajectory_shapes

Columns = dict[str, np.ndarray]  # time x seat x ...


class MultiAgentBatcher(Batcher):
    """A slot is free once it has been read, and there is less than a batch left."""

    def __init__(
        self, buffers: RolloutBuffers, trajectories: int, device: torch.device, overlap: bool, policy: int, kind: int
    ) -> None:
        super().__init__(buffers, trajectories, device, overlap, kind)
        self._policy, self._kind = policy, kind
        self._read: list[int] = []
        self.discard_older_than(0)

    def discard_older_than(self, oldest_version: int) -> None:
        """Forget what has been gathered, and from now on what older weights did."""
        self._oldest_version = oldest_version
        self._trajectories_of_group: dict[int, AgentTrajectories] = {}  # by group
        self._whole: list[Columns] = []
        self._count = 0
        if self._ahead is not None:
            self._ahead = None, self._ahead[1]

    @property
    def ready(self) -> bool:
        return self._ahead is not None or bool(self._waiting or self._read) or self._count >= self._size

    def _gather(self) -> Taken:
        if self._count < self._size and self._waiting:
            self._read.append(buffer := self._waiting.popleft())
            self._sort(buffer)
        batch = self._fill() if self._count >= self._size else None
        freed, self._read = (self._read, []) if self._count < self._size else ([], self._read)
        return batch, freed

    def _sort(self, buffer: int) -> None:
        buffers, group = self._buffers, self._buffers.group_of(buffer)
        rows = buffers.seen_by(self._kind, buffer)
        held = rows.policy_ids == self._policy
        decided = held & ~rows.idle[:-1] & (rows.policy_versions >= self._oldest_version)
        if group not in self._trajectories_of_group:
            self._trajectories_of_group[group] = AgentTrajectories(buffers, self._kind)
        self._trajectories_of_group[group].extend(
            rows, buffers.spec.inputs_of(self._kind, buffers.final_obs(buffer)), held, decided
        )
        whole = self._trajectories_of_group[group].take_whole()
        if count := whole["valid"].shape[1]:
            self._whole.append(whole)
            self._count += count

    def _fill(self) -> Batch:
        filled, finals = 0, []
        while filled < self._size:
            whole = self._whole.pop(0)
            count = min(self._size - filled, whole["valid"].shape[1])
            for name, staging in self._staging.items():
                staging.numpy()[:, filled : filled + count] = whole[name][: len(staging), :count]
            final_obs = {name.removeprefix(FINAL): array for name, array in whole.items() if name.startswith(FINAL)}
            finals.append(self._finals(whole["truncated"][:-1], final_obs, slice(0, count), filled))
            if count < whole["valid"].shape[1]:
                self._whole.insert(0, {name: array[:, count:] for name, array in whole.items()})
            filled += count
        self._count -= filled
        return self._batch(finals)


class AgentTrajectories:
    """The decisions of one policy in each seat of a group, until there are enough for a trajectory."""

    def __init__(self, buffers: RolloutBuffers, kind: int) -> None:
        spec, self._rollout = buffers.spec.kinds[kind], buffers.rollout
        shapes = dict(trajectory_shapes(spec, buffers.state_size, 0, buffers.width))
        shapes |= {FINAL + key: shapes[f"obs/{key}"] for key in spec.inputs}
        length = 2 * buffers.rollout + 1
        self._arrays = {name: np.zeros((length, *shape[1:]), dtype) for name, (shape, dtype) in shapes.items()}
        self._lengths = np.zeros(buffers.width, np.int64)

    def extend(self, rows: Trajectories[np.ndarray], final_obs: Columns, held: np.ndarray, decided: np.ndarray) -> None:
        own = self._arrays
        latest = self._lengths + decided.cumsum(0) - 1  # where the last decision so far goes, for each step and seat
        self._lengths = latest[-1] + 1

        def where(chosen: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
            steps, agents = chosen.nonzero()
            return (steps, agents), (latest[steps, agents], agents)

        source, target = where(decided)
        for name, array in rows.flat().items():
            if name != "states":
                own[name][target] = array[source]
        # The state that follows a decision is the next one's, or else what a truncation bootstraps from.
        own["states"][target[0] + 1, target[1]] = rows.states[1:][source]
        source, target = where(decided & (latest == 0))
        own["states"][target] = rows.states[source]

        meanwhile = held & ~decided & (latest >= 0) & ~rows.episode_starts[:-1]
        source, target = where(meanwhile)
        np.add.at(own["rewards"], target, rows.rewards[source])
        for name in ("terminated", "truncated"):
            own[name][where(meanwhile & getattr(rows, name))[1]] = True
        own["valid"][where(meanwhile & ~rows.valid)[1]] = False
        source, target = where((decided | meanwhile) & rows.truncated)
        for key, array in final_obs.items():
            own[FINAL + key][target] = array[source]

    def take_whole(self) -> Columns:
        """A trajectory needs the decision after its last, which then begins the next one."""
        steps, (agents,) = self._rollout, (self._lengths > self._rollout).nonzero()
        whole = {}
        for name, array in self._arrays.items():
            whole[name] = array[: steps + 1, agents]
            array[: steps + 1, agents] = array[steps:, agents]
        self._lengths[agents] -= steps
        # An episode that starts when the one before has not ended follows a lost worker, and with it an outcome.
        whole["valid"][:-1] &= (whole["terminated"] | whole["truncated"])[:-1] | ~whole["episode_starts"][1:]
        return whole
