"""Doom's video: a second engine that plays the agent's episode again, larger and a frame at a time."""

import logging
from typing import Any

import cv2
import numpy as np
import vizdoom

from sf_envs.doom.engine import Engine, Launcher
from sf_envs.doom.levels import Level
from sf_envs.doom.scenarios import Scenario

log = logging.getLogger("sf_core.doom")  # This name is under the logger that reaches the console.


class Spectator:
    """Gives sharp and smooth frames of the episodes on `game`, whose own view stays as it was in training.

    After each step it checks that both engines hold the same game. They may not if a wrapper has used `game` itself.
    The rest of that episode is then taken from `game`'s own screen.
    """

    def __init__(self, game: Engine, scenario: Scenario, resolution: vizdoom.ScreenResolution) -> None:
        self.engine = Engine(scenario, game.level, resolution)
        self._game = game
        self._is_in_step = True
        for each in (game, self.engine):
            each.set_objects_info_enabled(True)

    def begin_episode(self, launcher: Launcher, seed: int, repeats: bool) -> list[np.ndarray]:
        """Begin the episode that `game` has just begun with this seed, and return its first frame."""
        level = Level(self._game.get_doom_map(), self._game.get_doom_skill())
        self.engine.begin_episode(launcher, level, seed, repeats)
        self._is_in_step = True
        return self._checked(_screens(self.engine), 1)

    def follow(self, buttons: list[float], frames: int) -> list[np.ndarray]:
        """Take the step that `game` has just taken, and return its frames."""
        screens = []
        for _ in range(frames):
            if self._is_in_step and not self.engine.is_episode_finished():
                self.engine.make_action(buttons)
                screens += _screens(self.engine)
        return self._checked(screens, frames)

    def _checked(self, screens: list[np.ndarray], frames: int) -> list[np.ndarray]:
        if self._is_in_step and _state_of(self.engine) != _state_of(self._game):
            self._is_in_step = False
            log.warning("The game was changed through its engine, so the video shows the agent's own, smaller view.")
        if self._is_in_step:
            return screens
        size = self.engine.get_screen_width(), self.engine.get_screen_height()
        return [cv2.resize(own, size, interpolation=cv2.INTER_NEAREST) for own in _screens(self._game)] * frames


def _screens(game: Engine) -> list[np.ndarray]:
    """Return the current screen, or none once the episode has ended."""
    return [state.screen_buffer] if (state := game.get_state()) else []


def _state_of(game: Engine) -> Any:
    """Describe the player and every object in the map."""
    state = game.get_state()
    objects = [(each.name, each.position_x, each.position_y, each.angle) for each in state.objects] if state else None
    player = ("HEALTH", "ARMOR", "SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "POSITION_X", "POSITION_Y", "PITCH")
    return objects, [game.read(variable) for variable in player]
