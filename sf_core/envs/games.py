"""Envs of several agents: one interface over PettingZoo's two APIs and Sample Factory's, and its adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sf_core.envs.adapters import Adapter, FinishedEpisodes, StepOutputs, agent_count, as_reward, refuse_unexpected_mask
from sf_core.envs.infos import FINAL_OBSERVATION_KEYS, TIME_LIMIT_KEYS, episode_record, first_of, is_list_of_infos
from sf_core.envs.observations import Arrays
from sf_core.envs.spaces import MASK_KEY
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import is_pettingzoo, layers_of
from sf_core.errors import EnvFault

ACTIVE = "is_active"  # If this is false in an agent's info, the agent does not act in the next step.

# It maps the index of each agent that acts next to its observation and info.
Waiting = dict[int, tuple[Any, Mapping[str, Any]]]


class Exit(NamedTuple):
    """How one agent's episode ended."""

    terminated: bool  # Otherwise the episode was truncated.
    observation: Any  # This is the final one, or None if the env does not give it.
    info: Mapping[str, Any]


VANISHED = Exit(True, None, {})  # An agent gets this if it has no exit of its own when the game ends.


class Turn(NamedTuple):
    """The result of one step of a game. Each dict is keyed by agent index."""

    rewards: dict[int, float]
    exits: dict[int, Exit]
    over: bool  # If so, the env has been reset and `waiting` belongs to the next game.
    waiting: Waiting


class Game(ABC):
    """A multi-agent env that resets automatically. An agent index is a position in `agents`."""

    def __init__(self, env: Any, agents: list[Any]) -> None:
        self.env = env
        self.agents = agents
        self._indices = {agent: agent_index for agent_index, agent in enumerate(agents)}

    @abstractmethod
    def reset(self, seed: int | None = None) -> Waiting:
        """Start a game and return the agents that act first."""

    @abstractmethod
    def step(self, action_of: Callable[[int], Any]) -> Turn:
        """Take one step. `action_of` gives the action for an agent index."""

    def space(self, name: str, agent: Any) -> Any:
        """Return an agent's "observation_space" or "action_space"."""
        space = getattr(self.env, name, None)
        return space(agent) if callable(space) else space

    def _index_of(self, agent: Any) -> int:
        if agent not in self._indices:
            raise EnvFault(f"Agent {agent!r} is not among the env's possible_agents. List every one that can join.")
        return self._indices[agent]

    def _start_again(self, rewards: dict[int, float], exits: dict[int, Exit]) -> Turn:
        return Turn(rewards, dict.fromkeys(range(len(self.agents)), VANISHED) | exits, True, self.reset())


class ParallelGame(Game):
    """A PettingZoo parallel env. In one that was made from a turn-based game, one agent acts at a time."""

    def __init__(self, env: Any, agents: list[Any]) -> None:
        super().__init__(env, agents)
        # That wrapper names the active agent after each step, but not after a reset.
        converters = (layer for layer in layers_of(env) if type(layer).__name__.startswith("turn_based_aec"))
        self._turns = next((layer.aec_env for layer in converters), None)

    def reset(self, seed: int | None = None) -> Waiting:
        observations, infos = _unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        self._live = list(self.env.agents)
        return self._waiting(observations, infos)

    def step(self, action_of: Callable[[int], Any]) -> Turn:
        result = self.env.step({self.agents[agent_index]: action_of(agent_index) for agent_index in self._acting})
        observations, rewards, terminations, truncations, infos = _unpack(result, "step", _FIVE)
        before = self._live
        staying = self.env.agents
        self._live = [agent for agent in staying if not (terminations.get(agent) or truncations.get(agent))]
        exits = {
            self._index_of(agent): Exit(
                bool(terminations.get(agent) or not truncations.get(agent)),
                observations.get(agent),
                infos.get(agent, {}),
            )
            for agent in set(before).difference(self._live)
        }
        rewards_by_index = {self._index_of(agent): reward for agent, reward in rewards.items()}
        return (
            Turn(rewards_by_index, exits, False, self._waiting(observations, infos))
            if self._live
            else self._start_again(rewards_by_index, exits)
        )

    def _waiting(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Waiting:
        self._acting = {
            self._index_of(agent): (observations[agent], infos.get(agent, {}))
            for agent in self._live
            if agent in observations and self._acts(agent, infos.get(agent, {}))
        }
        return self._acting

    def _acts(self, agent: Any, info: Mapping[str, Any]) -> bool:
        active = info.get("active_agent", agent) if self._turns is None else self._turns.agent_selection
        return bool(agent == active and info.get(ACTIVE, True))


class TurnBasedGame(Game):
    """A PettingZoo AEC env. The reward earned since an agent's last turn arrives with its next turn or its exit."""

    def reset(self, seed: int | None = None) -> Waiting:
        self.env.reset(seed=seed)
        observation, *_, info = self.env.last()
        return {self._index_of(self.env.agent_selection): (observation, info)}

    def step(self, action_of: Callable[[int], Any]) -> Turn:
        env = self.env
        rewards = {}
        exits: dict[int, Exit] = {}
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
    """A Sample Factory multi-agent env: it takes and returns lists with an item per agent, and resets itself."""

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
    """Return whether the env is multi-agent, not a single env or a batch of them. It may reset the env to tell."""
    holders = (env, getattr(env, "unwrapped", env))
    count = agent_count(env)
    if is_pettingzoo(env) or count is None:
        return is_pettingzoo(env)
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
    """Wrap a multi-agent env in the `Game` for its API."""
    if is_pettingzoo(env):
        return (TurnBasedGame if hasattr(env, "last") else ParallelGame)(env, list(env.possible_agents))
    return ListGame(env, list(range(agent_count(env) or 1)))


_FIVE = "observations, rewards, terminations, truncations, infos"


def _unpack(result: Any, method: str, expected: str) -> Any:
    if not isinstance(result, tuple) or len(result) != expected.count(",") + 1:
        raise EnvFault(f"The env's {method} must return a tuple: {expected}.")
    return result


class _Agent:
    """One agent's episode so far."""

    def __init__(self) -> None:
        self.score = 0.0
        self.steps = 0
        self.scored = True
        # These are its last inputs, or None until it has an action to credit rewards to.
        self.acted_on: Arrays | None = None


class MultiAgentAdapter(Adapter):
    """Steps a `Game`. An agent is idle when it is not asked to act, but may still get a reward or end its episode."""

    def __init__(self, game: Game, spec: EnvSpec, first_index: int) -> None:
        super().__init__(game.env, spec, first_index)
        self._game = game
        self._kinds = spec.agent_kinds

    def reset(self, seed: int, into: StepOutputs) -> None:
        self._agents = [_Agent() for _ in self._kinds]
        for array in into.obs.values():  # A fault may have left NaN in a row that will be idle.
            array[self.indices] = 0
        self._write_waiting(self._game.reset(seed), into)

    def step(self, action: np.ndarray, out: StepOutputs, finished: FinishedEpisodes) -> None:
        """Step the game. `action` is [agents, action columns]."""
        for agent_index in self._waiting:
            self._agents[agent_index].steps += 1
            self._agents[agent_index].acted_on = self._latest
        turn = self._game.step(lambda agent_index: self._decode(agent_index, action))
        out.rewards[self.indices] = 0
        for agent_index, reward in turn.rewards.items():
            agent = self._agents[agent_index]
            reward = as_reward(reward)
            agent.score += reward
            if agent.acted_on is not None:
                out.rewards[self._first_index + agent_index] = reward
        for agent_index, leaving in turn.exits.items():
            self._end_episode(agent_index, leaving, out, finished)
        self.game_over = turn.over
        self._write_waiting(turn.waiting, out)

    def forget_scores(self) -> None:
        under_way = any(agent.steps for agent in self._agents)
        for agent in self._agents:
            agent.scored = not under_way
            agent.acted_on = None

    def _decode(self, agent_index: int, rows: np.ndarray) -> Any:
        actions = self._spec.kinds[self._kinds[agent_index]].actions
        return next(iter(actions.decode_each(rows[agent_index : agent_index + 1, : actions.columns])))

    def _end_episode(self, agent_index: int, leaving: Exit, out: StepOutputs, finished: FinishedEpisodes) -> None:
        agent = self._agents[agent_index]
        self._agents[agent_index] = _Agent()
        index = self._first_index + agent_index
        if agent.scored and (agent.steps or agent.score):
            finished.append((index, episode_record(agent.score, agent.steps * self._spec.frameskip, leaving.info)))
        if agent.acted_on is None:
            return
        out.terminated[index] = leaving.terminated
        out.truncated[index] = not leaving.terminated
        if not leaving.terminated and leaving.observation is not None:
            self._write(agent_index, leaving.observation, leaving.info, out.final_obs, acts=False)
        elif not leaving.terminated:  # There is no final observation, so the last one that was acted on stands in.
            for key, array in out.final_obs.items():
                array[index] = agent.acted_on[key][index]

    def _write_waiting(self, waiting: Waiting, out: StepOutputs) -> None:
        self._waiting = waiting
        self._latest = out.obs
        out.idle[self.indices] = True
        for agent_index, (observation, info) in waiting.items():
            out.idle[self._first_index + agent_index] = False
            self._write(agent_index, observation, info, out.obs, acts=True)

    def _write(self, agent_index: int, observation: Any, info: Any, into: Arrays, acts: bool) -> None:
        kind = self._kinds[agent_index]
        if MASK_KEY in info:
            refuse_unexpected_mask(self._spec.kinds[kind], info)
        arrays = self._spec.inputs_of(kind, into) if kind else into
        for key, value in self._spec.kinds[kind].read(observation, info, acts=acts).items():
            arrays[key][self._first_index + agent_index] = value
