"""The worker that chooses actions, in a process of its own or beside the envs."""

import traceback
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from sf_core.compiling.compiler import Compiler
from sf_core.errors import RunError, UsageError, describe_shortage, is_cuda_error
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import working_on
from sf_core.processes.event_loop import ACTING, Loop, Worker
from sf_core.sampling.actor import Actor
from sf_core.sampling.matchmaker import PolicyMapping
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import NOT_YET, RolloutBuffers
from sf_core.workers.messages import ModelFactory


class InferenceWorker(Worker):
    """Answers every waiting request in one pass for each player, with the newest weights."""

    deterministic = False

    def __init__(
        self,
        event_loop: Loop,
        buffers: RolloutBuffers,
        mapping: PolicyMapping,
        factories: Sequence[ModelFactory],  # These three have an item for each policy.
        weights: Sequence[SharedWeights],
        pools: Sequence[SharedWeights],
        compiler: Compiler,
    ) -> None:
        super().__init__(event_loop)
        self._buffers = buffers
        self._mapping = mapping
        self._factories = factories
        self._weights = weights
        self._pools = pools
        self._compiler = compiler
        self._waiting: list[Position] = []

    def start(self) -> Iterator[str]:
        yield "building the model"
        factory = self._factories[0]
        self.cleanup.enter_context(working_on(factory.device, self.deterministic, factory.tf32))
        self._actors = {policy: [self._new_actor(policy)] for policy in range(self._mapping.policies)}

    def on_actions_needed(self, buffer: int, step: int) -> None:
        self._waiting.append(Position(buffer, step))

    def on_connected(self, signals: Collection[str]) -> None:
        self._waiting = [position for position in self._waiting if self._reply_to(position) not in signals]

    def work(self) -> bool:
        if ready := self._take_ready():
            requests = defaultdict(list)
            for position in ready:
                for player in self._buffers.players_at(*position):
                    requests[player].append(position)
            try:
                for player, positions in requests.items():
                    self._act(player, positions)
            except Exception as error:
                if isinstance(error, RunError | UsageError) or is_cuda_error(error) or describe_shortage(error):
                    raise
                # A new process would run the same model, so this is no cause for a restart.
                raise RunError(f"The model failed to choose actions:\n{traceback.format_exc().rstrip()}") from error
            for position in ready:
                self.emit(self._reply_to(position), position.buffer)
        return False

    def on_weights_ready(self) -> None:
        """Do nothing: any signal is followed by `work`, which looks at the requests again."""

    def _take_ready(self) -> list[Position]:
        ready = self._waiting
        self._waiting = []
        return ready

    def _act(self, player: int, positions: list[Position]) -> None:
        policy, pool_index = self._mapping.origin(player)
        (actor,) = self._actors.get(player) or self._actors.setdefault(player, [self._new_actor(player)])
        if pool_index is not None:
            with self.timed("loading weights"):
                actor.version = self._pools[policy].follow(pool_index, actor.model, actor.version)
        elif self._weights[policy].has_newer(actor.version):
            with self.timed("loading weights"):
                actor.version = self._weights[policy].refresh(actor.model, actor.version)
        with self.timed(ACTING):
            actor.act(positions)

    def _new_actor(self, player: int) -> Actor:
        policy, _ = self._mapping.origin(player)
        factory = self._factories[policy]
        kind = self._mapping.kinds[policy]
        compiler = self._compiler.calling(self.event_loop.is_out_of_time)
        return Actor(factory.build(), self._buffers, factory.device, player, kind, compiler)

    def _reply_to(self, position: Position) -> str:
        return f"actions_ready:{self._buffers.group_of(position.buffer)}"


class DeterministicInferenceWorker(InferenceWorker):
    """Answers each request alone, with the weights that the learner chose for its buffer."""

    deterministic = True

    def start(self) -> Iterator[str]:
        self._playing: dict[int, dict[int, int]] = defaultdict(dict)  # It has each policy's version in each group.
        # It maps a player and a buffer to the step, and its actor.
        self._next: dict[tuple[int, int], tuple[int, Actor]] = {}
        self._middle = (self._buffers.rollout + 1) // 2  # A buffer's weights may change at this step.
        yield from super().start()

    def _take_ready(self) -> list[Position]:
        ready = self._waiting
        self._waiting = []
        for position in [each for each in ready if each.step == self._middle]:
            if self._buffers.version_of(position.buffer, 0, position.step) == NOT_YET:
                ready.remove(position)
                self._waiting.append(position)
        return ready

    def _act(self, player: int, positions: list[Position]) -> None:
        for position in positions:
            buffer, step = position
            expected, actor = self._next.pop((player, buffer), (None, None))
            if actor is None or step != expected or step == self._middle or self._buffers.mixed:
                with self.timed("loading weights"):
                    actor = self._actor_for(player, buffer, step)
            with self.timed(ACTING):
                actor.act([position])
            self._next[player, buffer] = step + 1, actor

    def _actor_for(self, policy: int, buffer: int, step: int) -> Actor:
        """Return an actor with this step's version. Each version in play keeps one, to spare a load at each step."""
        actors = self._actors[policy]
        playing = self._playing[policy]
        version = self._buffers.version_of(buffer, policy, step)
        playing[self._buffers.group_of(buffer)] = version
        for actor in actors:
            if actor.version == version:
                return actor
        spare = next((actor for actor in actors if actor.version not in playing.values()), None)
        if spare is None:
            actors.append(spare := self._new_actor(policy))
        spare.version = self._weights[policy].load(spare.model, version)
        return spare
