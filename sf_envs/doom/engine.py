"""Starting a ViZDoom engine, a child process, so that it leaves nothing behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import vizdoom

from sf_core import UsageError
from sf_core.stopping import STOP_SIGNALS, blocking
from sf_envs.doom import sweeper
from sf_envs.doom.controls import Controls
from sf_envs.doom.scenarios import Scenario
from sf_envs.doom.settings import DoomOptions
from sf_envs.doom.wads import find_wad

PACKAGE = Path(vizdoom.__file__).parent
ENGINE_SHARED_BYTES = 2 << 20  # This is room for any engine. A small view takes far less.
MATCH_MINUTES = 4.0
MATCH_RULES = (
    "forcerespawn",
    "noautoaim",
    "respawnprotect",
    "spawnfarthest",
    "nocrouch",
    "nojump",
    "nofreelook",
    "noexit",
)


def configure_engine(
    scenario: Scenario,
    options: DoomOptions,
    resolution: vizdoom.ScreenResolution,
    agent_index: int = 0,
    network: str = "-host 1",
) -> vizdoom.DoomGame:
    """Set up an engine for a scenario, without starting it. In a match, `network` holds its host or join arguments."""
    game = vizdoom.DoomGame()
    game.set_doom_game_path(str(PACKAGE / scenario.game))
    if scenario.wad:
        game.set_doom_scenario_path(str(find_wad(scenario.wad, options.wad_dir)))
    game.set_doom_map(scenario.map)
    game.set_doom_skill(scenario.skill)
    game.set_doom_config_path(os.devnull)
    game.add_game_args(scenario.engine_arguments)
    if scenario.bots is not None:
        minutes = options.timelimit or MATCH_MINUTES
        game.add_game_args(f"{network} -deathmatch +timelimit {minutes}")
        game.add_game_args(f"+name AI{agent_index}{'' if agent_index else '_host'} +colorset {agent_index}")
        game.add_game_args(" ".join(f"+sv_{rule} 1" for rule in MATCH_RULES))
        game.add_game_args(f"+viz_respawn_delay {scenario.respawn_seconds}")
    elif options.timelimit or options.num_bots > 0 or options.num_agents > 1:
        raise UsageError("--num_agents, --num_bots and --timelimit are for the matches. Leave them out.")
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in Controls(scenario.controls).buttons])
    game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in scenario.variables])

    game.set_living_reward(scenario.living_reward)
    game.set_death_penalty(scenario.death_penalty)
    game.set_map_exit_reward(scenario.exit_reward)
    game.set_episode_timeout(scenario.timeout)
    game.set_episode_start_time(scenario.start_time)

    game.set_window_visible(False)
    game.set_screen_resolution(resolution)
    # This has its channels last already, and is the cheapest to produce.
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud("hud" in scenario.shown)
    game.set_render_weapon("weapon" in scenario.shown)
    game.set_render_crosshair("crosshair" in scenario.shown)
    game.set_render_decals(False)
    game.set_render_particles(False)
    game.set_render_screen_flashes(True)
    return game


class Launcher:
    """Starts this process's engines in a scratch folder.

    A helper process (sweeper.py) cleans up after them when the last env drops the launcher, or this process dies.
    """

    _of_process: ClassVar["weakref.WeakValueDictionary[int, Launcher]"] = weakref.WeakValueDictionary()

    @classmethod
    def shared(cls) -> "Launcher":
        """Return this process's launcher, creating it if no env holds one."""
        return cls._of_process.get(os.getpid()) or cls._of_process.setdefault(os.getpid(), cls())

    def __init__(self) -> None:
        # An engine makes a folder in its working directory, and those of two processes would race to make it.
        self.scratch = Path(tempfile.mkdtemp(prefix="doom-")).resolve()
        (self.scratch / "_vizdoom").mkdir()  # The engines of one match would race for it too.
        with blocking(*STOP_SIGNALS):
            command = [sys.executable, "-I", "-S", sweeper.__file__, str(self.scratch), *map(os.path.abspath, sys.path)]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        weakref.finalize(self, _dismiss, process)

    def start(self, game: vizdoom.DoomGame) -> None:
        with self.starting([game]):
            game.init()

    @contextlib.contextmanager
    def starting(self, games: Sequence[vizdoom.DoomGame]) -> Iterator[None]:
        """Surround the `init` calls of `games`, so that their shared memory is freed however the processes end."""
        _require_shared_memory()
        marker = self.scratch / sweeper.STARTING
        marker.write_text("\n".join(map(str, sweeper.shared_files())))
        # Ctrl-C in a terminal must reach us alone, so that we close the engine in good order.
        with contextlib.chdir(self.scratch), blocking(signal.SIGINT):
            yield
        # Both sides have these mapped now. Without names, they vanish however the processes end.
        for game in games:
            for file in sweeper.SHARED_MEMORY.glob(f"ViZDoom*{game.get_instance_id()}"):
                file.unlink()
        marker.unlink()


def _dismiss(process: subprocess.Popen) -> None:
    """Tell the sweeper process to clean up and exit, and wait briefly for it."""
    process.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=2)


def _require_shared_memory() -> None:
    """Raise UsageError if /dev/shm has no room for another engine, which would die of a bus error."""
    if (
        sweeper.SHARED_MEMORY.is_dir()
        and (usage := shutil.disk_usage(sweeper.SHARED_MEMORY)).free < ENGINE_SHARED_BYTES
    ):
        raise UsageError(
            f"The next Doom engine needs {ENGINE_SHARED_BYTES >> 20} MiB in {sweeper.SHARED_MEMORY}, which has "
            f"{usage.free / 2**20:.1f} of {usage.total / 2**20:.0f} MiB free. Enlarge it (Docker's --shm-size), "
            "or use fewer envs."
        )
