"""The adapter for multi-agent envs, which gives each agent one batch index."""

from typing import Any

import numpy as np

from sf_core.envs.adapters import Adapter, FinishedEpisodes, StepOutputs, refuse_unexpected_mask
from sf_core.envs.episodes import episode_record
from sf_core.envs.games import Exit, Game, Waiting
from sf_core.envs.observations import MASK_KEY, Arrays
from sf_core.envs.spec import EnvSpec
from sf_core.envs.tensors import as_reward


class _Agent:
    """One agent's episode so far."""

    def __init__(self) -> None:
        self.score, self.steps, self.scored = 0.0, 0, True
        self.acted_on: Arrays | None = None  # its last inputs; None until it has an action to credit rewards to


class MultiAgentAdapter(Adapter):
    """Steps a `Game`. An agent is idle when it is not asked to act, but may still get a reward or end its episode."""

    def __init__(self, game: Game, spec: EnvSpec, first_index: int) -> None:
        super().__init__(game.env, spec, first_index)
        self._game, self._kinds = game, spec.agent_kinds

    def reset(self, seed: int, into: StepOutputs) -> None:
        self._agents = [_Agent() for _ in self._kinds]
        for array in into.obs.values():  # a fault may have left NaN in a row that will be idle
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
            agent.scored, agent.acted_on = not under_way, None

    def _decode(self, agent_index: int, rows: np.ndarray) -> Any:
        actions = self._spec.kinds[self._kinds[agent_index]].actions
        return next(iter(actions.decode_each(rows[agent_index : agent_index + 1, : actions.columns])))

    def _end_episode(self, agent_index: int, leaving: Exit, out: StepOutputs, finished: FinishedEpisodes) -> None:
        agent, self._agents[agent_index], index = self._agents[agent_index], _Agent(), self._first_index + agent_index
        if agent.scored and (agent.steps or agent.score):
            finished.append((index, episode_record(agent.score, agent.steps * self._spec.frameskip, leaving.info)))
        if agent.acted_on is None:
            return
        out.terminated[index], out.truncated[index] = leaving.terminated, not leaving.terminated
        if not leaving.terminated and leaving.observation is not None:
            self._write(agent_index, leaving.observation, leaving.info, out.final_obs, acts=False)
        elif not leaving.terminated:  # no final observation, so use the last one acted on
            for key, array in out.final_obs.items():
                array[index] = agent.acted_on[key][index]

    def _write_waiting(self, waiting: Waiting, out: StepOutputs) -> None:
        self._waiting, self._latest = waiting, out.obs
        out.idle[self.indices] = True
        for agent_index, (observation, info) in waiting.items():
            out.idle[self._first_index + agent_index] = False
            self._write(agent_index, observation, info, out.obs, acts=True)

    def _write(self, agent_index: int, observation: Any, info: Any, into: Arrays, acts: bool) -> None:
        kind = self._kinds[agent_index]
        if MASK_KEY in info:
            refuse_unexpected_mask(self._spec.kinds[kind], info)
        arrays = self._spec.inputs_of(kind, into)
        for key, value in self._spec.kinds[kind].read(observation, info, acts=acts).items():
            arrays[key][self._first_index + agent_index] = value
