"""Reward shaping, which is added to a scenario's own reward.

A scheme has two tables. `delta` maps a game variable to its rewards for each unit of (rise, fall). `selected_weapon`
maps SELECTED0 to SELECTED9 to the reward for each step on which that weapon is held.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from sf_core import UsageError
from sf_envs.doom.scenarios import Scheme
from sf_envs.doom.variables import GAME_VARIABLES, variable_named

DELTA = "delta"
SELECTED_WEAPON = "selected_weapon"
HEALINGS = "HEALINGS"  # This variable is ours. It counts the steps on which health rose.
WEAPON_NAMES = [f"SELECTED{slot}" for slot in range(10)]
NAMES = [*GAME_VARIABLES, HEALINGS, *WEAPON_NAMES]

HELD_STEPS = 5
MOST_RISE = {"HITCOUNT": 5, "DAMAGECOUNT": 200}  # One lucky rocket should not outweigh a frag.
ANGLES = ("ANGLE", "CAMERA_ANGLE")


def changed_scheme(scheme: Scheme, changes: Any) -> Scheme:
    """Return a scheme with the amounts in `changes`, which may name variables directly or inside the tables.

    Changes that have both tables are a whole scheme, so nothing of `scheme` is kept.
    """
    if not isinstance(changes, Mapping):
        raise UsageError(f"The reward shaping is {changes!r:.60}. Map variables to amounts, as in {{'HEALTH': 1}}.")
    is_whole = DELTA in changes and SELECTED_WEAPON in changes
    tables: Scheme = {table: {} if is_whole else dict(scheme.get(table, {})) for table in (DELTA, SELECTED_WEAPON)}
    for key, value in changes.items():
        amounts = value if key in tables and isinstance(value, Mapping) else {key: value}
        for given, amount in amounts.items():
            name = variable_named(given, NAMES)
            tables[SELECTED_WEAPON if name in WEAPON_NAMES else DELTA][name] = _checked_amount(name, amount)
    return tables


def _checked_amount(name: str, amount: Any) -> tuple[float, float] | float:
    """Return the number that a weapon takes, or the pair that a variable takes. There, x stands for (x, -x)."""
    if _is_number(amount):
        return float(amount) if name in WEAPON_NAMES else (float(amount), -float(amount))
    is_pair = isinstance(amount, list | tuple) and len(amount) == 2 and all(map(_is_number, amount))
    if not is_pair or name in WEAPON_NAMES:
        pair = "" if name in WEAPON_NAMES else ", or two as RISE,FALL"
        raise UsageError(f"The reward shaping of {name} is {amount!r:.60}. Give a number{pair}.")
    return float(amount[0]), float(amount[1])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class Shaper:
    """Computes each step's shaping reward from the game variables, which `read` gives by name."""

    def __init__(self, scheme: Scheme, read: Callable[[str], float]) -> None:
        self._read = read
        self._before: dict[str, float] = {}
        self._held: deque[int] = deque(maxlen=HELD_STEPS)
        self.use(scheme)

    def use(self, scheme: Mapping[str, Mapping[str, Any]]) -> None:
        """Pay by this scheme from now on."""
        self._for_changes = scheme[DELTA]
        self._for_weapons = scheme[SELECTED_WEAPON]
        self._names = list({"HEALTH", "DEAD", *self._for_changes} - {HEALINGS})

    def begin_episode(self) -> None:
        self._before = self._variables()
        self._held.clear()

    def reward(self) -> float:
        """Return the reward for the step that has just been taken."""
        before = self._before
        now = self._before = self._variables()
        total = self._reward_for_weapon() if self._for_weapons else 0.0
        if before["DEAD"] and not now["DEAD"]:  # A new life's health is not earned.
            return 0.0
        for name, (for_rise, for_fall) in self._for_changes.items():
            if name == HEALINGS:
                change = float(now["HEALTH"] > before["HEALTH"])
            else:
                change = now[name] - before.get(name, now[name])  # A callback may have added it just now.
            if change:
                change = math.remainder(change, 360) if name in ANGLES else min(change, MOST_RISE.get(name, change))
                total += change * for_rise if change > 0 else -change * for_fall
        return total

    def _variables(self) -> dict[str, float]:
        now = {name: self._read(name) for name in self._names}
        now["HEALTH"] = max(0.0, now["HEALTH"])  # A death costs the same, however violent.
        return now

    def _reward_for_weapon(self) -> float:
        weapon = int(max(0, self._read("SELECTED_WEAPON")))
        self._held.append(weapon)
        is_earned = self._held.count(weapon) == HELD_STEPS and self._read("SELECTED_WEAPON_AMMO") > 0
        return self._for_weapons.get(f"SELECTED{weapon}", 0.0) if is_earned else 0.0
