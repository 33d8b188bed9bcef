"""Which policies may play which agents."""

import fnmatch
from dataclasses import dataclass
from typing import Any

from sf_core.config.sections import MOST_POLICIES, PoliciesConfig
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError


@dataclass(frozen=True)
class PolicyMapping:
    """Which policies may play each agent, and how players are numbered.

    A player is a live policy or a past version of one. The policies come first, then each policy's opponent pool.
    """

    candidates: tuple[tuple[int, ...], ...] = ((0,),)  # by agent index: the policies that may play it
    kinds: tuple[int, ...] = (0,)  # by policy: the kind of agent that it plays
    mixes: bool = False  # whether policies are drawn anew for each game, rather than fixed
    pool: int = 0  # the size of each policy's opponent pool
    past_share: float = 0.0  # the share of games played against past versions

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
            each for each in range(self.policies) if all((each in own) == (policy in own) for own in self.candidates)
        ]


def make_policy_mapping(config: PoliciesConfig, spec: EnvSpec) -> PolicyMapping:
    """Build the mapping from the flags, and check that it fits the env's agents."""
    agent_kinds, count = spec.agent_kinds, config.num_policies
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
        played = {agent_kinds[agent_index]: agent_index for agent_index, own in enumerate(candidates) if policy in own}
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
        found = dict.fromkeys(named, tuple(sorted(set(policies)))) | found  # the first that matches wins
    if missing := [agent for agent in agents if agent not in found]:
        raise UsageError(f"--policy_mapping leaves out {' '.join(missing)}. Give each a policy, or end with '*=0'.")
    return [found[agent] for agent in agents]
