"""A Doom scenario as a Gymnasium env."""

import copy
import sys
from typing import Any

import gymnasium as gym
import numpy as np
import vizdoom

from sf_core import env_context
from sf_envs.doom.controls import Controls
from sf_envs.doom.demos import Demos
from sf_envs.doom.engine import ALONE, Engine, Launcher
from sf_envs.doom.levels import Level, Levels
from sf_envs.doom.results import Results
from sf_envs.doom.scenarios import Scenario, Scheme
from sf_envs.doom.senses import Observer
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.shaping import Shaper, changed_scheme
from sf_envs.doom.spectator import Spectator

Resolution = vizdoom.ScreenResolution
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Player:
    """One agent's side of a game: its engine, and what it observes and earns there."""

    def __init__(self, scenario: Scenario, options: DoomOptions, levels: Levels) -> None:
        self._scenario = scenario
        self._options = options
        self._levels = levels
        self.observer = Observer(scenario, options)
        self.shaper = Shaper(scenario.shaping, lambda variable: self.game.read(variable))
        self.game = self.make_engine(levels.first)

    def make_engine(self, level: Level, agent_index: int = 0, network: str = ALONE) -> Engine:
        """Set up an engine for this player. The env starts it and steps it."""
        resolution = Resolution.RES_256X144 if self._options.wide_aspect_ratio else Resolution.RES_160X120
        game = Engine(self._scenario, level, resolution, agent_index, network)
        self.observer.enable(game)
        return game

    def begin_episode(self) -> Any:
        """Start keeping score once the engine has a new episode, and return the first observation."""
        self._start_counting()
        self._bots_are_joining = bool(self._scenario.bots)
        self._last_frame = self.game.get_episode_time() + (self._scenario.timeout or sys.maxsize)
        self._observation = self.observer.read(self.game.get_state())
        return self._observation

    def frames_of_next_step(self) -> int:
        return max(1, min(self._options.env_frameskip, self._last_frame - self.game.get_episode_time()))

    def finish_step(self, engine_reward: float) -> Step:
        """Return the results of the step that the engine has just taken."""
        game = self.game
        if self._bots_are_joining:  # A bot that appears on the player's spot kills it, which is not the agent's doing.
            self._bots_are_joining = False
            self._start_counting()
        reward = engine_reward * self._scenario.reward_scale
        self._results.note_step(reward)
        reward += self.shaper.reward()
        if game.is_episode_finished():
            # The engine has no frame of its own ending. It has a time limit only if a wrapper has given it one.
            observation = copy.deepcopy(self._observation)
            has_died = game.is_player_dead() and not self._scenario.is_match
            timed_out = game.is_episode_timeout_reached() and not has_died
            info = self._results.info(not (timed_out or has_died), self._levels.has_several)
            return observation, reward, not timed_out, timed_out, info
        self._observation = self.observer.read(game.get_state())
        if game.get_episode_time() < self._last_frame:
            return self._observation, reward, False, False, {}
        return self._observation, reward, False, True, self._results.info(False, self._levels.has_several)

    def _start_counting(self) -> None:
        self.shaper.begin_episode()
        self._results = Results(self._scenario, self.game)


class DoomGameEnv(gym.Env):
    """What the env of one agent and that of several share. The engines start at the first reset."""

    metadata: dict[str, Any] = {  # noqa: RUF012
        "render_modes": ["rgb_array_list", "rgb_array"],
        "render_fps": vizdoom.DEFAULT_TICRATE,
    }

    def __init__(self, scenario: Scenario, options: DoomOptions, render_mode: str | None) -> None:
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "frameskip": options.env_frameskip}
        if render_mode == "rgb_array":  # That mode gives one frame for each step.
            self.metadata["render_fps"] /= options.env_frameskip
        self._scenario = scenario
        self._options = options
        self._levels = Levels(scenario)
        self._launcher: Launcher | None = None
        self._frames: list[np.ndarray] = []
        self.controls = Controls(scenario.controls)
        self.players = [Player(scenario, options, self._levels) for _ in range(scenario.agents)]
        self.observation_space = self.players[0].observer.space
        self.action_space = self.controls.space

    def get_action_meanings(self) -> list[str]:
        """Name each option of each choice, in order."""
        return self.controls.meanings

    def get_default_reward_shaping(self) -> Scheme:
        return copy.deepcopy(self._scenario.shaping)

    def set_reward_shaping(self, reward_shaping: Any, agent_idx: int = 0) -> None:
        """Give one agent the default shaping with these changes, or a whole scheme in its place."""
        self.players[agent_idx].shaper.use(changed_scheme(self._scenario.shaping, reward_shaping))

    def set_doom_map(self, maps: Any) -> None:
        """Play this map from the next episode on, or draw from these."""
        self._levels.set_maps(maps)

    def set_doom_skill(self, skills: Any) -> None:
        """Play at this skill from the next episode on, or draw from these."""
        self._levels.set_skills(skills)

    def render(self) -> Any:
        """Return the frames since the last call, or in the mode "rgb_array" the latest one."""
        frames = self._frames
        if self.render_mode == "rgb_array":
            return frames[-1]
        self._frames = []
        return frames

    def _draw_episode(self, seed: int | None) -> tuple[Launcher, Level, int]:
        """Return what starts the engines, and the next episode's level and seed."""
        super().reset(seed=seed)
        self._launcher = self._launcher or Launcher.shared()
        episode_seed = int(self.np_random.integers(2**32))
        return self._launcher, self._levels.draw(self.np_random), episode_seed

    def _show(self, frames: list[np.ndarray]) -> None:
        self._frames += frames
        if self.render_mode == "rgb_array":
            del self._frames[:-1]


class DoomEnv(DoomGameEnv):
    """A Doom scenario for one agent, who may play against bots."""

    def __init__(self, scenario: Scenario, options: DoomOptions, render_mode: str | None = None) -> None:
        super().__init__(scenario, options, render_mode)
        (self._player,) = self.players
        self.game = self._player.game
        sharp = Resolution.RES_640X360 if options.wide_aspect_ratio else Resolution.RES_512X384
        self.spectator = Spectator(self.game, scenario, sharp) if render_mode else None
        self._record_to = "" if env_context().probing else options.record_to
        self._demos: Demos | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        launcher, level, episode_seed = self._draw_episode(seed)
        if self._record_to:
            self._demos = self._demos or Demos(self._record_to, launcher.scratch)
        recording = self._demos.begin() if self._demos else ""
        self.game.begin_episode(launcher, level, episode_seed, seed is not None, recording)
        if self._demos:
            self._demos.collect()
        if self.spectator:
            self._frames = self.spectator.begin_episode(launcher, episode_seed, seed is not None)
        return self._player.begin_episode(), {}

    def step(self, action: Any) -> Step:
        buttons = self.controls.press(action)
        frames = self._player.frames_of_next_step()
        result = self._player.finish_step(self.game.make_action(buttons, frames))
        if self.spectator:
            self._show(self.spectator.follow(buttons, frames))
        if self._demos and (result[2] or result[3]):
            self._demos.finish()
        return result

    def close(self) -> None:
        self.game.close()
        if self.spectator:
            self.spectator.engine.close()
        if self._demos:
            self._demos.collect()
        self._launcher = None
        self._demos = None
