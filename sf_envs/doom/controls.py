"""Doom's action spaces: one discrete choice for each control, converted to the state of the engine's buttons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces


@dataclass(frozen=True)
class Mouse:
    """A choice among evenly spaced values of a delta button, from -`most` to `most`. A turn is in degrees a frame."""

    steps: int
    most: float
    button: str = "TURN_LEFT_RIGHT_DELTA"

    @property
    def values(self) -> list[float]:
        return [step * (2 * self.most / (self.steps - 1)) - self.most for step in range(self.steps)]


Control = tuple[str, ...] | Mouse  # A group of buttons offers none of them, or one.

TURN = ("TURN_LEFT", "TURN_RIGHT")
WALK = ("MOVE_FORWARD", "MOVE_BACKWARD")
STRAFE = ("MOVE_LEFT", "MOVE_RIGHT")
CYCLE_WEAPONS = ("SELECT_PREV_WEAPON", "SELECT_NEXT_WEAPON")
# The buttons of each group would undo each other if they were pressed together.
EXCLUSIVE = (
    TURN,
    WALK,
    STRAFE,
    ("LOOK_UP", "LOOK_DOWN"),
    ("MOVE_UP", "MOVE_DOWN"),
    (*(f"SELECT_WEAPON{slot}" for slot in range(10)), *CYCLE_WEAPONS),
    ("SELECT_PREV_ITEM", "SELECT_NEXT_ITEM"),
)
DELTA_STEPS = 11
MOST_DEGREES = 10.0
MOST_MOVE = 50.0  # A running player moves forward this fast.


def controls_of(buttons: Mapping[str, float]) -> tuple[Control, ...]:
    """Group buttons into controls, in an order that does not depend on theirs.

    `buttons` maps each name to the largest value that it may have, or to 0 for no limit.
    """
    groups = [tuple(name for name in group if name in buttons) for group in EXCLUSIVE]
    controls: list[Control] = [group for group in groups if group]
    for name in sorted(set(buttons).difference(*groups)):
        usual = MOST_MOVE if name.startswith("MOVE") else MOST_DEGREES
        controls.append(Mouse(DELTA_STEPS, buttons[name] or usual, name) if name.endswith("_DELTA") else (name,))
    return tuple(controls)


class Controls:
    """The action space of a list of controls: Discrete for one control, and a Tuple of Discrete for several."""

    def __init__(self, controls: Sequence[Control]) -> None:
        self.buttons = [name for each in controls for name in ((each.button,) if isinstance(each, Mouse) else each)]
        self.meanings = [name for each in controls for name in _meanings_of(each)]
        self._options = [_options_of(each) for each in controls]
        choices = [spaces.Discrete(len(options)) for options in self._options]
        self.space: spaces.Space = choices[0] if len(choices) == 1 else spaces.Tuple(choices)

    def press(self, action: Any) -> list[float]:
        """Convert an action to a value for each of `buttons`."""
        if len(self._options) == 1:
            return self._options[0][int(action)]
        return [value for options, choice in zip(self._options, action, strict=True) for value in options[int(choice)]]


def _meanings_of(control: Control) -> list[str]:
    if isinstance(control, Mouse):
        return [f"{control.button.removesuffix('_DELTA')} {value:+g}" for value in control.values]
    return ["NOOP", *control]


def _options_of(control: Control) -> list[list[float]]:
    if isinstance(control, Mouse):
        return [[value] for value in control.values]
    return [[float(button == chosen) for button in control] for chosen in (None, *control)]
