"""The component that steps envs. A signal names a slot and a step; the data stays in shared memory."""

import dataclasses
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sf_core.envs.batch import EnvBatch
from sf_core.envs.context import EnvContext
from sf_core.envs.episodes import Episode
from sf_core.envs.seeds import derive_seeds, seed_after, seed_global_generators
from sf_core.envs.spec import EnvSpec
from sf_core.learning.weights import SharedWeights
from sf_core.monitor.time_report import LENDING, STEPPING
from sf_core.processes.cloudpickled import PortableFactory
from sf_core.processes.event_loop import Station
from sf_core.processes.worker import Component
from sf_core.sampling.matchmaker import Matchmaker
from sf_core.sampling.policy_mapping import Roster
from sf_core.sampling.rollout import RolloutGroup
from sf_core.sampling.rollout_buffers import TrajectorySlots
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.messages import CallEnvs, Command, Competed, Failed, Sampled, ShapeRewards

LENDING_POLL_SECONDS = 0.004


class EnvStart(NamedTuple):
    context: EnvContext
    random_steps: int


class RolloutComponent(Component):
    """Steps whichever of its groups has its actions, while the others wait for theirs."""

    def __init__(
        self,
        station: Station,
        worker: int,
        make_env: PortableFactory,
        spec: EnvSpec,
        slots: TrajectorySlots,
        starts: dict[int, list[EnvStart]],  # the envs of each group
        balance: CpuBalance,
        episode_window: int,
        repeatable: bool,
        roster: Roster,
        pools: Sequence[SharedWeights],
    ) -> None:
        super().__init__(station)
        self._roster, self._pools = roster, pools
        self._lenders: Counter[int] = Counter()  # how many learners are done with each slot
        self._reseeds = repeatable and len(starts) > 1  # groups share the global generators, in no fixed order
        self._worker, self._balance = worker, balance
        self._make_env, self._spec, self._slots, self._starts = make_env, spec, slots, starts
        self._groups: dict[int, RolloutGroup] = {}
        self._ready: deque[int] = deque()
        self._freed: deque[int] = deque()
        # For each policy. The runner would keep no more.
        self._episodes: list[deque[Episode]] = [deque(maxlen=episode_window) for _ in range(roster.policies)]
        self._calls: deque[CallEnvs | ShapeRewards] = deque()  # held until every env exists

    def start(self) -> Iterator[str]:
        for group, starts in self._starts.items():
            batch = EnvBatch(self._spec, len(starts), self._report_rebuild, self.station.busy_env)
            (seed,) = derive_seeds(starts[0].context.seed, self.station.restarts, "matchmaking", 1)
            matchmaker = Matchmaker(batch, self._roster, group, seed, lambda policy: self._pools[policy].versions())
            self._groups[group] = RolloutGroup(batch, self._slots, matchmaker)
        envs = [(group, start) for group, starts in self._starts.items() for start in starts]
        for number, (group, start) in enumerate(envs, 1):
            yield f"env {number} of {len(envs)}"
            context = dataclasses.replace(start.context, seed=seed_after(start.context.seed, self.station.restarts))
            seed_global_generators(context.seed)
            self._groups[group].envs.add(self._make_env, context, start.random_steps)

    def on_connected(self, signals: Collection[str]) -> None:
        for group in self._groups.values():
            if "actions_needed" in signals and group.position and group.position.slot not in self._ready:
                self._request_actions(group)

    def on_slot_free(self, slot: int) -> None:
        self._lenders[slot] += 1
        if self._lenders[slot] == self._roster.policies:
            self._lenders[slot] = 0
            self._freed.append(slot)

    def on_actions_ready(self, slot: int) -> None:
        self._ready.append(slot)

    def obey(self, command: Command) -> None:
        if isinstance(command, CallEnvs | ShapeRewards):
            self._calls.append(command)

    def work(self) -> bool:
        while self._calls:
            call = self._calls.popleft()
            for group in self._groups.values():
                if isinstance(call, CallEnvs):
                    group.envs.call(call.method, call.arguments.value)
                else:
                    group.matchmaker.shape_rewards(call.policy, call.scheme)
        if self._balance.must_stand_aside(self._worker):
            with self.timed(LENDING):
                time.sleep(LENDING_POLL_SECONDS)
        elif self._ready:
            self._step(self._ready.popleft())
        while self._freed:
            slot = self._freed.popleft()
            self._groups[self._slots.group_of(slot)].give_back(slot)
        for group in self._groups.values():
            if group.begin():
                self._request_actions(group)
        self._balance.note(self._worker, any(group.position for group in self._groups.values()))
        return bool(self._ready)

    def close(self) -> None:
        for group in self._groups.values():
            group.envs.close()

    def _step(self, slot: int) -> None:
        group = self._groups[self._slots.group_of(slot)]
        if self._reseeds and group.position:
            seed_global_generators(self._slots.seed_at(*group.position))
        with self.timed(STEPPING):
            for player, episode in group.step():
                if player < self._roster.policies:
                    self._episodes[player].append(episode)
        if group.position is not None:
            self._request_actions(group)
        else:
            self._hand_in(slot, group.matchmaker)

    def _hand_in(self, slot: int, matchmaker: Matchmaker) -> None:
        for policy, episodes in enumerate(self._episodes):
            steps = self._slots[slot].valid[self._slots.decisions_of(policy, slot, slice(None))].size
            self.station.report(Sampled(steps, list(episodes), policy))
            episodes.clear()
            self.send(f"slot_full:{policy}", slot)
        if matchmaker.results:
            self.station.report(Competed(matchmaker.results))
            matchmaker.results = []

    def _report_rebuild(self, fault: str) -> None:
        self.station.report(Failed(f"lost {fault}", "mended"))

    def _request_actions(self, group: RolloutGroup) -> None:
        assert group.position is not None
        self.send("actions_needed", *group.position)
