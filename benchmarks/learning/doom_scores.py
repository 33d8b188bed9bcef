"""Train the default Doom agent on ten seeds until it is good, and the last few of them to the end, to be scored.

    python -m benchmarks doom_scores

It takes about half an hour. A run that is already in --train_dir is resumed.
"""

import argparse
import math
import statistics
from pathlib import Path

from benchmarks.learning.doom_fast import GOOD, MAZE
from benchmarks.learning.fast_runs import TOO_EARLY, shown, train
from benchmarks.reporting import ROOT, draw_curves, evaluate, reward_curve, table, with_standard_error, write_section

EPISODES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(11, 21)))
    parser.add_argument("--scored", type=int, default=3, help="this many of the seeds use the whole budget")
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "doom_scores")
    arguments = parser.parse_args()

    frames, scores, curves = [], [], {}
    for seed in arguments.seeds:
        is_scored = seed in arguments.seeds[::-1][: arguments.scored]
        folder = arguments.train_dir.resolve() / f"seed{seed}"
        run_dir = train(MAZE, seed, folder, {"score_episodes": 0}, math.inf if is_scored else GOOD).run_dir
        curve = curves[f"seed {seed}"] = reward_curve(run_dir)
        good = (point.env_steps for point in curve if point.value >= GOOD and point.env_steps >= TOO_EARLY)
        frames.append(next(good, math.inf))
        scores.append(with_standard_error(evaluate(run_dir, EPISODES), 1) if is_scored else "")
        print(f"Seed {seed}: {frames[-1]:,} frames {scores[-1]}", flush=True)

    header = ["Seed", f"Thousands of frames to a training reward of {GOOD}", f"Score over {EPISODES} episodes"]
    rows = [[seed, shown(each, 1000), score] for seed, each, score in zip(arguments.seeds, frames, scores, strict=True)]
    rows.append(["Median", f"**{shown(statistics.median(frames), 1000)}**", ""])
    write_section("doom_scores", table(header, rows), draw_curves("doom_learning_curves.png", {MAZE: curves}))


if __name__ == "__main__":
    main()
