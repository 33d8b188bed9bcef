"""What the agent observes beside the screen, in the scenarios that need more than sight."""

import ctypes.util
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import vizdoom
from gymnasium import spaces

from sf_core import UsageError

WORD_BUCKETS = 64
MEASUREMENTS = 23

Variables = Mapping[str, float]


@dataclass(frozen=True)
class Sense:
    """An extra observation: its key and space, how to enable it in the engine, and how to read it."""

    key: str
    space: spaces.Box
    enable: Callable[[vizdoom.DoomGame, int], None]  # (engine, frames per step)
    read: Callable[[vizdoom.GameState, Variables], np.ndarray]


def _enable_sound(game: vizdoom.DoomGame, frames: int) -> None:
    if not ctypes.util.find_library("openal"):  # The engine would run, and hear nothing.
        raise UsageError("This scenario is played by ear, which needs OpenAL. Install it: apt install libopenal1")
    game.add_game_args("+snd_efx 0")  # OpenAL 1.19, which Debian and Ubuntu ship, aborts on the reverb effects
    game.set_audio_buffer_enabled(True)
    game.set_audio_sampling_rate(vizdoom.SamplingRate.SR_11025)
    game.set_audio_buffer_size(frames)


def _loudness_and_balance(state: vizdoom.GameState, variables: Variables) -> np.ndarray:
    """Return the left and right channels' loudness, and their balance from -1 (left) to 1 (right)."""
    left, right = np.sqrt(np.square(np.asarray(state.audio_buffer) / 2**15).mean(0))
    return np.array([left, right, (right - left) / (right + left + 1e-6)], np.float32)


def _enable_messages(game: vizdoom.DoomGame, frames: int) -> None:
    game.set_notifications_buffer_enabled(True)
    game.set_notifications_buffer_size(frames)


def _hashed_words(state: vizdoom.GameState, variables: Variables) -> np.ndarray:
    """Encode the game's messages as a hashed bag of words, [WORD_BUCKETS]."""
    present = np.zeros(WORD_BUCKETS, np.float32)
    for word in (state.notifications_buffer or "").split():
        present[zlib.crc32(word.encode()) % WORD_BUCKETS] = 1
    return present


def _measurements(state: vizdoom.GameState, variables: Variables) -> np.ndarray:
    """Return the scaled game variables, such as health, weapons and ammunition, [MEASUREMENTS]."""

    def amount(name: str) -> float:
        return max(0.0, variables.get(name, 0.0))

    def rounds(name: str) -> float:
        return min(amount(name) / 15, 5.0)

    values = [amount("SELECTED_WEAPON"), rounds("SELECTED_WEAPON_AMMO"), amount("HEALTH") / 30, amount("ARMOR") / 30]
    values += [variables.get("USER2", 0.0) / 10, amount("ATTACK_READY"), variables.get("PLAYER_COUNT", 1.0) / 5]
    values += [amount(f"WEAPON{slot}") for slot in range(8)] + [rounds(f"AMMO{slot}") for slot in range(8)]
    return np.array(values, np.float32)


SENSES = {
    "measurements": Sense("measurements", spaces.Box(-50, 50, (MEASUREMENTS,)), lambda *_: None, _measurements),
    "sound": Sense("sound", spaces.Box(-1, 1, (3,)), _enable_sound, _loudness_and_balance),
    "message": Sense("words", spaces.Box(0, 1, (WORD_BUCKETS,)), _enable_messages, _hashed_words),
}
