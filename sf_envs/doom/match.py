"""A deathmatch between agents, each on an engine of its own, as an env that takes and gives lists."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import vizdoom

from sf_envs.doom.engine import Engine, Launcher
from sf_envs.doom.env import DoomGameEnv
from sf_envs.doom.isolation import isolated_engine
from sf_envs.doom.levels import Level
from sf_envs.doom.network import Network
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.settings import DoomOptions

START_ATTEMPTS = 3  # Some other program may take the port first.
VIEWS_ACROSS = 2
VIDEO_WIDTH = 960
ENGINE_ERRORS = (vizdoom.ViZDoomUnexpectedExitException, vizdoom.ViZDoomErrorException)


class DoomMatch(DoomGameEnv):
    """A multi-agent env whose actions and results are lists with one item per agent.

    It resets itself when a match ends. Its rendered frames show what each agent sees, side by side. A seed does not
    repeat a match, because the engines' timing decides on which frame an action reaches the others.
    """

    is_multiagent = True

    def __init__(self, scenario: Scenario, options: DoomOptions, render_mode: str | None = None) -> None:
        super().__init__(scenario, options, render_mode)
        self.num_agents = scenario.agents
        self._network: Network | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        launcher, level, episode_seed = self._draw_episode(seed)
        if self._network is None or level != self._games[0].level:
            self._stop()
            self._network = self._start(launcher, level, episode_seed)
        for game in self._games:
            game.set_seed(episode_seed)
        self._network.call(vizdoom.DoomGame.new_episode, self._games)
        self._games[0].add_bots()
        if self.render_mode == "rgb_array":  # A list of frames still holds the end of the last match.
            self._draw()
        return [player.begin_episode() for player in self.players], [{} for _ in self.players]

    def step(self, action: Sequence[Any]) -> Any:
        assert self._network is not None
        games = self._games
        earned_before = [game.get_total_reward() for game in games]
        for game, own_action in zip(games, action, strict=True):
            game.set_action(self.controls.press(own_action))
        for left in reversed(range(self.players[0].frames_of_next_step())):  # No engine can run a frame ahead.
            draws = left == 0 or self.render_mode is not None
            self._network.call(operator.methodcaller("advance_action", 1, draws), games)
            if any(game.is_episode_finished() for game in games):
                break
            self._draw()
        steps = [
            player.finish_step(player.game.get_total_reward() - before)
            for player, before in zip(self.players, earned_before, strict=True)
        ]
        observations, rewards, terminated, truncated, infos = map(list, zip(*steps, strict=True))
        if any(terminated + truncated):
            terminated = [not each for each in truncated]
            infos = [info | {"final_obs": final} for info, final in zip(infos, observations, strict=True)]
            observations = self.reset()[0]
        return observations, rewards, terminated, truncated, infos

    def close(self) -> None:
        self._stop()
        self._launcher = None

    @property
    def _games(self) -> list[Engine]:
        return [player.game for player in self.players]

    def _draw(self) -> None:
        if self.render_mode:
            self._show([_side_by_side([game.get_state().screen_buffer for game in self._games])])

    def _start(self, launcher: Launcher, level: Level, seed: int) -> Network:
        for attempts_left in reversed(range(START_ATTEMPTS)):
            network = Network(self.num_agents, launcher.scratch)
            try:
                self._connect(network, launcher, level, seed)
                break
            except BaseException as error:
                network.close()
                if not (attempts_left and isinstance(error, (*ENGINE_ERRORS, TimeoutError))):
                    raise
        return network

    def _connect(self, network: Network, launcher: Launcher, level: Level, seed: int) -> None:
        as_it_is = contextlib.nullcontext(vizdoom.exe_path)
        with isolated_engine(launcher.scratch) if self._options.isolate_matches else as_it_is as program:
            games = [
                player.make_engine(level, agent_index, network.arguments(agent_index))
                for agent_index, player in enumerate(self.players)
            ]
            for game in games:
                game.set_vizdoom_path(program)
                game.set_seed(seed)
            with launcher.starting(games):
                network.start(games)
        for player, game in zip(self.players, games, strict=True):
            player.game = game

    def _stop(self) -> None:
        if self._network:
            self._network.close()
        for game in self._games:
            game.close()
        self._network = None


def _side_by_side(views: list[np.ndarray]) -> np.ndarray:
    views = views + [np.zeros_like(views[0])] * (len(views) % VIEWS_ACROSS)
    grid = np.vstack([np.hstack(views[first : first + VIEWS_ACROSS]) for first in range(0, len(views), VIEWS_ACROSS)])
    scale = round(VIDEO_WIDTH / grid.shape[1])
    return grid.repeat(scale, 0).repeat(scale, 1)
