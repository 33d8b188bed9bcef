"""Doom's action spaces: one discrete choice for each control, converted to the state of the engine's buttons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces


@dataclass(frozen=True)
class Mouse:
    """A choice among evenly spaced turns, from `degrees` to the left to as many to the right."""

    steps: int
    degrees: float


Control = tuple[str, ...] | Mouse  # A group of buttons offers none of them, or one.


class Controls:
    """The action space of a list of controls: Discrete for one control, and a Tuple of Discrete for several."""

    def __init__(self, controls: Sequence[Control]) -> None:
        self.buttons = [name for each in controls for name in _buttons_of(each)]
        self._options = [_options_of(each) for each in controls]
        choices = [spaces.Discrete(len(options)) for options in self._options]
        self.space: spaces.Space = choices[0] if len(choices) == 1 else spaces.Tuple(choices)

    def press(self, action: Any) -> list[float]:
        """Convert an action to a value for each of `buttons`."""
        if len(self._options) == 1:
            return self._options[0][int(action)]
        return [value for options, choice in zip(self._options, action, strict=True) for value in options[int(choice)]]


def _buttons_of(control: Control) -> tuple[str, ...]:
    return ("TURN_LEFT_RIGHT_DELTA",) if isinstance(control, Mouse) else control


def _options_of(control: Control) -> list[list[float]]:
    if isinstance(control, Mouse):
        return [[step * (2 * control.degrees / (control.steps - 1)) - control.degrees] for step in range(control.steps)]
    return [[float(button == chosen) for button in control] for chosen in (None, *control)]
