"""An Atari game with the standard preprocessing (Mnih et al. 2015), straight on the emulator."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from gymnasium import spaces

from sf_envs.atari.games import frame_limit
from sf_envs.atari.settings import AtariOptions

cv2.setNumThreads(0)  # A frame is too small to gain from threads, and every core has its own work.

SIDE = 84
MOST_NOOPS = 30


class AtariEnv(gym.Env):
    """An Atari game whose observations are stacked grey screens, uint8 [env_framestack, 84, 84].

    An episode is a whole game and rewards are its points, so a score is never clipped or cut at a life. The learner
    does both: it takes each reward's sign, and ends a return where the info says `life_lost`.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array_list"], "render_fps": 60}  # noqa: RUF012

    def __init__(self, rom: str, options: AtariOptions, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "frameskip": options.env_frameskip}
        self._frameskip = options.env_frameskip
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setInt("max_num_frames_per_episode", frame_limit(rom))
        self.ale.setInt("random_seed", 0)  # The default seed is the clock. The no-ops make the games differ.
        self.ale.loadROM(str(roms.get_rom_path(rom)))
        self._first_state = self.ale.cloneState(include_rng=True)
        self._actions = self.ale.getMinimalActionSet()
        self.action_space = spaces.Discrete(len(self._actions))
        self.observation_space = spaces.Box(0, 255, (options.env_framestack, SIDE, SIDE), np.uint8)
        self._screens = np.zeros((2, *self.ale.getScreenDims()), np.uint8)
        self._stack: list[np.ndarray] = [np.zeros((SIDE, SIDE), np.uint8)] * options.env_framestack
        self._frames: list[np.ndarray] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.ale.restoreState(self._first_state)
        self.ale.reset_game()
        self._frames.clear()
        noops = int(self.np_random.integers(1, MOST_NOOPS + 1))
        self._reset_reward = self._hold(Action.NOOP, noops) + self._start_life()
        return self._observe(afresh=True), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        lives = self.ale.lives()
        reward = self._reset_reward + self._hold(self._actions[action], self._frameskip)
        self._reset_reward = 0
        life_lost = 0 < self.ale.lives() < lives and not self.ale.game_over()
        if life_lost:
            reward += self._start_life()
        terminated = self.ale.game_over(with_truncation=False)
        truncated = self.ale.game_truncated()
        return self._observe(afresh=life_lost), float(reward), terminated, truncated, {"life_lost": life_lost}

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def render(self) -> Any:
        """Return the frames since the last call."""
        frames = self._frames
        self._frames = []
        return frames

    def _start_life(self) -> int:
        """Press the buttons that start play, and return the points scored.

        Some games wait for fire, then for a move.
        """
        buttons = self._actions[1:3] if self._actions[1] == Action.FIRE else []
        return sum(self._hold(button, self._frameskip) for button in buttons)

    def _hold(self, action: Action, frames: int) -> int:
        """Repeat an action for `frames` frames, keep the last two screens, and return the points scored."""
        points = 0
        for left in reversed(range(frames)):
            points += self.ale.act(action)
            if left < 2:
                self.ale.getScreenGrayscale(self._screens[left])
            if self.render_mode:
                self._frames.append(self.ale.getScreenRGB())
        if frames == 1:
            self._screens[1] = self._screens[0]
        return points

    def _observe(self, afresh: bool) -> np.ndarray:
        # Sprites flicker, so each pixel is the brighter of the last two frames.
        screen = cv2.resize(cv2.max(*self._screens), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        self._stack = [screen] * len(self._stack) if afresh else [*self._stack[1:], screen]
        # A channels-first view of channels-last memory, which the sampler stores without reordering.
        return cv2.merge(self._stack).reshape(SIDE, SIDE, -1).transpose(2, 0, 1)
