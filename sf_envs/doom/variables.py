"""ViZDoom's game variables, such as HEALTH and POSITION_X, by name."""

from collections.abc import Collection

import vizdoom

from sf_core import UsageError
from sf_core.errors import did_you_mean

GAME_VARIABLES = dict(vizdoom.GameVariable.__members__)


def variable_named(name: object, known: Collection[str] = GAME_VARIABLES) -> str:
    """Return a variable's name as ViZDoom spells it, or raise UsageError if it is not among the `known` ones."""
    spelled = str(name).upper()
    if spelled not in known:
        hint = did_you_mean(spelled, known, "Name one of ViZDoom's, such as HEALTH, KILLCOUNT or POSITION_X.")
        raise UsageError(f"Doom has no game variable {name!r:.60}. {hint}")
    return spelled
