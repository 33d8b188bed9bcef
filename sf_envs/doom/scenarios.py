"""What a Doom scenario is, and the definition of each built-in one, by env name.

Their buttons, rewards and rendering are set here, not read from ViZDoom's .cfg files, which differ from what Sample
Factory's agents were trained on.
"""

from dataclasses import dataclass, field, replace

from sf_envs.doom.controls import CYCLE_WEAPONS, STRAFE, TURN, WALK, Control, Mouse

Scheme = dict[str, dict[str, tuple[float, float] | float]]  # `shaping.py` describes it.

FRAMES_PER_MINUTE = 35 * 60
MATCH_FRAMES = 4 * FRAMES_PER_MINUTE
BASE_GAME = "freedoom2.wad"
# The engine's name for the buffer that each sense reads.
BUFFERS = {"depth": "depth", "labels": "labels", "automap": "automap", "sound": "audio", "words": "notifications"}


@dataclass(frozen=True)
class Scenario:
    """A Doom task, built in or read from a file: its maps, controls, rewards and time limit, and what is observed.

    Attributes:
        wad: The name of a WAD that is shipped or downloaded, or a path. None plays the base game's own maps.
        controls: The agent makes one choice for each.
        engine_config: Rewards, rendering and other settings of the engine, in the syntax of a .cfg file.
        game: The base game's WAD, by name or by path.
        maps, skills: Each episode draws one of each. With no map, the first of the WAD is played.
        timeout: The frames that an episode lasts at most, or 0 for no limit.
        reward_scale: It multiplies the engine's reward, but not the shaping.
        shaping: What the scenario pays besides, unless the user changes that.
        senses: The names of what is observed beside the screen.
        fight_variables: With any, the 23 measurements of a fight are observed. Those not listed here read 0.
        variables: The game variables that are observed as they are.
        bots: With a number, the game is a deathmatch.
        has_goal: Whether leaving the map alive is a success.
        has_rare_reward: Whether random play seldom finds any.
        needs_long_horizon: It chooses between two sets of learning settings.
    """

    wad: str | None
    controls: tuple[Control, ...]
    engine_config: str
    game: str = BASE_GAME
    maps: tuple[str, ...] = ("map01",)
    skills: tuple[int, ...] = (3,)
    timeout: int = FRAMES_PER_MINUTE
    reward_scale: float = 1.0
    shaping: Scheme = field(default_factory=dict)
    senses: tuple[str, ...] = ()
    fight_variables: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    bots: int | None = None
    agents: int = 1
    respawn_seconds: int = 0
    has_goal: bool = False
    has_rare_reward: bool = False
    needs_long_horizon: bool = True

    @property
    def is_match(self) -> bool:
        return self.bots is not None


def _config(*shown: str, **settings: object) -> str:
    """Write the engine's settings. Of the HUD, the weapon and the crosshair, only those in `shown` are drawn."""
    settings |= {f"render_{part}": part in shown for part in ("hud", "weapon", "crosshair")}
    settings |= {"render_decals": False, "render_particles": False, "render_screen_flashes": True}
    return "".join(f"{name} = {value}\n" for name, value in settings.items())


ATTACK = ("ATTACK",)
WEAPONS = tuple(f"SELECT_WEAPON{slot}" for slot in range(1, 8))
SIDESTEP = STRAFE[::-1]
RUN = ("SPEED",)
FULL_CONTROLS = (TURN, WALK, STRAFE, ATTACK, RUN, WEAPONS)
NO_AUTOAIM = "game_args = +sv_noautoaim 1\n"
EVERYTHING_SHOWN = _config("hud", "weapon", "crosshair")
BATTLE_VARIABLES = ("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "HEALTH", "USER2", "PLAYER_COUNT")
MATCH_VARIABLES = (
    *BATTLE_VARIABLES,
    *("ARMOR", "ATTACK_READY"),
    *(f"{kind}{slot}" for kind in ("WEAPON", "AMMO") for slot in range(8)),
)
WEAPON_WORTH = (1, 1, 1, 5, 5, 5, 10, 10)
FOR_HOLDING_A_WEAPON: Scheme = {"selected_weapon": {f"SELECTED{slot}": 0.002 for slot in range(len(WEAPON_WORTH))}}


def match_shaping(agents: int) -> Scheme:
    """Return what a deathmatch pays by default, since its map pays nothing."""
    delta: dict[str, tuple[float, float] | float] = {
        "FRAGCOUNT": (1.0, -1.5),
        "DEATHCOUNT": (-0.75, 0.75),
        "HITCOUNT": (0.01, -0.01),
        "DAMAGECOUNT": (0.003, -0.003),
        "HEALTH": (0.005, -0.003),
        "ARMOR": (0.005, -0.001),
    }
    if agents > 1:  # What one gains, the other loses.
        delta |= {"FRAGCOUNT": (1.0, -0.001), "DEATHCOUNT": (-1.0, 1.0), "HITCOUNT": (0.0, 0.0)}
        delta |= dict.fromkeys(("DAMAGECOUNT", "HEALTH"), (0.01, -0.01))
    for slot, worth in enumerate(WEAPON_WORTH):
        delta |= {f"WEAPON{slot}": (0.02 * worth, -0.01 * worth), f"AMMO{slot}": (0.0002 * worth, -0.0001 * worth)}
    return {"delta": delta, **FOR_HOLDING_A_WEAPON}


_BASIC = Scenario(
    "basic.wad",
    (STRAFE + ATTACK,),
    _config("hud", "weapon", living_reward=-1, episode_start_time=14),
    skills=(5,),
    timeout=300,
    reward_scale=0.01,
    needs_long_horizon=False,
)
_GATHERING = Scenario(
    "health_gathering.wad",
    (TURN + WALK,),
    _config(living_reward=0.01),
    shaping={"delta": {"HEALINGS": (1.0, 0.0)}},
    needs_long_horizon=False,
)
_WAY_HOME = Scenario(
    "my_way_home.wad",
    (TURN, WALK),
    _config("weapon", living_reward=-0.0001, episode_start_time=10),
    skills=(5,),
    has_goal=True,
    has_rare_reward=True,
)
_CENTER = Scenario(
    "defend_the_center.wad",
    (TURN, ATTACK),
    _config("hud", "weapon", death_penalty=1, episode_start_time=10),
    needs_long_horizon=False,
)
_CAMPAIGN = Scenario(
    None,
    (*FULL_CONTROLS, ("USE",)),
    _config("hud", "weapon", map_exit_reward=1),
    timeout=60 * FRAMES_PER_MINUTE,
    has_goal=True,
)
_TWO_COLORS = replace(_GATHERING, wad="two_colors_easy.wad", controls=(TURN, WALK))
_BATTLE = Scenario(
    "battle.wad",
    (WALK, SIDESTEP, ATTACK, RUN, Mouse(11, 10.0)),
    EVERYTHING_SHOWN,
    skills=(2,),
    shaping={"delta": {"HEALTH": (0.005, -0.003)}, **FOR_HOLDING_A_WEAPON},
    fight_variables=BATTLE_VARIABLES,
)
_MATCH = Scenario(
    "dwango5.wad",
    (WALK, SIDESTEP, WEAPONS, ATTACK, RUN, Mouse(21, 12.5)),
    EVERYTHING_SHOWN,
    timeout=MATCH_FRAMES,
    fight_variables=MATCH_VARIABLES,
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
    "doom_simpler_basic": replace(_BASIC, wad="simpler_basic.wad", skills=(3,)),
    "doom_rocket_basic": replace(
        _BASIC, wad="rocket_basic.wad", skills=(3,), engine_config=_BASIC.engine_config + NO_AUTOAIM
    ),
    "doom_basic_audio": replace(_BASIC, wad="basic_audio.wad", senses=("sound",)),
    "doom_basic_notifications": replace(_BASIC, wad="basic_notifications.wad", senses=("words",)),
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
        _config("hud", "weapon", death_penalty=100),
        skills=(5,),
        reward_scale=0.01,
        has_goal=True,
    ),
    "doom_predict_position": Scenario(
        "predict_position.wad",
        (TURN + ATTACK,),
        _config("weapon", living_reward=-0.001, episode_start_time=16) + NO_AUTOAIM,
        skills=(1,),
        timeout=300,
    ),
    "doom_take_cover": Scenario(
        "take_cover.wad", (STRAFE,), _config(living_reward=1), skills=(4,), timeout=0, reward_scale=0.01
    ),
    "doom_deathmatch": Scenario("deathmatch.wad", FULL_CONTROLS, EVERYTHING_SHOWN, timeout=4200),
    "doom_freedoom1": replace(_CAMPAIGN, game="freedoom1.wad", maps=("e1m1",)),
    "doom_freedoom2": _CAMPAIGN,
    "doom_two_colors_easy": _TWO_COLORS,
    "doom_two_colors_hard": replace(_TWO_COLORS, wad="two_colors_hard.wad"),
    "doom_battle": _BATTLE,
    "doom_battle2": replace(_BATTLE, wad="battle2.wad"),
    "doom_benchmark": Scenario(
        "battle.wad", (WALK + SIDESTEP + TURN[::-1] + ATTACK + RUN,), EVERYTHING_SHOWN, skills=(2,)
    ),
    "doom_deathmatch_bots": _MATCH,
    "doom_duel_bots": replace(_DUEL, agents=1, bots=1),
    "doom_duel": _DUEL,
    "doom_multi_duel": replace(_DUEL, wad="multi_duel.wad"),
    "doom_deathmatch_full": replace(_DUEL, wad="freedm.wad", agents=4, bots=4),
    "doom_dm": replace(_CROWD, wad="cig.wad"),
    "doom_dwango5": _CROWD,
}
