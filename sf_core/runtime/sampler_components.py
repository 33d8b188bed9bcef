"""The components that collect experience. A signal names a slot and a step; the data stays in shared memory."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from signal_slot.signal_slot import EventLoop

from sf_core.envs.batch import EnvBatch
from sf_core.envs.context import EnvContext
from sf_core.envs.episodes import Episode
from sf_core.envs.probe import probe_env
from sf_core.envs.seeds import seed_global_generators
from sf_core.envs.spec import EnvSpec
from sf_core.learning.weights import SharedWeights
from sf_core.runtime.balance import CpuBalance
from sf_core.runtime.job import ModelRecipe
from sf_core.runtime.messages import CallEnvs, Command, Probed, Sampled
from sf_core.runtime.portable import PortableFactory
from sf_core.runtime.station import Component
from sf_core.runtime.time_report import ACTING, LENDING, STEPPING
from sf_core.sampling.inference import Actor
from sf_core.sampling.rollout import Position, RolloutGroup
from sf_core.sampling.trajectories import TrajectorySlots

LENDING_POLL_SECONDS = 0.004


class EnvStart(NamedTuple):
    context: EnvContext
    random_steps: int


class ProbeComponent(Component):
    """Tries the env, so that no user's env is ever built, or crashes, inside the runner."""

    def __init__(self, loop: EventLoop, make_env: PortableFactory, rescale_actions: bool) -> None:
        super().__init__(loop, "probe")
        self._make_env, self._rescale_actions = make_env, rescale_actions

    def start(self) -> Iterator[str]:
        yield "trying the env"
        self.report(Probed(probe_env(self._make_env, self._rescale_actions)))


class RolloutComponent(Component):
    """Steps whichever of its groups has its actions, while the others wait for theirs."""

    def __init__(
        self,
        loop: EventLoop,
        worker: int,
        make_env: PortableFactory,
        spec: EnvSpec,
        slots: TrajectorySlots,
        starts: dict[int, list[EnvStart]],  # the envs of each group
        balance: CpuBalance,
        episode_window: int,
    ) -> None:
        super().__init__(loop, f"rollout {worker}")
        self._worker, self._balance = worker, balance
        self._make_env, self._spec, self._slots, self._starts = make_env, spec, slots, starts
        self._groups: dict[int, RolloutGroup] = {}
        self._ready: deque[int] = deque()
        self._freed: deque[int] = deque()
        self._episodes: deque[Episode] = deque(maxlen=episode_window)  # the runner would keep no more
        self._calls: deque[CallEnvs] = deque()  # held until every env exists

    def start(self) -> Iterator[str]:
        for group, starts in self._starts.items():
            self._groups[group] = RolloutGroup(EnvBatch(self._spec, len(starts)), self._slots)
        envs = [(group, start) for group, starts in self._starts.items() for start in starts]
        for number, (group, start) in enumerate(envs, 1):
            yield f"env {number} of {len(envs)}"
            seed_global_generators(start.context.seed)
            self._groups[group].envs.add(self._make_env, *start)

    def on_slot_free(self, slot: int) -> None:
        self._freed.append(slot)

    def on_actions_ready(self, slot: int) -> None:
        self._ready.append(slot)

    def obey(self, command: Command) -> None:
        if isinstance(command, CallEnvs):
            self._calls.append(command)

    def work(self) -> bool:
        while self._calls:
            call = self._calls.popleft()
            for group in self._groups.values():
                group.envs.call(call.method, call.arguments.value)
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
        with self.timed(STEPPING):
            self._episodes += group.step()
        if group.position is not None:
            self._request_actions(group)
        else:
            self.report(Sampled(self._slots.rollout * self._slots.width, list(self._episodes)))
            self._episodes.clear()
            self.send("slot_full", slot)

    def _request_actions(self, group: RolloutGroup) -> None:
        assert group.position is not None
        self.send("actions_needed", *group.position)


class InferenceComponent(Component):
    """Answers every waiting request in one pass, with the newest weights."""

    def __init__(
        self,
        loop: EventLoop,
        name: str,
        recipe: ModelRecipe,
        slots: TrajectorySlots,
        weights: SharedWeights,
        seed: int,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(loop, name)
        self._recipe, self._slots, self._weights, self._seed = recipe, slots, weights, seed
        self._cuda_graphs = cuda_graphs
        self._waiting: list[Position] = []

    def start(self) -> Iterator[str]:
        yield "building the model"
        model, device = self._recipe.build(), self._recipe.device
        self._actor = Actor(model, self._slots, device, self._seed, cuda_graphs=self._cuda_graphs)

    def on_actions_needed(self, slot: int, step: int) -> None:
        self._waiting.append(Position(slot, step))

    def work(self) -> bool:
        if self._waiting:
            with self.timed("loading weights"):
                self._actor.version = self._weights.refresh(self._actor.model, self._actor.version)
            with self.timed(ACTING):
                self._actor.act(self._waiting)
            for slot, _ in self._waiting:
                self.send(f"actions_ready:{self._slots.group_of(slot)}", slot)
            self._waiting.clear()
        return False
