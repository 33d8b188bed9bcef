"""Envs that play numbered episodes. With one seed, episode N is the same whichever env plays it, among how many."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sf_core.envs.adapters import FinishedEpisodes, StepOutputs
from sf_core.envs.batch import EnvBatch, EnvFactory, Member, OnFault
from sf_core.envs.copy_scores import Diverged
from sf_core.envs.family import EnvContext
from sf_core.envs.seeds import GlobalGenerators, derive_seeds, own_randomness, seed_after
from sf_core.envs.spec import EnvSpec

ENDLESS = sys.maxsize


def rounds_needed(episodes: int, spec: EnvSpec) -> int:
    return -(-episodes // spec.games)


def share_of_rounds(episodes: int, spec: EnvSpec, env: int, envs: int) -> range:
    """Return the rounds that one of several envs plays. Taking the first episodes to end would favour short ones."""
    return range(env, rounds_needed(episodes, spec), envs)


@dataclass
class Round:
    """One reset of an env with a seed, and the first episode after it of each of the env's parallel games."""

    number: int
    seed: int
    unfinished: set[int]  # These games of the env have an episode to play. The last round may need only some.
    generators: AbstractContextManager[None]


class NumberedEnvs(EnvBatch):
    """A batch in which each env plays its share of `episodes` in rounds, and then stands still.

    An env of G parallel games plays episodes G * R to G * R + G - 1 in round R. `rounds` has each env's current one.
    A round has global generators of its own, at some microseconds a step, unless the envs `share_generators`.
    """

    def __init__(
        self,
        spec: EnvSpec,
        episodes: int,
        shares: Sequence[range],
        seed: int,
        on_fault: OnFault | None = None,
        busy: np.ndarray | None = None,
        share_generators: bool = False,
    ) -> None:
        super().__init__(spec, len(shares), on_fault, busy)
        self.numbers: dict[int, int] = {}  # It numbers the episodes of the last step, by their games' first indices.
        self._episodes = episodes
        self._shares = shares
        self._seed = seed
        self._share_generators = share_generators
        self.rounds = [self._round(share[0]) for share in shares]

    @property
    def done(self) -> bool:
        return not any(each.unfinished for each in self.rounds)

    def add(self, make_env: EnvFactory, context: EnvContext, random_steps: int = 0) -> None:
        """Build the next env. Its first round gives it its seed."""
        seed = self.rounds[len(self._members)].seed
        with own_randomness(seed):
            super().add(make_env, replace(context, seed=seed))

    def restart(self) -> None:
        self.rounds = [self._round(share[0]) for share in self._shares]
        super().restart()

    def _round(self, number: int) -> Round:
        (seed,) = derive_seeds(self._seed, number, "episode", 1)
        games = min(self.spec.games, self._episodes - number * self.spec.games)
        return Round(
            number, seed, set(range(games)), nullcontext() if self._share_generators else GlobalGenerators(seed)
        )

    def _round_of(self, member: Member) -> Round:
        return self.rounds[member.first_index // self.spec.num_agents]

    def _reset_env(self, member: Member, into: StepOutputs) -> None:
        member.adapter.resets_itself = False
        current = self._round_of(member)
        with current.generators:
            member.reset(current.seed, into)

    def _step_env(self, member: Member, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        current = self._round_of(member)
        if not current.unfinished:
            member.adapter.game_over = False
            return
        with current.generators:
            member.adapter.step(action, out, finished)
        # Scoring the copy's next episode instead would flatter a policy that makes copies diverge.
        diverged = member.adapter.diverged
        if diverged and any(index - member.first_index in current.unfinished for index in diverged):
            raise Diverged("gave NaN or infinity in one of its copies.")

    def _rebuild(self, member: Member, fault: str, error: BaseException | None, out: StepOutputs) -> None:
        # The same seed might bring the same fault.
        current = self._round_of(member)
        current.seed = seed_after(current.seed, 1)
        super()._rebuild(member, fault, error, out)

    def _step_envs(self, actions: np.ndarray, out: StepOutputs) -> FinishedEpisodes:
        finished = super()._step_envs(actions, out)
        self.numbers = {}
        for index in self.ended_games() if self.spec.agents else [index for index, _ in finished]:
            env, game = divmod(index, self.spec.num_agents)
            current = self.rounds[env]
            if game in current.unfinished:
                current.unfinished.remove(game)
                self.numbers[index] = current.number * self.spec.games + game
        for env in {index // self.spec.num_agents for index in self.numbers}:
            if not self.rounds[env].unfinished:
                self._begin_next_round(env, out)
        return finished

    def _begin_next_round(self, env: int, out: StepOutputs) -> None:
        share = self._shares[env]
        if (number := self.rounds[env].number + share.step) not in share:
            return
        self.rounds[env] = self._round(number)
        member = self._members[env]
        # This also cuts short the further episodes that some games of a vector env have begun.
        out.terminated[member.adapter.indices] |= ~out.truncated[member.adapter.indices]
        try:
            self._reset_env(member, out)
        except (Exception, SystemExit) as error:
            self._rebuild(member, self._describe_fault(member, error), error, out)
