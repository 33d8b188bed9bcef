"""Assigning players to the agents of one env group, and recording the results of their games."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.adapters import FinishedEpisodes
from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import objective_of
from sf_core.sampling.policy_mapping import PolicyMapping
from sf_core.sampling.scoreboard import Scoreboard


class PlayerResult(NamedTuple):
    """One player's score in a finished game."""

    policy: int
    frozen_at: int | None  # the env steps at which a past version was saved; None for the live policy
    objective: float


class Matchmaker:
    """Chooses the player of each agent for every game, and applies its policy's reward shaping.

    A player is a live policy or a past version of one. `pool_of(policy)` lists the env steps of the version at each
    index of the policy's opponent pool, negative where there is none.
    """

    def __init__(
        self,
        envs: EnvBatch,
        mapping: PolicyMapping = PolicyMapping(),  # noqa: B008
        group: int = 0,
        seed: int = 0,
        pool_of: Callable[[int], Sequence[int]] = lambda policy: (),
    ) -> None:
        self.players = [0] * envs.width  # by batch index
        self.results: list[list[PlayerResult]] = []  # of games between different players, until they are taken
        self._envs, self._mapping, self._pool_of = envs, mapping, pool_of
        self._num_agents = len(mapping.candidates)
        self._first_game = group * envs.width // self._num_agents
        self._random, self._scoreboard = random.Random(seed), Scoreboard()
        self._frozen_at: dict[int, int] = {}  # by batch index, for agents played by a past version
        self._shaping: dict[int, Any] = {}  # by policy
        self._opponent_draw = 0.0
        for first in range(0, envs.width, self._num_agents):
            self._assign_players(first)

    def change_opponent(self) -> None:
        """Draw the past version that new games use until the next call.

        They share one because each distinct player in a group costs a forward pass.
        """
        if self._mapping.pool:
            self._opponent_draw = self._random.random()

    def shape_rewards(self, policy: int, scheme: Any) -> None:
        """Set a policy's reward shaping, for the agents that it plays now and later."""
        self._shaping[policy] = scheme
        self._apply_shaping(range(self._envs.width))

    def after_step(self, finished: FinishedEpisodes, starts: np.ndarray) -> bool:
        """Record the games that ended and assign players to the next. Returns whether `players` may have changed.

        `starts`, [agents], is true for agents with no episode in progress.
        """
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
                self._assign_players(first)
                self._apply_shaping(agents)
        return bool(ended)

    def _assign_players(self, first: int) -> None:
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
            opponents = (
                [each for each in enumerate(self._pool_of(policy)) if each[1] >= 0] if agent_index in frozen else []
            )
            if opponents:
                pool_index, self._frozen_at[first + agent_index] = opponents[int(self._opponent_draw * len(opponents))]
                self.players[first + agent_index] = mapping.past(policy, pool_index)

    def _record(self, agents: range) -> None:
        results = []
        for player, episode in self._scoreboard.close(agents, self.players).items():
            policy, pool_index = self._mapping.origin(player)
            frozen_at = self._frozen_at.get(self.players.index(player, agents.start))
            if pool_index is not None and self._pool_of(policy)[pool_index] != frozen_at:
                return  # a newer version replaced it during the game
            results.append(PlayerResult(policy, frozen_at, objective_of(episode)))
        if len(results) > 1:
            self.results.append(results)

    def _apply_shaping(self, indices: Sequence[int]) -> None:
        for index in indices if self._shaping else ():
            policy, _ = self._mapping.origin(self.players[index])
            if (scheme := self._shaping.get(policy, self._envs.spec.reward_shaping)) is not None:
                self._envs.shape_rewards(index, scheme)
