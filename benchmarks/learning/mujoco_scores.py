"""Train the default MuJoCo agent on four tasks and three seeds, and write the scores and curves into the docs.

    python -m benchmarks mujoco_scores

A run that is unfinished in --train_dir is resumed, and a finished one is only scored.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.reporting import ROOT, draw_curves, evaluate, reward_curve, run_command, table, write_section
from sf_core.processes.machine import Cpus

EPISODES = 30
PUBLISHED = {  # PPO's return at 1M steps: CleanRL's, and Tianshou's
    "mujoco_halfcheetah": ("1,443", "5,784"),
    "mujoco_hopper": ("2,383", "2,609"),
    "mujoco_walker": ("2,288", "3,589"),
    "mujoco_ant": ("", "3,258"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=Cpus.detect().usable, help="runs at once, each in one process")
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "mujoco_scores")
    arguments = parser.parse_args()

    def train_and_score(run: tuple[str, int]) -> float:
        env, seed = run
        run_dir = arguments.train_dir / f"{env}_{seed}"
        run_command("train", run_dir, f"--env={env}", f"--seed={seed}", "--serial_mode")
        score = fmean(evaluate(run_dir, EPISODES))
        print(f"{env}, seed {seed}: {score:,.0f}", flush=True)
        return score

    runs = list(itertools.product(PUBLISHED, arguments.seeds))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        scores = dict(zip(runs, pool.map(train_and_score, runs), strict=True))

    rows, panels = [], {}
    for env, published in PUBLISHED.items():
        own = [scores[env, seed] for seed in arguments.seeds]
        panels[env] = {f"seed {seed}": reward_curve(arguments.train_dir / f"{env}_{seed}") for seed in arguments.seeds}
        in_training = fmean(curve[-1].value for curve in panels[env].values())
        each = " / ".join(f"{score:,.0f}" for score in own)
        rows.append([f"`{env}`", each, f"**{fmean(own):,.0f}**", f"{in_training:,.0f}", *published])
    header = ["Env", "Each seed", "Mean", "Last 100 training episodes", "CleanRL", "Tianshou"]
    write_section("mujoco_scores", table(header, rows), draw_curves("mujoco_learning_curves.png", panels))


if __name__ == "__main__":
    main()
