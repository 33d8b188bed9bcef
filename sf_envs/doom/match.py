"""A deathmatch between agents, each on an engine of its own, as an env that takes and gives lists."""

import operator
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import vizdoom

from sf_core import UsageError
from sf_envs.doom.engine import Launcher
from sf_envs.doom.env import DoomEnv
from sf_envs.doom.network import Network
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.shaping import Scheme

START_ATTEMPTS = 3  # Some other program may take the port first.
VIEWS_ACROSS = 2
VIDEO_WIDTH = 960
ENGINE_ERRORS = (vizdoom.ViZDoomUnexpectedExitException, vizdoom.ViZDoomErrorException)

Variable = vizdoom.GameVariable


class DoomMatch(gym.Env):
    """A multi-agent env whose actions and results are lists with one item per agent.

    It resets itself when a match ends. Its rendered frames show what each agent sees, side by side.
    """

    is_multiagent = True

    def __init__(self, scenario: Scenario, options: DoomOptions, agents: int, render_mode: str | None = None) -> None:
        if options.record_to:
            raise UsageError("--record_to cannot record a match between agents. Use --save_video.")
        self.num_agents = agents
        self.render_mode = render_mode
        self._scenario = scenario
        self._options = options
        self.players = [DoomEnv(scenario, options) for _ in range(agents)]
        first = self.players[0]
        self.observation_space = first.observation_space
        self.action_space = first.action_space
        self.metadata = first.metadata
        self._network: Network | None = None
        self._frames: list[np.ndarray] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(2**32))
        self._network = self._network or self._start(episode_seed)
        for game in self._games:
            game.set_seed(episode_seed)
        self._network.call(vizdoom.DoomGame.new_episode, self._games)
        self.players[0].add_bots(self._games[0])
        return [player.begin_episode() for player in self.players], [{} for _ in self.players]

    def step(self, action: Sequence[Any]) -> Any:
        assert self._network is not None
        games = self._games
        for player, player_action in zip(self.players, action, strict=True):
            player.game.set_action(player.controls.press(player_action))
        for left in reversed(range(self._options.env_frameskip)):  # No engine can run more than a frame ahead.
            draws = left == 0 or self.render_mode is not None
            self._network.call(operator.methodcaller("advance_action", 1, draws), games)
            if over := any(game.is_episode_finished() for game in games):
                break
            if self.render_mode:
                self._frames.append(_side_by_side([game.get_state().screen_buffer for game in games]))
        ends = [over] * self.num_agents
        cuts = [False] * self.num_agents
        if over:
            infos = [_final_info(game) for game in games]
            return self.reset()[0], [0.0] * self.num_agents, ends, cuts, infos
        observations, rewards = zip(*(player.observe_and_shape() for player in self.players), strict=True)
        return list(observations), list(rewards), ends, cuts, [{} for _ in games]

    def get_default_reward_shaping(self) -> Scheme | None:
        return self.players[0].get_default_reward_shaping()

    def set_reward_shaping(self, reward_shaping: Scheme, agent_idx: int = 0) -> None:
        self.players[agent_idx].set_reward_shaping(reward_shaping)

    def render(self) -> Any:
        """Return the frames since the last call."""
        frames = self._frames
        self._frames = []
        return frames

    def close(self) -> None:
        if self._network:
            self._network.close()
        for player in self.players:
            player.close()
        self._network = None

    @property
    def _games(self) -> list[vizdoom.DoomGame]:
        return [player.game for player in self.players]

    def _start(self, seed: int) -> Network:
        self._launcher = Launcher.shared()
        for attempts_left in reversed(range(START_ATTEMPTS)):
            network = Network(self.num_agents, self._launcher.scratch)
            games = [
                player.configure(agent_index, network.arguments(agent_index))
                for agent_index, player in enumerate(self.players)
            ]
            for game in games:
                game.set_seed(seed)
            try:
                with self._launcher.starting(games):
                    network.start(games)
                break
            except (*ENGINE_ERRORS, TimeoutError):
                network.close()
                if not attempts_left:
                    raise
        for player, game in zip(self.players, games, strict=True):
            player.game = game
        return network


def _final_info(game: vizdoom.DoomGame) -> dict[str, Any]:
    """Build a player's info at the end of a match. The true objective is 1 for a win, and otherwise 0.

    A win is more frags than every other player, bots included.
    """
    read = game.get_game_variable
    frags = [read(getattr(Variable, f"PLAYER{n}_FRAGCOUNT")) for n in range(1, int(read(Variable.PLAYER_COUNT)) + 1)]
    own_frags = read(Variable.FRAGCOUNT)
    stats = {"frags": own_frags, "deaths": read(Variable.DEATHCOUNT)}
    return {"true_objective": float(sum(each >= own_frags for each in frags) == 1), "episode_extra_stats": stats}


def _side_by_side(views: list[np.ndarray]) -> np.ndarray:
    views = views + [np.zeros_like(views[0])] * (len(views) % VIEWS_ACROSS)
    grid = np.vstack([np.hstack(views[first : first + VIEWS_ACROSS]) for first in range(0, len(views), VIEWS_ACROSS)])
    scale = round(VIDEO_WIDTH / grid.shape[1])
    return grid.repeat(scale, 0).repeat(scale, 1)
