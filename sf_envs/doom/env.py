"""A Doom scenario as a Gymnasium env."""

import math
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
import vizdoom
from gymnasium import spaces

from sf_core import UsageError
from sf_envs.doom.controls import Controls
from sf_envs.doom.demos import Demos
from sf_envs.doom.engine import Launcher, configure_engine
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.senses import SENSES
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.shaping import Scheme, Shaper, fighting_scheme

Resolution = vizdoom.ScreenResolution


class DoomEnv(gym.Env):
    """A Doom scenario for one agent.

    The observation is the screen, uint8 [3, res_h, res_w]. In a scenario with another sense, it is a dict with the
    screen under "obs". The engine starts at the first reset, so reading the spaces costs nothing.

    Rendering runs a second engine with the same seed and buttons, larger and a frame at a time. The picture is sharp
    and smooth, while the agent sees and scores exactly what it did in training.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array_list"], "render_fps": vizdoom.DEFAULT_TICRATE}  # noqa: RUF012

    def __init__(self, scenario: Scenario, options: DoomOptions, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "frameskip": options.env_frameskip}
        self._scenario = scenario
        self._options = options
        self._sense = SENSES[scenario.sense] if scenario.sense else None

        screen = spaces.Box(0, 255, (3, options.res_h, options.res_w), np.uint8)
        self.observation_space = screen
        self.controls = Controls(scenario.controls)
        self.action_space = self.controls.space
        self._shaper = Shaper(fighting_scheme(scenario.agents > 1)) if scenario.variables else None

        wide = options.wide_aspect_ratio
        self._resolution = Resolution.RES_256X144 if wide else Resolution.RES_160X120
        self.game = configure_engine(scenario, options, self._resolution)
        if self._sense:
            self._sense.enable(self.game, options.env_frameskip)
            self.observation_space = spaces.Dict({"obs": screen, self._sense.key: self._sense.space})
        self.spectator = None
        if render_mode is not None:
            sharp = Resolution.RES_640X360 if wide else Resolution.RES_512X384
            self.spectator = configure_engine(scenario, options, sharp)
        self._launcher: Launcher | None = None
        self._demos: Demos | None = None
        self._frames: list[np.ndarray] = []
        self._variables: dict[str, float] = {}
        self._health = 0.0
        self._true_objective = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(2**32))
        self._launcher = self._launcher or Launcher.shared()
        if self._options.record_to:
            self._demos = self._demos or Demos(self._options.record_to, self._launcher.scratch)
        for game in filter(None, (self.game, self.spectator)):
            if not game.is_running():
                game.set_seed(episode_seed)  # Which bots join depends on how the engine started.
                self._launcher.start(game)
            game.set_seed(episode_seed)
            game.new_episode(self._demos.begin() if self._demos and game is self.game else "")
            self.add_bots(game)
        if self._demos:
            self._demos.collect()
        self._frames.clear()
        self._collect_frame()
        return self.begin_episode(), {}

    def configure(self, agent_index: int, network: str) -> vizdoom.DoomGame:
        """Set up an engine for one player of a match. The match starts it, makes it this env's `game`, and steps it."""
        return configure_engine(self._scenario, self._options, self._resolution, agent_index, network)

    def begin_episode(self) -> Any:
        """Reset the reward bookkeeping once the engine has a new episode, and return the first observation."""
        if self._shaper:
            self._shaper.reset()
        self._health = math.inf
        self._true_objective = 0.0  # As in Sample Factory, the first step earns no bonus.
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        buttons = self.controls.press(action)
        reward = self.game.make_action(buttons, self._options.env_frameskip) * self._scenario.reward_scale
        self._true_objective += reward
        if self.spectator:
            self._show(self.spectator, buttons)
        if self.game.is_episode_finished():
            if self._demos:
                self._demos.finish()
            objective = self._true_objective if self._scenario.bots is None else self._variables["FRAGCOUNT"]
            # A time-out terminates too: the engine gives no final frame to bootstrap from.
            return self._blank(), reward, True, False, {"true_objective": objective}
        observation, reward = self.observe_and_shape(reward)
        return observation, reward, False, False, {}

    def observe_and_shape(self, reward: float = 0.0) -> tuple[Any, float]:
        """Return the current observation, and `reward` plus this step's shaping rewards."""
        observation = self._observe()
        if self._shaper:
            reward += self._shaper.reward(self._variables)
        if self._scenario.rewards_healing:
            previous = self._health
            self._health = self._read_health()
            reward += self._health > previous
        return observation, reward

    def get_default_reward_shaping(self) -> Scheme | None:
        return fighting_scheme(self._scenario.agents > 1) if self._shaper else None

    def set_reward_shaping(self, reward_shaping: Scheme, agent_idx: int = 0) -> None:
        if self._shaper is None:
            raise UsageError("Only the battles and the matches have reward shaping to set.")
        self._shaper.scheme = reward_shaping

    def render(self) -> Any:
        """Return the frames since the last call."""
        frames = self._frames
        self._frames = []
        return frames

    def close(self) -> None:
        for game in filter(None, (self.game, self.spectator)):
            game.close()
        if self._demos:
            self._demos.collect()
        self._launcher = None
        self._demos = None

    def add_bots(self, game: vizdoom.DoomGame) -> None:
        """Replace the game's bots with new ones, if the scenario is a deathmatch."""
        if self._scenario.bots is not None:
            game.send_game_command("removebots")
            for _ in range(self._scenario.bots if self._options.num_bots < 0 else self._options.num_bots):
                game.send_game_command("addbot")

    def _read_health(self) -> float:
        return self.game.get_game_variable(vizdoom.GameVariable.HEALTH)

    def _observe(self) -> Any:
        state = self.game.get_state()
        if self._scenario.variables:
            self._variables = dict(
                zip(self._scenario.variables, np.asarray(state.game_variables).tolist(), strict=True)
            )
        size = self._options.res_w, self._options.res_h
        method = cv2.INTER_LINEAR if self._options.smooth_resize else cv2.INTER_NEAREST
        # A channels-first view of channels-last memory, which the sampler stores without reordering.
        screen = cv2.resize(state.screen_buffer, size, interpolation=method).transpose(2, 0, 1)
        return {"obs": screen, self._sense.key: self._sense.read(state, self._variables)} if self._sense else screen

    def _blank(self) -> Any:
        screen = np.zeros((3, self._options.res_h, self._options.res_w), np.uint8)
        return {"obs": screen, self._sense.key: np.zeros_like(self._sense.space.low)} if self._sense else screen

    def _show(self, spectator: vizdoom.DoomGame, buttons: list[float]) -> None:
        for _ in range(self._options.env_frameskip):
            if not spectator.is_episode_finished():
                spectator.make_action(buttons)
                self._collect_frame()

    def _collect_frame(self) -> None:
        if self.spectator and (state := self.spectator.get_state()):
            self._frames.append(state.screen_buffer)
