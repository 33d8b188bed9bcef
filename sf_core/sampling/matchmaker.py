"""Seating players in one group of envs, and noting how their games end."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.adapters import Finished
from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import objective_of
from sf_core.sampling.policy_mapping import PolicyMapping
from sf_core.sampling.scoreboard import Scoreboard


class PlayerResult(NamedTuple):
    policy: int
    frozen_at: int | None  # the frames of a past version
    objective: float


class Matchmaker:
    """`pool_of` gives the frames of the version in each place of a policy's pool, negative where there is none."""

    def __init__(
        self,
        envs: EnvBatch,
        mapping: PolicyMapping = PolicyMapping(),  # noqa: B008
        group: int = 0,
        seed: int = 0,
        pool_of: Callable[[int], Sequence[int]] = lambda policy: (),
    ) -> None:
        self.players = [0] * envs.width  # of each slot
        self.results: list[list[PlayerResult]] = []  # of games between different players, until they are taken
        self._envs, self._mapping, self._pool_of = envs, mapping, pool_of
        self._num_agents = len(mapping.candidates)
        self._first_game = group * envs.width // self._num_agents
        self._random, self._scoreboard = random.Random(seed), Scoreboard()
        self._frozen_at: dict[int, int] = {}  # by slot, for each that a past version holds
        self._shaping: dict[int, Any] = {}  # by policy
        self._favourite = 0.0
        for first in range(0, envs.width, self._num_agents):
            self._seat(first)

    def change_opponent(self) -> None:
        """Each player in a group costs a pass of its own. So the games that begin until the next call share one."""
        if self._mapping.pool:
            self._favourite = self._random.random()

    def shape_rewards(self, policy: int, scheme: Any) -> None:
        self._shaping[policy] = scheme
        self._apply_shaping(range(self._envs.width))

    def after_step(self, finished: Finished, starts: np.ndarray) -> bool:
        """Returns whether any seat has changed hands. `starts` are the slots with no episode under way."""
        self._apply_shaping(self._envs.rebuilt_indices)
        if self._num_agents == 1:
            return False
        self._scoreboard.note(finished)
        self._scoreboard.close(self._envs.rebuilt_indices, self.players)
        ended = self._envs.ended_games()
        for first in ended:
            agents = range(first, first + self._num_agents)
            self._record(agents)
            if starts[first : agents.stop].all():
                self._seat(first)
                self._apply_shaping(agents)
        return bool(ended)

    def _seat(self, first: int) -> None:
        mapping, draw, game = self._mapping, self._random, self._first_game + first // self._num_agents
        assigned = [draw.choice(own) if mapping.mixes else own[game % len(own)] for own in mapping.candidates]
        frozen: list[int] = []
        if mapping.pool and draw.random() < mapping.past_share:
            learning = draw.randrange(self._num_agents)  # with its team, if there are teams
            team = [agent_index for agent_index, policy in enumerate(assigned) if policy == assigned[learning]]
            frozen = [
                agent_index
                for agent_index in range(self._num_agents)
                if agent_index not in (team if mapping.has_roles else [learning])
            ]
        for agent_index, policy in enumerate(assigned):
            self.players[first + agent_index] = policy
            self._frozen_at.pop(first + agent_index, None)
            places = (
                [each for each in enumerate(self._pool_of(policy)) if each[1] >= 0] if agent_index in frozen else []
            )
            if places:
                place, self._frozen_at[first + agent_index] = places[int(self._favourite * len(places))]
                self.players[first + agent_index] = mapping.past(policy, place)

    def _record(self, agents: range) -> None:
        standings = []
        for player, episode in self._scoreboard.close(agents, self.players).items():
            policy, place = self._mapping.origin(player)
            frozen_at = self._frozen_at.get(self.players.index(player, agents.start))
            if place is not None and self._pool_of(policy)[place] != frozen_at:
                return  # a newer version took its place during the game
            standings.append(PlayerResult(policy, frozen_at, objective_of(episode)))
        if len(standings) > 1:
            self.results.append(standings)

    def _apply_shaping(self, indices: Sequence[int]) -> None:
        for index in indices if self._shaping else ():
            policy, _ = self._mapping.origin(self.players[index])
            if (scheme := self._shaping.get(policy, self._envs.spec.reward_shaping)) is not None:
                self._envs.shape_rewards(index, scheme)
