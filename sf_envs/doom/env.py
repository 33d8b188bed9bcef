"""A Doom scenario as a Gymnasium env."""

import functools
import itertools
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
import vizdoom
from gymnasium import spaces

from sf_envs.doom.engine import Launcher, configure_engine
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.senses import SENSES
from sf_envs.doom.settings import DoomOptions

cv2.setNumThreads(0)  # a frame is too small to share out, and every core has its own work

Resolution = vizdoom.ScreenResolution


@functools.cache
def _button_table(controls: tuple[tuple[str, ...], ...]) -> dict[tuple[int, ...], list[float]]:
    """The state of every button, for each combination of choices. Choice 0 presses none of its group."""
    options = [range(len(group) + 1) for group in controls]
    return {
        choices: [float(choice == button) for choice, own in zip(choices, options, strict=True) for button in own[1:]]
        for choices in itertools.product(*options)
    }


class DoomEnv(gym.Env):
    """The engine starts at the first reset, so reading the spaces costs nothing.

    Rendering runs a second engine with the same seed and buttons, larger and a frame at a time. The picture
    is sharp and smooth, while the agent sees and scores exactly what it did in training.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array_list"], "render_fps": vizdoom.DEFAULT_TICRATE}  # noqa: RUF012

    def __init__(self, scenario: Scenario, options: DoomOptions, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "frameskip": options.env_frameskip}
        self._scenario, self._options = scenario, options
        self._sense = SENSES[scenario.sense] if scenario.sense else None

        screen = spaces.Box(0, 255, (3, options.res_h, options.res_w), np.uint8)
        self.observation_space = screen
        choices = [spaces.Discrete(len(group) + 1) for group in scenario.controls]
        self.action_space = choices[0] if len(choices) == 1 else spaces.Tuple(choices)
        self._buttons = _button_table(scenario.controls)

        wide = options.wide_aspect_ratio
        self.game = configure_engine(scenario, Resolution.RES_256X144 if wide else Resolution.RES_160X120)
        if self._sense:
            self._sense.enable(self.game, options.env_frameskip)
            self.observation_space = spaces.Dict({"obs": screen, self._sense.key: self._sense.space})
        self.spectator = None
        if render_mode is not None:
            self.spectator = configure_engine(scenario, Resolution.RES_640X360 if wide else Resolution.RES_512X384)
        self._launcher: Launcher | None = None
        self._frames: list[np.ndarray] = []
        self._health = self._true_objective = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(2**32))
        for game in filter(None, (self.game, self.spectator)):
            if not game.is_running():
                self._launcher = self._launcher or Launcher.shared()
                self._launcher.start(game)
            game.set_seed(episode_seed)
            game.new_episode()
        self._frames.clear()
        self._collect_frame()
        self._health, self._true_objective = self._read_health(), 0.0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        buttons = self._buttons[tuple(map(int, action)) if len(self._scenario.controls) > 1 else (int(action),)]
        reward = self.game.make_action(buttons, self._options.env_frameskip) * self._scenario.reward_scale
        self._true_objective += reward
        if self.spectator:
            self._show(self.spectator, buttons)
        if self.game.is_episode_finished():
            # A time-out terminates too: the engine gives no final frame to bootstrap from.
            return self._blank(), reward, True, False, {"true_objective": self._true_objective}
        if self._scenario.rewards_healing:
            previous, self._health = self._health, self._read_health()
            reward += self._health > previous
        return self._observe(), reward, False, False, {}

    def render(self) -> Any:
        """The frames since the last call."""
        frames, self._frames = self._frames, []
        return frames

    def close(self) -> None:
        for game in filter(None, (self.game, self.spectator)):
            game.close()
        self._launcher = None

    def _read_health(self) -> float:
        return self.game.get_game_variable(vizdoom.GameVariable.HEALTH)

    def _observe(self) -> Any:
        state = self.game.get_state()
        size = (self._options.res_w, self._options.res_h)
        method = cv2.INTER_LINEAR if self._options.smooth_resize else cv2.INTER_NEAREST
        # A channels-first view of channels-last memory, which the sampler stores without reordering.
        screen = cv2.resize(state.screen_buffer, size, interpolation=method).transpose(2, 0, 1)
        return {"obs": screen, self._sense.key: self._sense.read(state)} if self._sense else screen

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
