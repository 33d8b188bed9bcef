"""The definition of every Doom scenario, by env name.

Buttons, rewards and rendering are set here, not read from ViZDoom's .cfg files, which differ from what Sample Factory's
agents were trained on.
"""

from dataclasses import dataclass, replace
from typing import Literal

from sf_envs.doom.controls import Control, Mouse

Shown = Literal["hud", "weapon", "crosshair"]


@dataclass(frozen=True)
class Scenario:
    """A Doom task: its map, controls, rewards and time limit, and what the agent observes."""

    wad: str | None  # None plays the base game's own map
    controls: tuple[Control, ...]
    shown: tuple[Shown, ...] = ()
    living_reward: float = 0.0  # This is paid for each frame.
    death_penalty: float = 0.0
    exit_reward: float = 0.0
    reward_scale: float = 1.0
    has_rare_reward: bool = False  # If so, random play seldom finds any.
    needs_long_horizon: bool = True  # It chooses between two sets of learning settings.
    rewards_healing: bool = False  # +1 on a step where health rose; true_objective leaves it out
    timeout: int = 2100  # This is in frames, and 0 is none.
    start_time: int = 1
    skill: int = 3
    sense: Literal["sound", "message", "measurements"] | None = None  # This is observed beside the screen.
    variables: tuple[str, ...] = ()  # Measurements and shaping can see these. With any, rewards are shaped.
    bots: int | None = None  # With a number, it is a deathmatch, and the true objective of a lone agent is its frags.
    agents: int = 1
    respawn_seconds: int = 0
    game: str = "freedoom2.wad"
    map: str = "map01"
    engine_arguments: str = ""


TURN = ("TURN_LEFT", "TURN_RIGHT")
WALK = ("MOVE_FORWARD", "MOVE_BACKWARD")
STRAFE = ("MOVE_LEFT", "MOVE_RIGHT")
ATTACK = ("ATTACK",)
WEAPONS = tuple(f"SELECT_WEAPON{slot}" for slot in range(1, 8))
CYCLE_WEAPONS = ("SELECT_PREV_WEAPON", "SELECT_NEXT_WEAPON")
SIDESTEP = STRAFE[::-1]
RUN = ("SPEED",)
FULL_CONTROLS = (TURN, WALK, STRAFE, ATTACK, RUN, WEAPONS)
NO_AUTOAIM = "+sv_noautoaim 1"
EVERYTHING: tuple[Shown, ...] = ("hud", "weapon", "crosshair")
BATTLE_VARIABLES = ("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "HEALTH", "USER2")
MATCH_VARIABLES = (
    *BATTLE_VARIABLES,
    *("ARMOR", "ATTACK_READY", "HITCOUNT", "DAMAGECOUNT", "PLAYER_COUNT", "FRAGCOUNT", "DEATHCOUNT", "DEAD"),
    *(f"{kind}{slot}" for kind in ("WEAPON", "AMMO") for slot in range(8)),
)

_BASIC = Scenario(
    "basic.wad",
    (STRAFE + ATTACK,),
    ("hud", "weapon"),
    living_reward=-1,
    reward_scale=0.01,
    needs_long_horizon=False,
    timeout=300,
    start_time=14,
    skill=5,
)
_GATHERING = Scenario(
    "health_gathering.wad", (TURN + WALK,), living_reward=0.01, needs_long_horizon=False, rewards_healing=True
)
_WAY_HOME = Scenario(
    "my_way_home.wad", (TURN, WALK), ("weapon",), living_reward=-0.0001, has_rare_reward=True, start_time=10, skill=5
)
_CENTER = Scenario(
    "defend_the_center.wad", (TURN, ATTACK), ("hud", "weapon"), death_penalty=1, needs_long_horizon=False, start_time=10
)
_CAMPAIGN = Scenario(None, (*FULL_CONTROLS, ("USE",)), ("hud", "weapon"), exit_reward=1, timeout=126_000)
_TWO_COLORS = replace(_GATHERING, wad="two_colors_easy.wad", controls=(TURN, WALK))
_BATTLE = Scenario(
    "battle.wad",
    (WALK, SIDESTEP, ATTACK, RUN, Mouse(11, 10.0)),
    EVERYTHING,
    skill=2,
    sense="measurements",
    variables=BATTLE_VARIABLES,
)
_MATCH = Scenario(
    "dwango5.wad",
    (WALK, SIDESTEP, WEAPONS, ATTACK, RUN, Mouse(21, 12.5)),
    EVERYTHING,
    timeout=0,
    sense="measurements",
    variables=MATCH_VARIABLES,
    bots=7,
)
_DUEL = replace(
    _MATCH,
    wad="ssl2.wad",
    controls=(WALK, SIDESTEP, WEAPONS, ATTACK, RUN, ("USE",), Mouse(21, 12.5)),
    agents=2,
    bots=0,
    respawn_seconds=2,
)
_CROWD = replace(_MATCH, controls=(WALK, SIDESTEP, CYCLE_WEAPONS, ATTACK, RUN, Mouse(21, 7.5)), agents=8, bots=0)

SCENARIOS = {
    "doom_basic": _BASIC,
    "doom_simpler_basic": replace(_BASIC, wad="simpler_basic.wad", skill=3),
    "doom_rocket_basic": replace(_BASIC, wad="rocket_basic.wad", skill=3, engine_arguments=NO_AUTOAIM),
    "doom_basic_audio": replace(_BASIC, wad="basic_audio.wad", sense="sound"),
    "doom_basic_notifications": replace(_BASIC, wad="basic_notifications.wad", sense="message"),
    "doom_health_gathering": _GATHERING,
    "doom_health_gathering_supreme": replace(_GATHERING, wad="health_gathering_supreme.wad"),
    "doom_my_way_home": _WAY_HOME,
    "doom_my_way_home_flat_actions": replace(_WAY_HOME, controls=(TURN + WALK,)),
    "doom_defend_the_center": _CENTER,
    "doom_defend_the_center_flat_actions": replace(_CENTER, controls=(TURN + ATTACK,)),
    "doom_defend_the_line": replace(_CENTER, wad="defend_the_line.wad", timeout=0),
    "doom_deadly_corridor": Scenario(
        "deadly_corridor.wad",
        (TURN, WALK, STRAFE, ATTACK),
        ("hud", "weapon"),
        death_penalty=100,
        reward_scale=0.01,
        skill=5,
    ),
    "doom_predict_position": Scenario(
        "predict_position.wad",
        (TURN + ATTACK,),
        ("weapon",),
        living_reward=-0.001,
        timeout=300,
        start_time=16,
        skill=1,
        engine_arguments=NO_AUTOAIM,
    ),
    "doom_take_cover": Scenario("take_cover.wad", (STRAFE,), living_reward=1, reward_scale=0.01, timeout=0, skill=4),
    "doom_deathmatch": Scenario("deathmatch.wad", FULL_CONTROLS, EVERYTHING, timeout=4200),
    "doom_freedoom1": replace(_CAMPAIGN, game="freedoom1.wad", map="e1m1"),
    "doom_freedoom2": _CAMPAIGN,
    "doom_two_colors_easy": _TWO_COLORS,
    "doom_two_colors_hard": replace(_TWO_COLORS, wad="two_colors_hard.wad"),
    "doom_battle": _BATTLE,
    "doom_battle2": replace(_BATTLE, wad="battle2.wad"),
    "doom_benchmark": Scenario("battle.wad", (WALK + SIDESTEP + TURN[::-1] + ATTACK + RUN,), EVERYTHING, skill=2),
    "doom_deathmatch_bots": _MATCH,
    "doom_duel_bots": replace(_DUEL, agents=1, bots=1),
    "doom_duel": _DUEL,
    "doom_multi_duel": replace(_DUEL, wad="multi_duel.wad"),
    "doom_deathmatch_full": replace(_DUEL, wad="freedm.wad", agents=4, bots=4),
    "doom_dm": replace(_CROWD, wad="cig.wad"),
    "doom_dwango5": _CROWD,
}
