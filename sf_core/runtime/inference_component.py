"""The component that chooses actions, in a process of its own or beside the envs."""

from collections.abc import Collection, Iterator

from sf_core.envs.seeds import seed_after
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import make_repeatable
from sf_core.runtime.component import Component
from sf_core.runtime.job import ModelRecipe
from sf_core.runtime.station import Station
from sf_core.runtime.time_report import ACTING
from sf_core.sampling.inference import Actor
from sf_core.sampling.rollout import Position
from sf_core.sampling.trajectories import TrajectorySlots


class InferenceComponent(Component):
    """Answers every waiting request in one pass, with the newest weights."""

    def __init__(
        self,
        station: Station,
        recipe: ModelRecipe,
        slots: TrajectorySlots,
        weights: SharedWeights,
        seed: int,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(station)
        self._recipe, self._slots, self._weights, self._seed = recipe, slots, weights, seed
        self._cuda_graphs = cuda_graphs
        self._waiting: list[Position] = []

    def start(self) -> Iterator[str]:
        yield "building the model"
        self._actors = [self._new_actor()]

    def on_actions_needed(self, slot: int, step: int) -> None:
        self._waiting.append(Position(slot, step))

    def on_connected(self, signals: Collection[str]) -> None:
        self._waiting = [position for position in self._waiting if self._reply_to(position) not in signals]

    def work(self) -> bool:
        if self._waiting:
            self._act(self._waiting)
            for position in self._waiting:
                self.send(self._reply_to(position), position.slot)
            self._waiting.clear()
        return False

    def _act(self, positions: list[Position]) -> None:
        (actor,) = self._actors
        with self.timed("loading weights"):
            actor.version = self._weights.refresh(actor.model, actor.version)
        with self.timed(ACTING):
            actor.act(positions)

    def _new_actor(self) -> Actor:
        model, seed = self._recipe.build(), seed_after(self._seed, self.station.restarts)
        return Actor(model, self._slots, self._recipe.device, seed, cuda_graphs=self._cuda_graphs)

    def _reply_to(self, position: Position) -> str:
        return f"actions_ready:{self._slots.group_of(position.slot)}"


class RepeatableInference(InferenceComponent):
    """Answers each request alone, with the weights and the seed that the learner chose for its slot."""

    def start(self) -> Iterator[str]:
        make_repeatable(self._recipe.device)
        self._playing: dict[int, int] = {}  # the version of each group
        yield from super().start()

    def _act(self, positions: list[Position]) -> None:
        for position in positions:
            with self.timed("loading weights"):
                actor = self._actor_for(position.slot)
            with self.timed(ACTING):
                actor.generator.manual_seed(self._slots.seed_at(*position))
                actor.act([position])

    def _actor_for(self, slot: int) -> Actor:
        """Groups can be a version apart. Each version in play keeps a model, to spare a load at every step."""
        version = self._playing[self._slots.group_of(slot)] = self._slots.version_of(slot)
        for actor in self._actors:
            if actor.version == version:
                return actor
        spare = next((actor for actor in self._actors if actor.version not in self._playing.values()), None)
        if spare is None:
            self._actors.append(spare := self._new_actor())
        spare.version = self._weights.load(spare.model, version)
        return spare
