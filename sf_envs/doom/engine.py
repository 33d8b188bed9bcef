"""Starting a ViZDoom engine, a child process, so that it leaves nothing behind."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import vizdoom

from sf_envs.doom.scenarios import Scenario

PACKAGE = Path(vizdoom.__file__).parent


def configure_engine(scenario: Scenario, resolution: vizdoom.ScreenResolution) -> vizdoom.DoomGame:
    game = vizdoom.DoomGame()
    game.set_doom_game_path(str(PACKAGE / scenario.game))
    if scenario.wad:
        game.set_doom_scenario_path(str(PACKAGE / "scenarios" / scenario.wad))
    game.set_doom_map(scenario.map)
    game.set_doom_skill(scenario.skill)
    game.set_doom_config_path(os.devnull)
    game.add_game_args(scenario.engine_arguments)
    game.set_available_buttons([getattr(vizdoom.Button, name) for group in scenario.controls for name in group])

    game.set_living_reward(scenario.living_reward)
    game.set_death_penalty(scenario.death_penalty)
    game.set_map_exit_reward(scenario.exit_reward)
    game.set_episode_timeout(scenario.timeout)
    game.set_episode_start_time(scenario.start_time)

    game.set_window_visible(False)
    game.set_screen_resolution(resolution)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)  # channels last already, and the cheapest to produce
    game.set_render_hud("hud" in scenario.shown)
    game.set_render_weapon("weapon" in scenario.shown)
    game.set_render_crosshair("crosshair" in scenario.shown)
    game.set_render_decals(False)
    game.set_render_particles(False)
    game.set_render_screen_flashes(True)
    return game


def start_engine(game: vizdoom.DoomGame) -> None:
    # The engine makes a folder in its working directory, and two engines that share one race to make it.
    with tempfile.TemporaryDirectory(prefix="doom-") as scratch, contextlib.chdir(scratch):
        # It inherits the mask, so Ctrl-C in a terminal reaches us alone and we close it in good order.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            game.init()
            # Both sides have these mapped now. Without names, they vanish however the processes end.
            for file in Path("/dev/shm").glob(f"ViZDoom*{game.get_instance_id()}"):
                file.unlink()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
