"""Reward shaping for the battles and matches, which is added to the scenario's own reward."""

from collections import deque
from collections.abc import Mapping
from typing import Any

Scheme = dict[str, dict[str, Any]]

HELD_STEPS = 5
MOST_RISE = {"HITCOUNT": 5, "DAMAGECOUNT": 200}  # One lucky rocket should not outweigh a frag.
WEAPON_WORTH = (1, 1, 1, 5, 5, 5, 10, 10)


def fighting_scheme(between_agents: bool = False) -> Scheme:
    """Return the default shaping weights.

    `delta` maps a game variable to its rewards per unit of (increase, decrease). `selected_weapon` is the reward per
    step for holding each weapon.
    """
    delta = {
        "FRAGCOUNT": (1.0, -1.5),
        "DEATHCOUNT": (-0.75, 0.75),
        "HITCOUNT": (0.01, -0.01),
        "DAMAGECOUNT": (0.003, -0.003),
        "HEALTH": (0.005, -0.003),
        "ARMOR": (0.005, -0.001),
    }
    if between_agents:  # What one gains, the other loses.
        delta |= {"FRAGCOUNT": (1.0, -0.001), "DEATHCOUNT": (-1.0, 1.0), "HITCOUNT": (0.0, 0.0)}
        delta |= dict.fromkeys(("DAMAGECOUNT", "HEALTH"), (0.01, -0.01))
    for slot, worth in enumerate(WEAPON_WORTH):
        delta |= {f"WEAPON{slot}": (0.02 * worth, -0.01 * worth), f"AMMO{slot}": (0.0002 * worth, -0.0001 * worth)}
    return {"delta": delta, "selected_weapon": {f"SELECTED{slot}": 0.002 for slot in range(len(WEAPON_WORTH))}}


class Shaper:
    """Computes shaping rewards from changes in game variables. One that the scenario does not expose counts as 0."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.reset()

    def reset(self) -> None:
        self._before: Mapping[str, float] | None = None
        self._held: deque[int] = deque(maxlen=HELD_STEPS)

    def reward(self, now: Mapping[str, float]) -> float:
        """Return one step's shaping reward, given the game variables after it."""
        now = {**now, "HEALTH": max(0, now.get("HEALTH", 0))}  # A death costs the same, however violent.
        before = self._before
        self._before = now
        weapon = int(max(0, now.get("SELECTED_WEAPON", 0)))
        self._held.append(weapon)
        if before is None or (before.get("DEAD") and not now.get("DEAD")):  # A new life's health is not earned.
            return 0.0
        total = 0.0
        for name, (for_rise, for_fall) in self.scheme["delta"].items():
            change = now.get(name, 0) - before.get(name, 0)
            total += min(change, MOST_RISE.get(name, change)) * for_rise if change > 0 else -change * for_fall
        if self._held.count(weapon) == HELD_STEPS and now.get("SELECTED_WEAPON_AMMO", 0) > 0:
            total += self.scheme["selected_weapon"].get(f"SELECTED{weapon}", 0.0)
        return total
