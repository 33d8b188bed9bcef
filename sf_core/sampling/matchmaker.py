"""Seating players in one group of envs, and noting how their games end."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.adapters import Finished
from sf_core.envs.batch import EnvBatch
from sf_core.envs.episodes import objective_of
from sf_core.sampling.policy_mapping import Roster
from sf_core.sampling.scoreboard import Scoreboard


class Standing(NamedTuple):
    policy: int
    frozen_at: int | None  # the frames of a past version
    objective: float


class Matchmaker:
    """`pool_of` gives the frames of the version in each place of a policy's pool, negative where there is none."""

    def __init__(
        self,
        envs: EnvBatch,
        roster: Roster = Roster(),  # noqa: B008
        group: int = 0,
        seed: int = 0,
        pool_of: Callable[[int], Sequence[int]] = lambda policy: (),
    ) -> None:
        self.players = [0] * envs.width  # of each slot
        self.results: list[list[Standing]] = []  # of games between different players, until they are taken
        self._envs, self._roster, self._pool_of = envs, roster, pool_of
        self._seats = len(roster.candidates)
        self._first_game = group * envs.width // self._seats
        self._random, self._scoreboard = random.Random(seed), Scoreboard()
        self._frozen_at: dict[int, int] = {}  # by slot, for each that a past version holds
        self._shaping: dict[int, Any] = {}  # by policy
        self._favourite = 0.0
        for first in range(0, envs.width, self._seats):
            self._seat(first)

    def change_opponent(self) -> None:
        """Each player in a group costs a pass of its own. So the games that begin until the next call share one."""
        if self._roster.pool:
            self._favourite = self._random.random()

    def shape_rewards(self, policy: int, scheme: Any) -> None:
        self._shaping[policy] = scheme
        self._apply_shaping(range(self._envs.width))

    def after_step(self, finished: Finished, starts: np.ndarray) -> bool:
        """Returns whether any seat has changed hands. `starts` are the slots with no episode under way."""
        self._apply_shaping(self._envs.rebuilt_slots)
        if self._seats == 1:
            return False
        self._scoreboard.note(finished)
        self._scoreboard.close(self._envs.rebuilt_slots, self.players)
        ended = self._envs.ended_games()
        for first in ended:
            seats = range(first, first + self._seats)
            self._record(seats)
            if starts[first : seats.stop].all():
                self._seat(first)
                self._apply_shaping(seats)
        return bool(ended)

    def _seat(self, first: int) -> None:
        roster, draw, game = self._roster, self._random, self._first_game + first // self._seats
        seated = [draw.choice(own) if roster.mixes else own[game % len(own)] for own in roster.candidates]
        frozen: list[int] = []
        if roster.pool and draw.random() < roster.past_share:
            learning = draw.randrange(self._seats)  # with its team, if there are teams
            team = [seat for seat, policy in enumerate(seated) if policy == seated[learning]]
            frozen = [seat for seat in range(self._seats) if seat not in (team if roster.has_roles else [learning])]
        for seat, policy in enumerate(seated):
            self.players[first + seat] = policy
            self._frozen_at.pop(first + seat, None)
            places = [each for each in enumerate(self._pool_of(policy)) if each[1] >= 0] if seat in frozen else []
            if places:
                place, self._frozen_at[first + seat] = places[int(self._favourite * len(places))]
                self.players[first + seat] = roster.past(policy, place)

    def _record(self, seats: range) -> None:
        standings = []
        for player, episode in self._scoreboard.close(seats, self.players).items():
            policy, place = self._roster.origin(player)
            frozen_at = self._frozen_at.get(self.players.index(player, seats.start))
            if place is not None and self._pool_of(policy)[place] != frozen_at:
                return  # a newer version took its place during the game
            standings.append(Standing(policy, frozen_at, objective_of(episode)))
        if len(standings) > 1:
            self.results.append(standings)

    def _apply_shaping(self, slots: Sequence[int]) -> None:
        for slot in slots if self._shaping else ():
            policy, _ = self._roster.origin(self.players[slot])
            if (scheme := self._shaping.get(policy, self._envs.spec.reward_shaping)) is not None:
                self._envs.shape_rewards(slot, scheme)
