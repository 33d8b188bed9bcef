"""Time Pong from launch to a reward of 18, with --preset=fast and without, and train Breakout with the preset.

    python benchmarks/atari_fast.py

It takes about 20 minutes. Keep the machine otherwise idle.
"""

import argparse
import tempfile
from pathlib import Path

from fast_runs import FAST_PRESET, RECIPES, draw_against_time, rewards, score, shown, train, when_reached
from reporting import describe_machine, table, write_section

GOOD, GAMES, SEED, MOST_SECONDS = 18, 20, 1, 1200


def measure(scratch: Path) -> None:
    recipes = {name: flags | {"train_for_seconds": MOST_SECONDS} for name, flags in RECIPES.items()}
    pong = {name: train("atari_pong", SEED, scratch / name, flags, GOOD) for name, flags in recipes.items()}
    breakout = train("atari_breakout", SEED, scratch / "breakout", recipes[FAST_PRESET])
    reached = {name: when_reached(done, GOOD) for name, done in pong.items()}
    rows = [[name, shown(at[0]), shown(at[1], 1000), score(pong[name], 1, GAMES)] for name, at in reached.items()]
    curve = rewards(breakout)
    meanwhile = [point for point in curve if point.wall_time <= reached[FAST_PRESET][0]][-1]
    write_section(
        "fast_atari",
        table(["Pong", f"Seconds to a reward of {GOOD}", "Thousands of frames", f"Score over {GAMES} games"], rows),
        f"With the preset, Breakout's training reward is {meanwhile.value:.0f} after {meanwhile.wall_time:.0f} s. It "
        f"ends after {curve[-1].wall_time:.0f} s and {curve[-1].env_steps / 1e6:.1f}M frames, and then scores "
        f"**{score(breakout, 0, GAMES)}** over {GAMES} games. That is on {describe_machine()}.",
        draw_against_time("atari_fast_curves.png", {"atari_breakout": {FAST_PRESET: breakout}, "atari_pong": pong}),
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
