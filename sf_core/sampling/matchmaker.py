"""Which policies may play which agents, assigning them to an env group's games, and recording the results."""

import fnmatch
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sf_core.config.sections import MOST_POLICIES, PoliciesConfig
from sf_core.envs.adapters import FinishedEpisodes
from sf_core.envs.batch import EnvBatch
from sf_core.envs.infos import Episode, mean_episode, objective_of
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError


@dataclass(frozen=True)
class PolicyMapping:
    """Which policies may play each agent, and how players are numbered.

    A player is a live policy or a past version of one. The policies come first, then each policy's opponent pool.
    """

    candidates: tuple[tuple[int, ...], ...] = ((0,),)  # Each agent index has the policies that may play it.
    kinds: tuple[int, ...] = (0,)  # Each policy has the kind of agent that it plays.
    mixes: bool = False  # If so, policies are drawn anew for each game.
    pool: int = 0  # This is the size of each policy's opponent pool.
    past_share: float = 0.0  # This share of the games is played against past versions.

    @property
    def policies(self) -> int:
        return len(self.kinds)

    @property
    def has_roles(self) -> bool:
        """Whether agents differ in the policies that may play them, as teams do."""
        return len(set(self.candidates)) > 1

    def past(self, policy: int, pool_index: int) -> int:
        """Return the player number of a past version in a policy's opponent pool."""
        return self.policies + policy * self.pool + pool_index

    def origin(self, player: int) -> tuple[int, int | None]:
        """Return a player's policy, and its index in the opponent pool, or None for the live policy."""
        return (player, None) if player < self.policies else divmod(player - self.policies, self.pool)

    def rivals(self, policy: int) -> list[int]:
        """Return the policies that play the same agents as `policy`, itself included."""
        return [
            each
            for each in range(self.policies)
            if all((each in choices) == (policy in choices) for choices in self.candidates)
        ]


def make_policy_mapping(config: PoliciesConfig, spec: EnvSpec) -> PolicyMapping:
    """Build the mapping from the flags, and check that it fits the env's agents."""
    agent_kinds = spec.agent_kinds
    count = config.num_policies
    if config.policy_mapping:
        candidates = _mapped(config.policy_mapping, [agent.name for agent in spec.agents])
        needed = 1 + max(map(max, candidates))
        if count and count < needed:
            raise UsageError(f"--policy_mapping names policy {needed - 1}. Raise --num_policies to {needed}.")
        count = count or needed
    else:
        count = count or len(spec.kinds)
        if count < len(spec.kinds):
            unlike = " and ".join(spec.agents[agent_kinds.index(kind)].name for kind in range(len(spec.kinds)))
            raise UsageError(
                f"{unlike} have unlike spaces, and need a policy each. Set --num_policies={len(spec.kinds)}."
            )
        candidates = [tuple(range(kind, count, len(spec.kinds))) for kind in agent_kinds]

    kinds: list[int] = []
    for policy in range(count):
        played = {
            agent_kinds[agent_index]: agent_index for agent_index, choices in enumerate(candidates) if policy in choices
        }
        if not played:
            raise UsageError(f"--policy_mapping gives policy {policy} no agent. Give it one, or lower --num_policies.")
        if len(played) > 1:
            unlike = " and ".join(spec.agents[agent_index].name for agent_index in played.values())
            raise UsageError(f"--policy_mapping gives policy {policy} to {unlike}, whose spaces differ. Part them.")
        kinds += played
    if config.self_play and len(agent_kinds) < 2:
        raise UsageError("--self_play needs an env of two agents or more. Leave it out.")
    mixes = config.pbt_mix_policies_in_one_env and len(agent_kinds) > 1
    return PolicyMapping(
        tuple(candidates), tuple(kinds), mixes, config.self_play_pool * config.self_play, config.self_play_share
    )


def _mapped(mapping: dict[str, Any], agents: list[str]) -> list[tuple[int, ...]]:
    if not agents:
        raise UsageError("--policy_mapping needs an env of several agents. Leave it out.")
    found: dict[str, tuple[int, ...]] = {}
    for pattern, value in mapping.items():
        policies = value if isinstance(value, list) else [value]
        if not policies or not all(type(each) is int and 0 <= each < MOST_POLICIES for each in policies):
            raise UsageError(f"--policy_mapping gives {pattern} {value!r:.60}. Give a policy's index, or a list.")
        named = [pattern] if pattern in agents else fnmatch.filter(agents, pattern)
        if not named:
            raise UsageError(f"--policy_mapping's {pattern!r} names no agent. Choose from: {' '.join(agents)}.")
        found = dict.fromkeys(named, tuple(sorted(set(policies)))) | found  # The first that matches wins.
    if missing := [agent for agent in agents if agent not in found]:
        raise UsageError(f"--policy_mapping leaves out {' '.join(missing)}. Give each a policy, or end with '*=0'.")
    return [found[agent] for agent in agents]


class Scoreboard:
    """Holds each agent's finished episodes until its game ends."""

    def __init__(self) -> None:
        self._episodes: dict[int, list[Episode]] = defaultdict(list)  # The keys are batch indices.

    def note(self, finished: FinishedEpisodes) -> None:
        """Store the episodes that ended in a step."""
        for index, episode in finished:
            self._episodes[index].append(episode)

    def close(self, indices: Iterable[int], players: Sequence[int]) -> dict[int, Episode]:
        """Remove the episodes at these batch indices and return each player's mean. `players` is by batch index."""
        played: dict[int, list[Episode]] = defaultdict(list)
        for index in indices:
            played[players[index]] += self._episodes.pop(index, [])
        return {player: mean_episode(episodes) for player, episodes in played.items() if episodes}


class PlayerResult(NamedTuple):
    """One player's score in a finished game."""

    policy: int
    frozen_at: int | None  # A past version was saved at this frame. It is None for the live policy.
    objective: float


class Matchmaker:
    """Chooses the player of each agent for every game, and applies its policy's reward shaping.

    A player is a live policy or a past version of one. `pool_of(policy)` lists the env steps of the version at each
    index of the policy's opponent pool, negative where there is none.
    """

    def __init__(
        self,
        envs: EnvBatch,
        mapping: PolicyMapping = PolicyMapping(),
        group: int = 0,
        seed: int = 0,
        pool_of: Callable[[int], Sequence[int]] = lambda policy: (),
    ) -> None:
        self.players = [0] * envs.width  # Each batch index has a player.
        # The results of games between different players wait here until they are taken.
        self.results: list[list[PlayerResult]] = []
        self._envs = envs
        self._mapping = mapping
        self._pool_of = pool_of
        self._num_agents = len(mapping.candidates)
        self._first_game = group * envs.width // self._num_agents
        self._random = random.Random(seed)
        self._scoreboard = Scoreboard()
        self._frozen_at: dict[int, int] = {}  # The keys are the batch indices of agents that a past version plays.
        self._shaping: dict[int, Any] = {}  # The keys are policies.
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
        mapping = self._mapping
        draw = self._random
        game = self._first_game + first // self._num_agents
        assigned = [
            draw.choice(choices) if mapping.mixes else choices[game % len(choices)] for choices in mapping.candidates
        ]
        frozen: list[int] = []
        if mapping.pool and draw.random() < mapping.past_share:
            learning = draw.randrange(self._num_agents)  # This agent's team learns too, if there are teams.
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
                return  # A newer version replaced it during the game.
            results.append(PlayerResult(policy, frozen_at, objective_of(episode)))
        if len(results) > 1:
            self.results.append(results)

    def _apply_shaping(self, indices: Sequence[int]) -> None:
        if not self._shaping:
            return
        for index in indices:
            policy, _ = self._mapping.origin(self.players[index])
            if (scheme := self._shaping.get(policy, self._envs.spec.reward_shaping)) is not None:
                self._envs.shape_rewards(index, scheme)
