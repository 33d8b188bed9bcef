"""The worker that steps envs. A signal names a rollout buffer and a step; the data stays in that buffer."""

import dataclasses
import math
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sf_core.config.sections import NoiseConfig
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.seeds import derive_seeds, seed_after, seed_global_generators
from sf_core.envs.spec import EnvSpec
from sf_core.learning.weights import SharedWeights
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, SentException
from sf_core.processes.event_loop import STEPPING, YIELDING, Loop, Worker
from sf_core.processes.messages import Command, Failed
from sf_core.sampling.episode_order import EpisodeAges
from sf_core.sampling.matchmaker import Matchmaker, PolicyMapping
from sf_core.sampling.rollout import ActionNoise, Ended, RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.workers.cpu_balance import CpuBalance
from sf_core.workers.messages import CallEnvs, EnvCallMade, Filled, GameResults, ShapeRewards

YIELDING_POLL_SECONDS = 0.004
FEWEST_FOLLOWED = 100  # At least this many of the episodes that begin in a rollout are followed.


class EnvStart(NamedTuple):
    """How one env is built, and how many random steps it takes first, so that episodes do not move in step."""

    context: EnvContext
    random_steps: int


class RolloutWorker(Worker):
    """Fills rollout buffers. It steps whichever group of envs has its actions, while the others wait for theirs."""

    def __init__(
        self,
        event_loop: Loop,
        worker: int,
        make_env: CloudpickledEnvFactory,
        spec: EnvSpec,
        buffers: RolloutBuffers,
        starts: dict[int, list[EnvStart]],  # Each group has its envs.
        balance: CpuBalance,
        episode_window: int,
        reports_all_episodes: bool,
        deterministic: bool,
        spreads_time_limits: bool,
        mapping: PolicyMapping,
        pools: Sequence[SharedWeights],
        noise: NoiseConfig,
        first_calls: Sequence[CallEnvs | ShapeRewards] = (),  # The run that is resumed had made these.
    ) -> None:
        super().__init__(event_loop)
        self._mapping = mapping
        self._pools = pools
        self._noise = noise
        self._spreads_time_limits = spreads_time_limits
        self._releases: Counter[int] = Counter()  # This counts the learners that are done with each buffer.
        self._reseeds = deterministic and len(starts) > 1  # Groups share the global generators, in no fixed order.
        self._worker = worker
        self._balance = balance
        self._make_env = make_env
        self._spec = spec
        self._buffers = buffers
        self._starts = starts
        self._groups: dict[int, RolloutGroup] = {}
        self._ready: deque[int] = deque()
        self._freed: deque[int] = deque()
        followed = max(episode_window, FEWEST_FOLLOWED) * mapping.policies
        self._ages = {group: EpisodeAges(followed, reports_all_episodes) for group in starts}
        # These episodes ended in this rollout.
        self._ended: dict[int, list[Ended]] = {group: [] for group in starts}
        self._first_calls = [call for call in first_calls if isinstance(call, CallEnvs)]
        # These are held until every env exists.
        self._calls = deque(call for call in first_calls if call not in self._first_calls)

    def start(self) -> Iterator[str]:
        device = self._buffers.device
        for group, starts in self._starts.items():
            batch = EnvBatch(self._spec, len(starts), self._report_rebuild, self.event_loop.busy_env, device)
            for call in self._first_calls:  # They must hold from the first reset.
                batch.call(call.method, call.arguments.value)
            (seed,) = derive_seeds(starts[0].context.seed, self.event_loop.restarts, "matchmaking", 1)
            matchmaker = Matchmaker(batch, self._mapping, group, seed, lambda policy: self._pools[policy].versions())
            (seed,) = derive_seeds(starts[0].context.seed, self.event_loop.restarts, "actions", 1)
            noise = ActionNoise(self._spec, self._noise, seed, device)
            self._groups[group] = RolloutGroup(batch, self._buffers, matchmaker, noise)
        envs = [(group, start) for group, starts in self._starts.items() for start in starts]
        for number, (group, start) in enumerate(envs, 1):
            yield f"env {number} of {len(envs)}"
            context = dataclasses.replace(start.context, seed=seed_after(start.context.seed, self.event_loop.restarts))
            seed_global_generators(context.seed)
            self._groups[group].envs.add(self._make_env, context, start.random_steps)
        for each in self._groups.values() if self._spreads_time_limits else ():
            each.envs.spread_time_limits()

    def on_connected(self, signals: Collection[str]) -> None:
        for group in self._groups.values():
            if "actions_needed" in signals and group.position and group.position.buffer not in self._ready:
                self._request_actions(group)

    def on_buffer_free(self, buffer: int) -> None:
        self._releases[buffer] += 1
        if self._releases[buffer] == self._mapping.policies:
            self._releases[buffer] = 0
            self._freed.append(buffer)

    def on_actions_ready(self, buffer: int) -> None:
        self._ready.append(buffer)

    def handle_command(self, command: Command) -> None:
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
            self.event_loop.report(EnvCallMade(call.number))
        if self._balance.must_pause(self._worker):
            with self.timed(YIELDING):
                time.sleep(YIELDING_POLL_SECONDS)
        elif self._ready:
            self._step(self._ready.popleft())
        while self._freed:
            buffer = self._freed.popleft()
            self._groups[self._buffers.group_of(buffer)].give_back(buffer)
        for group in self._groups.values():
            if group.begin():
                self._request_actions(group)
        self._balance.note(self._worker, any(group.position for group in self._groups.values()))
        return bool(self._ready)

    def close(self) -> None:
        for group in self._groups.values():
            group.envs.close()

    def _step(self, buffer: int) -> None:
        group = self._groups[index := self._buffers.group_of(buffer)]
        if self._reseeds and group.position:
            seed_global_generators(self._buffers.seed_at(*group.position))
        with self.timed(STEPPING):
            self._ended[index] += group.step()
        if group.position is not None:
            self._request_actions(group)
        else:
            self._submit_buffer(buffer, group)

    def _submit_buffer(self, buffer: int, group: RolloutGroup) -> None:
        index = self._buffers.group_of(buffer)
        rows = self._buffers[buffer]
        reports = self._ages[index].after_rollout(rows, self._ended[index], self._mapping.policies)
        self._ended[index] = []
        env_log = group.envs.take_log()
        matchmaker = group.matchmaker
        for policy, episodes in enumerate(reports):
            steps = math.prod(rows.valid[self._buffers.decisions_of(policy, buffer, slice(None))].shape)
            self.event_loop.report(Filled(policy, buffer, steps, episodes, env_log))
            self.emit(f"buffer_full:{policy}", buffer)
        if matchmaker.results:
            self.event_loop.report(GameResults(matchmaker.results))
            matchmaker.results = []

    def _report_rebuild(self, fault: str, error: BaseException | None) -> None:
        self.event_loop.report(Failed(f"lost {fault}", "recovered", SentException(error)))

    def _request_actions(self, group: RolloutGroup) -> None:
        assert group.position is not None
        self.emit("actions_needed", *group.position)
