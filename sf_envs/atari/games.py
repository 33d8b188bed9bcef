"""The standard 57 games: our name for each, which is Sample Factory's, and its ROM's name in ALE."""

_ROMS = """
alien amidar assault asterix asteroids atlantis bank_heist battle_zone beam_rider berzerk bowling boxing breakout
centipede chopper_command crazy_climber defender demon_attack double_dunk enduro fishing_derby freeway frostbite gopher
gravitar hero ice_hockey jamesbond kangaroo krull kung_fu_master montezuma_revenge ms_pacman name_this_game phoenix
pitfall pong private_eye qbert riverraid road_runner robotank seaquest skiing solaris space_invaders star_gunner
surround tennis time_pilot tutankham up_n_down venture video_pinball wizard_of_wor yars_revenge zaxxon
"""
_ODD_NAMES = {
    "asteroids": "asteroid",
    "kung_fu_master": "kongfumaster",
    "montezuma_revenge": "montezuma",
    "private_eye": "privateye",
}

GAMES = {f"atari_{_ODD_NAMES.get(rom, rom.replace('_', ''))}": rom for rom in _ROMS.split()}


def frame_limit(rom: str) -> int:
    """Return an episode's frame limit: half an hour, or five minutes where an agent can stand still for ever."""
    return 18_000 if rom == "montezuma_revenge" else 108_000
