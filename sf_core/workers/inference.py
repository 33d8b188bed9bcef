"""The component that chooses actions, in a process of its own or beside the envs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from sf_core.envs.seeds import seed_after
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import working_on
from sf_core.monitor.time_report import ACTING
from sf_core.processes.event_loop import Station
from sf_core.processes.worker import Component
from sf_core.sampling.inference import Actor
from sf_core.sampling.policy_mapping import Roster
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import TrajectorySlots
from sf_core.training.job import ModelRecipe


class InferenceComponent(Component):
    """Answers every waiting request in one pass for each player, with the newest weights."""

    repeatable = False

    def __init__(
        self,
        station: Station,
        slots: TrajectorySlots,
        roster: Roster,
        recipes: Sequence[ModelRecipe],  # these three have an item for each policy
        weights: Sequence[SharedWeights],
        pools: Sequence[SharedWeights],
        seed: int,
        cuda_graphs: bool,
    ) -> None:
        super().__init__(station)
        self._slots, self._roster, self._recipes, self._weights, self._pools = slots, roster, recipes, weights, pools
        self._seed, self._cuda_graphs = seed, cuda_graphs
        self._waiting: list[Position] = []

    def start(self) -> Iterator[str]:
        yield "building the model"
        self.cleanup.enter_context(working_on(self._recipes[0].device, self.repeatable))
        self._actors = {policy: [self._new_actor(policy)] for policy in range(self._roster.policies)}

    def on_actions_needed(self, slot: int, step: int) -> None:
        self._waiting.append(Position(slot, step))

    def on_connected(self, signals: Collection[str]) -> None:
        self._waiting = [position for position in self._waiting if self._reply_to(position) not in signals]

    def work(self) -> bool:
        if self._waiting:
            requests = defaultdict(list)
            for position in self._waiting:
                for player in self._slots.players_at(*position):
                    requests[player].append(position)
            for player, positions in requests.items():
                self._act(player, positions)
            for position in self._waiting:
                self.send(self._reply_to(position), position.slot)
            self._waiting.clear()
        return False

    def _act(self, player: int, positions: list[Position]) -> None:
        policy, place = self._roster.origin(player)
        with self.timed("loading weights"):
            (actor,) = self._actors.get(player) or self._actors.setdefault(player, [self._new_actor(player)])
            if place is None:
                actor.version = self._weights[policy].refresh(actor.model, actor.version)
            else:
                actor.version = self._pools[policy].follow(place, actor.model, actor.version)
        with self.timed(ACTING):
            actor.act(positions)

    def _new_actor(self, player: int) -> Actor:
        policy, _ = self._roster.origin(player)
        recipe, seed = self._recipes[policy], _of_player(seed_after(self._seed, self.station.restarts), player)
        kind = self._roster.kinds[policy]
        return Actor(recipe.build(), self._slots, recipe.device, seed, player, kind, self._cuda_graphs)

    def _reply_to(self, position: Position) -> str:
        return f"actions_ready:{self._slots.group_of(position.slot)}"


class RepeatableInference(InferenceComponent):
    """Answers each request alone, with the weights and the seed that the learner chose for its slot."""

    repeatable = True

    def start(self) -> Iterator[str]:
        self._playing: dict[int, dict[int, int]] = defaultdict(dict)  # each policy's version in each group
        yield from super().start()

    def _act(self, player: int, positions: list[Position]) -> None:
        for position in positions:
            with self.timed("loading weights"):
                actor = self._actor_for(player, position.slot)
            with self.timed(ACTING):
                actor.generator.manual_seed(_of_player(self._slots.seed_at(*position), player))
                actor.act([position])

    def _actor_for(self, policy: int, slot: int) -> Actor:
        """Groups can be a version apart. Each version in play keeps a model, to spare a load at every step."""
        actors, playing = self._actors[policy], self._playing[policy]
        version = playing[self._slots.group_of(slot)] = self._slots.version_of(slot, policy)
        for actor in actors:
            if actor.version == version:
                return actor
        spare = next((actor for actor in actors if actor.version not in playing.values()), None)
        if spare is None:
            actors.append(spare := self._new_actor(policy))
        spare.version = self._weights[policy].load(spare.model, version)
        return spare


def _of_player(seed: int, player: int) -> int:
    """The CPU's generator reads only the low 32 bits."""
    return (seed + player * 0x9E3779B9) % 2**32
