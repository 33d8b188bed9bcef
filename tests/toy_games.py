"""Envs of several agents whose returns and best play are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Relay(ParallelEnv):
    """Agent n lives for a fixed span of the clock, observes (n, clock), and earns n + 1 at each of its steps."""

    SPANS = ((0, 2), (0, 5), (0, 9), (3, 7))
    possible_agents = ("a", "b", "c", "late")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.clock, self.agents = 0, ["a", "b", "c"]
        return self._observe(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents), "only live agents may act"
        self.clock += 1
        spans = dict(zip(self.possible_agents, self.SPANS, strict=True))
        self.agents = [agent for agent, (first, last) in spans.items() if first <= self.clock < last]
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in actions}
        gone = {agent: agent not in self.agents for agent in actions}
        cut = {"b": gone.pop("b", False)}
        return self._observe({*actions, *self.agents}), rewards, gone, cut, {}

    def _observe(self, agents):
        return {agent: np.float32([self.possible_agents.index(agent), self.clock]) for agent in agents}


class Unlike(ParallelEnv):
    """One step. Each agent earns 1 for naming what it sees, and they see and name different things."""

    possible_agents = ("small", "large")

    def observation_space(self, agent):
        return spaces.Discrete(3 if agent == "small" else 5)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed) if seed is not None else self.random
        self.agents = list(self.possible_agents)
        self.shown = {agent: self.random.integers(self.action_space(agent).n) for agent in self.agents}
        return dict(self.shown), {}

    def step(self, actions):
        assert all(action in self.action_space(agent) for agent, action in actions.items())
        self.agents = []
        rewards = {agent: float(action == self.shown[agent]) for agent, action in actions.items()}
        return dict(self.shown), rewards, dict.fromkeys(actions, True), {}, {}


class Turns(AECEnv):
    possible_agents = ("first", "second")

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed) if seed is not None else self.random
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "first", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.begin()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent], self.moves = 0, self.moves + 1
        self._clear_rewards()
        self.agent_selection = self.possible_agents[self.moves % 2]
        if self.move(agent, action):
            self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


class Secrets(Turns):
    """Each is shown a bit at its first turn and must give it at its second, and is paid after the other's move."""

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def begin(self):
        self.bits, self.owed = dict(zip(self.agents, self.random.integers(2, size=2), strict=True)), {}

    def observe(self, agent):
        return self.bits[agent] if self.moves < 2 else 2

    def move(self, agent, action):
        self.rewards.update(self.owed)
        self.owed = {agent: float(action == self.bits[agent])} if self.moves in (3, 4) else {}
        return self.moves == 5


class Salaries(Turns):
    """Each moves twice. The first is paid 3 for a move, and the second 5."""

    metadata, render_mode = {"is_parallelizable": True}, None

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def begin(self):
        pass

    def observe(self, agent):
        return 0

    def move(self, agent, action):
        self.rewards[agent] = {"first": 3, "second": 5}[agent]
        return self.moves == 4


class Nim(Turns):
    """Take 1 or 2 of 7 stones; the last one wins. The first player wins by leaving multiples of 3."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Dict({"stones": spaces.Discrete(8), "action_mask": spaces.MultiBinary(2)})

    def action_space(self, agent):
        return spaces.Discrete(2)

    def begin(self):
        self.stones = 7

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([self.stones >= 1, self.stones >= 2])}

    def move(self, agent, action):
        self.stones -= int(action) + 1
        assert self.stones >= 0, "a masked action was taken"
        if not self.stones:
            self.rewards = {each: 1 if each == agent else -1 for each in self.agents}
        return not self.stones

    def render(self):
        return np.full((16, 16, 3), 30 * self.stones, np.uint8)


class Listed(gym.Env):
    """Sample Factory's convention, for 4 steps. Agent 1 sits out every other one. Each earns its own shaping."""

    num_agents, is_multiagent = 2, True
    observation_space, action_space = spaces.Box(0, 4, (2,)), spaces.Discrete(2)

    def __init__(self):
        self.pay = [1.0, 1.0]

    def get_default_reward_shaping(self):
        return {"step": {"pay": 1.0}}

    def set_reward_shaping(self, reward_shaping, agent_idx):
        self.pay[agent_idx] = reward_shaping["step"]["pay"]

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return self._observe()

    def step(self, actions):
        assert len(actions) == 2
        self.clock = (self.clock + 1) % 4
        observations, infos = self._observe()
        return observations, list(self.pay), [self.clock == 0] * 2, [False] * 2, infos

    def _observe(self):
        return [np.float32([agent, self.clock]) for agent in (0, 1)], [{}, {"is_active": self.clock % 2 == 0}]
