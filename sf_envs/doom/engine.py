"""Setting up a ViZDoom engine, a child process, and starting it so that it leaves nothing behind."""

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
from typing import IO, Any, ClassVar

import vizdoom

from sf_core import UsageError
from sf_core.stopping import STOP_SIGNALS, blocking
from sf_envs.doom import sweeper
from sf_envs.doom.controls import Controls
from sf_envs.doom.levels import Level
from sf_envs.doom.scenarios import BUFFERS, Scenario
from sf_envs.doom.variables import GAME_VARIABLES

ENGINE_SHARED_BYTES = 2 << 20  # This is room for any engine. A small view takes far less.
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
ALONE = "-host 1"  # Such a host opens no port.

# A scenario's file may have been written for playing by hand, or for another program. These settings win over its own.
FOR_TRAINING = {
    "mode": vizdoom.Mode.PLAYER,
    "window_visible": False,
    "sound_enabled": False,
    "console_enabled": False,
    "render_all_frames": False,
    "objects_info_enabled": False,
    "sectors_info_enabled": False,
    **{f"{buffer}_buffer_enabled": False for buffer in BUFFERS.values()},
    # This has its channels last already, and is the cheapest to produce.
    "screen_format": vizdoom.ScreenFormat.RGB24,
    # The env keeps the time limit, because the engine gives no last frame when it ends an episode.
    "episode_timeout": 0,
}


class Engine(vizdoom.DoomGame):
    """A ViZDoom game that is set up for a scenario, whose WADs are given by their paths. It has not started yet.

    In a match, `network` holds the arguments that host or join it.
    """

    def __init__(
        self,
        scenario: Scenario,
        level: Level,
        resolution: vizdoom.ScreenResolution,
        agent_index: int = 0,
        network: str = ALONE,
    ) -> None:
        super().__init__()
        self._scenario = scenario
        self.level = level
        self.set_config(scenario.engine_config)
        self.set_config(FOR_TRAINING | {"screen_resolution": resolution})
        self.set_vizdoom_path(vizdoom.exe_path)
        self.set_doom_config_path(os.devnull)
        self.set_doom_game_path(scenario.game)
        self.set_doom_scenario_path(scenario.wad or "")
        self.set_doom_map(level.map)
        self.set_doom_skill(level.skill)
        self.set_available_buttons([getattr(vizdoom.Button, name) for name in Controls(scenario.controls).buttons])
        if scenario.is_match:
            self.add_game_args(f"{network} -deathmatch +viz_respawn_delay {scenario.respawn_seconds}")
            self.add_game_args(f"+name AI{agent_index}{'' if agent_index else '_host'} +colorset {agent_index}")
            self.add_game_args(" ".join(f"+sv_{rule} 1" for rule in MATCH_RULES))

    def set_doom_skill(self, skill: Any) -> None:
        """Set the skill of the next episode. On a running engine, ViZDoom's own method always gives skill 1."""
        self._skill = min(max(int(skill), 1), 5)
        if self.is_running():
            self.send_game_command(f"skill {self._skill - 1}")

    def get_doom_skill(self) -> int:
        return self._skill

    def init(self) -> None:
        super().set_doom_skill(self._skill)
        super().init()

    def read(self, variable: str) -> float:
        return self.get_game_variable(GAME_VARIABLES[variable])

    def begin_episode(self, launcher: "Launcher", level: Level, seed: int, repeats: bool, recording: str = "") -> None:
        """Begin an episode of one agent, starting the engine if need be.

        A match depends on those that its engine played before, so one that `repeats` with its seed gets a new engine.
        """
        if self._scenario.is_match and (repeats or level != self.level):
            self.close()
        # Only a change is passed on, so that what a wrapper has set on the engine holds.
        if level.map != self.level.map:
            self.set_doom_map(level.map)
        if level.skill != self.level.skill:
            self.set_doom_skill(level.skill)
        self.level = level
        if not self.is_running():
            self.set_seed(seed)  # Which bots join depends on how the engine started.
            launcher.start(self)
        self.set_seed(seed)
        self.new_episode(recording)
        self.add_bots()

    def add_bots(self) -> None:
        """Replace the bots of a match with new ones."""
        if self._scenario.bots is not None:
            self.send_game_command("removebots")
            for _ in range(self._scenario.bots):
                self.send_game_command("addbot")


@contextlib.contextmanager
def output_to(file: IO[bytes]) -> Iterator[None]:
    """Send what ViZDoom prints meanwhile to a file, and all that the engines that start meanwhile ever print."""
    sys.stdout.flush()
    with contextlib.ExitStack() as undo:
        for stream in (1, 2):
            undo.callback(os.close, kept := os.dup(stream))
            undo.callback(os.dup2, kept, stream)
            os.dup2(file.fileno(), stream)
        yield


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
