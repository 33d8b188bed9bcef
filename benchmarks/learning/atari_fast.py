"""Time --preset=fast on Pong from launch to a reward of 18, and train Breakout with it for up to 20 minutes.

    python -m benchmarks atari_fast

It takes about 20 minutes. Keep the machine otherwise idle.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.learning.fast_runs import (
    FAST_PRESET,
    RECIPES,
    draw_against_time,
    rewards,
    score,
    shown,
    train,
    when_reached,
)
from benchmarks.reporting import describe_machine, table, write_section

GOOD, GAMES, SEED, MOST_SECONDS = 18, 20, 1, 1200


def measure(scratch: Path) -> None:
    flags = RECIPES[FAST_PRESET] | {"train_for_seconds": MOST_SECONDS}
    pong = train("atari_pong", SEED, scratch / "pong", flags, GOOD)
    runs = {"atari_pong": pong, "atari_breakout": train("atari_breakout", SEED, scratch / "breakout", flags)}
    ends = {env: rewards(done)[-1] for env, done in runs.items()}
    rows = [
        [f"`{env}`", shown(end.wall_time), shown(end.env_steps, 1000), f"{end.value:.1f}", score(runs[env], 1, GAMES)]
        for env, end in ends.items()
    ]
    write_section(
        "fast_atari",
        table(["Game", "Seconds", "Thousands of frames", "Training reward", f"Score over {GAMES} games"], rows),
        f"On {describe_machine()}. Seconds from launch to a training reward of {GOOD} on Pong: "
        f"**{shown(when_reached(pong, GOOD)[0])}**.",
        draw_against_time("atari_fast_curves.png", {env: {FAST_PRESET: done} for env, done in runs.items()}),
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
