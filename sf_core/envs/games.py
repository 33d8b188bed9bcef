"""The three conventions for an env of several agents, behind one interface. Agents are numbered by their seats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.adapters import agent_count
from sf_core.envs.infos import FINAL_OBSERVATION_KEYS, TIME_LIMIT_KEYS, first_of, is_list_of_infos
from sf_core.errors import EnvFault

ACTIVE = "is_active"  # in an agent's info: false lets it sit out the next step

Waiting = dict[int, tuple[Any, Mapping[str, Any]]]  # the observation and info of each agent that acts next


class Exit(NamedTuple):
    terminated: bool  # or else truncated
    observation: Any  # the final one; None if the env does not give it
    info: Mapping[str, Any]


VANISHED = Exit(True, None, {})


class Turn(NamedTuple):
    rewards: dict[int, float]
    exits: dict[int, Exit]
    over: bool  # then `waiting` is of the next game
    waiting: Waiting


class Game(ABC):
    def __init__(self, env: Any, agents: list[Any]) -> None:
        self.env, self.agents = env, agents
        self._indices = {agent: agent_index for agent_index, agent in enumerate(agents)}

    @abstractmethod
    def reset(self, seed: int | None = None) -> Waiting: ...

    @abstractmethod
    def step(self, action_of: Callable[[int], Any]) -> Turn: ...

    def space(self, name: str, agent: Any) -> Any:
        space = getattr(self.env, name, None)
        return space(agent) if callable(space) else space

    def _index_of(self, agent: Any) -> int:
        if agent not in self._indices:
            raise EnvFault(f"Agent {agent!r} is not among the env's possible_agents. List every one that can join.")
        return self._indices[agent]

    def _start_again(self, rewards: dict[int, float], exits: dict[int, Exit]) -> Turn:
        return Turn(rewards, dict.fromkeys(range(len(self.agents)), VANISHED) | exits, True, self.reset())


class ParallelGame(Game):
    """PettingZoo's parallel API."""

    def reset(self, seed: int | None = None) -> Waiting:
        observations, infos = _unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        self._live = list(self.env.agents)
        return self._waiting(observations, infos)

    def step(self, action_of: Callable[[int], Any]) -> Turn:
        result = self.env.step({self.agents[agent_index]: action_of(agent_index) for agent_index in self._acting})
        observations, rewards, terminations, truncations, infos = _unpack(result, "step", _FIVE)
        before, staying = self._live, self.env.agents
        self._live = [agent for agent in staying if not (terminations.get(agent) or truncations.get(agent))]
        exits = {
            self._index_of(agent): Exit(
                bool(terminations.get(agent) or not truncations.get(agent)),
                observations.get(agent),
                infos.get(agent, {}),
            )
            for agent in set(before).difference(self._live)
        }
        paid = {self._index_of(agent): reward for agent, reward in rewards.items()}
        return (
            Turn(paid, exits, False, self._waiting(observations, infos))
            if self._live
            else self._start_again(paid, exits)
        )

    def _waiting(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Waiting:
        self._acting = {
            self._index_of(agent): (observations[agent], infos.get(agent, {}))
            for agent in self._live
            if agent in observations and infos.get(agent, {}).get(ACTIVE, True)
        }
        return self._acting


class TurnBasedGame(Game):
    """PettingZoo's AEC API. What an agent earned since its last turn comes with its next, or with its exit."""

    def reset(self, seed: int | None = None) -> Waiting:
        self.env.reset(seed=seed)
        observation, *_, info = self.env.last()
        return {self._index_of(self.env.agent_selection): (observation, info)}

    def step(self, action_of: Callable[[int], Any]) -> Turn:
        env, rewards, exits = self.env, {}, dict[int, Exit]()
        env.step(action_of(self._index_of(env.agent_selection)))
        while env.agents:
            agent_index = self._index_of(env.agent_selection)
            observation, rewards[agent_index], terminated, truncated, info = env.last()
            if not (terminated or truncated):
                return Turn(rewards, exits, False, {agent_index: (observation, info)})
            if agent_index in exits:
                raise EnvFault("An agent that is done stays in env.agents. Have step call _was_dead_step for it.")
            exits[agent_index] = Exit(bool(terminated), observation, info)
            env.step(None)
        return self._start_again(rewards, exits)


class ListGame(Game):
    """Sample Factory's: a list with an item for each agent, idle or not, and the env resets itself."""

    def reset(self, seed: int | None = None) -> Waiting:
        self._unfinished = set(self.agents)
        observations, infos = _unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        return self._waiting(observations, self._each(infos))

    def step(self, action_of: Callable[[int], Any]) -> Turn:
        result = self.env.step([action_of(agent_index) for agent_index in self.agents])
        observations, rewards, terminated, truncated, infos = _unpack(result, "step", _FIVE)
        infos = self._each(infos)
        exits = {
            agent_index: Exit(
                bool(terminated[agent_index] and not first_of(TIME_LIMIT_KEYS, infos[agent_index])),
                first_of(FINAL_OBSERVATION_KEYS, infos[agent_index]),
                infos[agent_index],
            )
            for agent_index in self.agents
            if terminated[agent_index] or truncated[agent_index]
        }
        self._unfinished.difference_update(exits)
        if over := not self._unfinished:
            self._unfinished = set(self.agents)
        return Turn(dict(enumerate(rewards)), exits, over, self._waiting(observations, infos))

    def _each(self, infos: Any) -> list[Mapping[str, Any]]:
        return [infos] * len(self.agents) if isinstance(infos, Mapping) else infos

    def _waiting(self, observations: Any, infos: list[Mapping[str, Any]]) -> Waiting:
        if isinstance(observations, Mapping) or len(observations) != len(self.agents):
            raise EnvFault(f"The env has {len(self.agents)} agents. Return a list with an observation for each.")
        return {
            agent_index: (observations[agent_index], infos[agent_index])
            for agent_index in self.agents
            if infos[agent_index].get(ACTIVE, True)
        }


def is_game(env: Any) -> bool:
    """False for an env of one agent, or a batch of those. It may reset the env, to see which that is."""
    holders, count = (env, getattr(env, "unwrapped", env)), agent_count(env)
    if hasattr(env, "possible_agents") or count is None:
        return hasattr(env, "possible_agents")
    declared = next((holder.is_multiagent for holder in holders if hasattr(holder, "is_multiagent")), None)
    result = env.reset(seed=0)
    observations, infos = result if isinstance(result, tuple) and len(result) == 2 else ([], None)
    if isinstance(observations, list) and is_list_of_infos(infos):
        return True
    is_batch = any(hasattr(holder, "num_envs") for holder in holders) or not isinstance(
        observations, list | tuple | np.ndarray
    )
    return not is_batch and bool(count > 1 if declared is None else declared)


def as_game(env: Any) -> Game:
    if hasattr(env, "possible_agents"):
        return (TurnBasedGame if hasattr(env, "last") else ParallelGame)(env, list(env.possible_agents))
    return ListGame(env, list(range(agent_count(env) or 1)))


_FIVE = "observations, rewards, terminations, truncations, infos"


def _unpack(result: Any, method: str, wanted: str) -> Any:
    if not isinstance(result, tuple) or len(result) != wanted.count(",") + 1:
        raise EnvFault(f"The env's {method} must return a tuple: {wanted}.")
    return result
