"""Reading a scenario of the user's own from a ViZDoom .cfg file, with ViZDoom's parser."""

import re
import tempfile
from pathlib import Path

import vizdoom

from sf_core import UsageError
from sf_core.files import read_text
from sf_envs.doom.controls import controls_of
from sf_envs.doom.engine import output_to
from sf_envs.doom.scenarios import BASE_GAME, BUFFERS, Scenario
from sf_envs.doom.wads import shipped_wad

NO_MAP = "?"  # This stays if the file names none.
# We host a match ourselves, and a run would not keep a copy of the files that the others name.
REFUSED_ARGUMENTS = {
    **dict.fromkeys(("-host", "-join"), "Use --num_agents and --num_bots"),
    **dict.fromkeys(("-file", "-deh"), "Merge that file into the WAD of doom_scenario_path"),
}


def read_scenario(path: Path) -> Scenario:
    """Return the scenario that a .cfg file describes. The variables and buffers that it enables are observed."""
    text, game = _parsed(path)
    buttons = {button.name: game.get_button_max_value(button) for button in game.get_available_buttons()}
    if not buttons:
        raise UsageError(f"{path} gives the agent no buttons. List them, as in: available_buttons = {{ ATTACK }}")
    arguments = game.get_game_args().lower().split()
    for argument in REFUSED_ARGUMENTS.keys() & arguments:
        raise UsageError(f"{path} has {argument} in its game_args. {REFUSED_ARGUMENTS[argument]} instead.")
    wad = game.get_doom_scenario_path()
    return Scenario(
        wad=str(_located(wad, path)) if wad else None,
        controls=controls_of(buttons),
        engine_config=text,
        game=str(_located(game.get_doom_game_path() or BASE_GAME, path)),
        maps=() if game.get_doom_map() == NO_MAP else (game.get_doom_map(),),
        skills=(game.get_doom_skill(),),
        timeout=game.get_episode_timeout(),
        senses=tuple(sense for sense, buffer in BUFFERS.items() if getattr(game, f"is_{buffer}_buffer_enabled")()),
        variables=tuple(variable.name for variable in game.get_available_game_variables()),
        bots=0 if "-deathmatch" in arguments else None,
        has_goal=game.get_map_exit_reward() > 0,
    )


def buttons_in(path: Path) -> list[str]:
    """List a .cfg file's buttons in its own order."""
    return [button.name for button in _parsed(path)[1].get_available_buttons()]


def scenario_files(path: Path) -> dict[str, bytes]:
    """Return the contents of a .cfg file and of its WADs, by name, such that they work side by side in any folder."""
    text, game = _parsed(path)
    wads = {}
    for key in ("doom_game_path", "doom_scenario_path"):
        if not (written := getattr(game, f"get_{key}")()):
            continue
        wad = _located(written, path)
        if wad != shipped_wad(wad.name):
            wads[wad.name] = wad.read_bytes()
        if written != wad.name:
            text += f"\n{key} = {wad.name}\n"  # Of two lines with one key, the later wins.
    return {path.name: text.encode(), **wads}


def _parsed(path: Path) -> tuple[str, vizdoom.DoomGame]:
    """Return a file's text, and a game that has read it. ViZDoom would skip a faulty line, and play another task."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Give the path of a ViZDoom scenario's .cfg file.")
    # A comment may be in any encoding, and text from a web page has spaces that do not break.
    text = read_text(path, errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    game = vizdoom.DoomGame()
    game.set_doom_map(NO_MAP)
    with tempfile.TemporaryFile() as printed:
        with output_to(printed):
            is_valid = game.set_config(text)
        printed.seek(0)
        first_warning = printed.readline().decode(errors="replace")
    if not is_valid:
        fault = re.sub(r'^.*?"config string"\. |\.? Lines? ignored\.', "", first_warning)
        raise UsageError(f"ViZDoom cannot read {path}. {' '.join(fault.split())[:200]}. Correct that line.")
    return text, game


def _located(written: str, config: Path) -> Path:
    """Find the WAD that a .cfg file names. It may be spelled as on Windows, or have been moved beside the file."""
    named = config.absolute().parent / written.strip('"').replace("\\", "/")
    for folder in (named.parent, config.absolute().parent):
        spelled_alike = [path for path in sorted(folder.glob("*")) if path.name.lower() == named.name.lower()]
        if found := next(filter(Path.is_file, [folder / named.name, *spelled_alike]), None):
            return found
    if written == named.name and (shipped := shipped_wad(named.name)):
        return shipped
    raise UsageError(f"{config} names {written}, but there is no {named}. Put the WAD there, or correct that line.")
