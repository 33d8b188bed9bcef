"""What the agent observes: the screen, and any other buffers and game variables."""

import colorsys
import ctypes.util
import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import vizdoom
from gymnasium import spaces

from sf_core import UsageError
from sf_envs.doom.scenarios import BUFFERS, Scenario
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.variables import GAME_VARIABLES

SCREEN = "obs"
MEASUREMENTS = "measurements"
FIGHT_MEASUREMENTS = 23
WORD_BUCKETS = 64
FLOOR_LABEL = 1  # The ceiling has it too, and walls have 0.
FLOOR_GREY = 48


@dataclass(frozen=True)
class Sense:
    """One part of the observation: its space, and how to read it from the engine's state."""

    space: spaces.Box
    read: Callable[[vizdoom.GameState], np.ndarray]


class Observer:
    """Turns the engine's state into an observation: the screen alone, or a dict with the screen under "obs"."""

    def __init__(self, scenario: Scenario, options: DoomOptions) -> None:
        if "sound" in scenario.senses and not ctypes.util.find_library("openal"):  # The engine would hear nothing.
            raise UsageError("This scenario has sound, which needs OpenAL. Install it: apt install libopenal1")
        self._scenario = scenario
        self._options = options
        self._variables = list(dict.fromkeys((*scenario.fight_variables, *scenario.variables)))
        usual = cv2.INTER_LINEAR if options.smooth_resize else cv2.INTER_NEAREST
        every_sense = {
            SCREEN: self._image(3, lambda state: state.screen_buffer, usual),
            "depth": self._image(1, lambda state: state.depth_buffer, usual),
            "labels": self._image(3, _coloured_labels, cv2.INTER_NEAREST),
            # Its lines are one pixel wide, so any other method would lose some.
            "automap": self._image(3, lambda state: state.automap_buffer, cv2.INTER_AREA),
            "sound": Sense(spaces.Box(-1, 1, (3,)), _loudness_and_balance),
            "words": Sense(spaces.Box(0, 1, (WORD_BUCKETS,)), _hashed_words),
        }
        self._senses = {key: every_sense[key] for key in (SCREEN, *scenario.senses)}
        bounds = [50] * FIGHT_MEASUREMENTS * bool(scenario.fight_variables) + [np.inf] * len(scenario.variables)
        if bounds:
            highest = np.array(bounds, np.float32)
            self._senses[MEASUREMENTS] = Sense(spaces.Box(-highest, highest), self._measurements)
        parts = {key: sense.space for key, sense in self._senses.items()}
        self.space: spaces.Space = spaces.Dict(dict(parts)) if len(parts) > 1 else parts[SCREEN]

    def enable(self, game: vizdoom.DoomGame) -> None:
        """Have an engine that has not started fill the buffers that are observed."""
        scenario = self._scenario
        game.set_config({f"{BUFFERS[sense]}_buffer_enabled": True for sense in scenario.senses})
        game.set_available_game_variables([GAME_VARIABLES[name] for name in self._variables])
        game.set_notifications_buffer_size(self._options.env_frameskip)
        if "sound" in scenario.senses:
            game.add_game_args("+snd_efx 0")  # OpenAL 1.19, which Debian and Ubuntu ship, aborts on the reverb effects.
            game.set_audio_sampling_rate(vizdoom.SamplingRate.SR_11025)
            game.set_audio_buffer_size(self._options.env_frameskip)

    def read(self, state: vizdoom.GameState) -> Any:
        if len(self._senses) == 1:
            return self._senses[SCREEN].read(state)
        return {key: sense.read(state) for key, sense in self._senses.items()}

    def _image(self, channels: int, buffer_of: Callable[[Any], np.ndarray], method: int) -> Sense:
        width = self._options.res_w
        height = self._options.res_h

        def read(state: vizdoom.GameState) -> np.ndarray:
            resized = cv2.resize(buffer_of(state), (width, height), interpolation=method)
            # A channels-first view of channels-last memory, which the sampler stores without reordering.
            return resized.reshape(height, width, channels).transpose(2, 0, 1)

        return Sense(spaces.Box(0, 255, (channels, height, width), np.uint8), read)

    def _measurements(self, state: vizdoom.GameState) -> np.ndarray:
        scenario = self._scenario
        values = dict(zip(self._variables, np.asarray(state.game_variables).tolist(), strict=True))
        of_the_fight = {name: values[name] for name in scenario.fight_variables}
        scaled = _fight_measurements(of_the_fight) if of_the_fight else []
        return np.array(scaled + [values[name] for name in scenario.variables], np.float32)


def _fight_measurements(variables: Mapping[str, float]) -> list[float]:
    """Scale the health, weapons and ammunition as Sample Factory's agents expect them."""

    def amount(name: str) -> float:
        return max(0.0, variables.get(name, 0.0))

    def rounds(name: str) -> float:
        return min(amount(name) / 15, 5.0)

    values = [amount("SELECTED_WEAPON"), rounds("SELECTED_WEAPON_AMMO"), amount("HEALTH") / 30, amount("ARMOR") / 30]
    values += [variables["USER2"] / 10, amount("ATTACK_READY"), variables["PLAYER_COUNT"] / 5]
    return values + [amount(f"WEAPON{slot}") for slot in range(8)] + [rounds(f"AMMO{slot}") for slot in range(8)]


def _coloured_labels(state: vizdoom.GameState) -> np.ndarray:
    """Paint each kind of object in a colour of its own. The engine numbers the objects anew in every frame."""
    colours = np.zeros((256, 3), np.uint8)
    colours[FLOOR_LABEL] = FLOOR_GREY
    for label in state.labels or ():
        colours[label.value] = _colour_of(label.object_name)
    return colours.take(np.asarray(state.labels_buffer), 0)


@functools.cache
def _colour_of(name: str) -> list[int]:
    hue, saturation, value, _ = (byte / 256 for byte in zlib.crc32(name.encode()).to_bytes(4))
    return [round(255 * part) for part in colorsys.hsv_to_rgb(hue, (1 + saturation) / 2, (1 + value) / 2)]


def _loudness_and_balance(state: vizdoom.GameState) -> np.ndarray:
    """Return the left and right channels' loudness, and their balance from -1 (left) to 1 (right)."""
    left, right = np.sqrt(np.square(np.asarray(state.audio_buffer) / 2**15).mean(0))
    return np.array([left, right, (right - left) / (right + left + 1e-6)], np.float32)


def _hashed_words(state: vizdoom.GameState) -> np.ndarray:
    """Encode the game's messages as a hashed bag of words, [WORD_BUCKETS]."""
    present = np.zeros(WORD_BUCKETS, np.float32)
    for word in (state.notifications_buffer or "").split():
        present[zlib.crc32(word.encode()) % WORD_BUCKETS] = 1
    return present
