"""Train on the native path and on PyTorch's with the same seeds, and write up how well each learns per frame.

    python benchmarks/native_learning.py

A run that is unfinished in --train_dir is resumed, and a finished one is only scored.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
from reporting import ROOT, evaluate, reward_curve, run_command, table, with_standard_error, write_section

from sf_core.processes.cpus import Cpus

EPISODES = 20
FRAMES = {"CartPole-v1": 100_000, "mujoco_halfcheetah": 400_000}
PATHS = {"Native": True, "PyTorch": False}


def mean_over_training(run_dir: Path, frames: int) -> float:
    """The mean of the reward curve over frames, so that a faster run's fewer points weigh the same."""
    curve = reward_curve(run_dir)
    steps, rewards = [point.env_steps for point in curve], [point.value for point in curve]
    return float(np.interp(np.linspace(0, frames, 100), steps, rewards).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 11))
    parser.add_argument("--jobs", type=int, default=Cpus.detect().usable, help="runs at once, each in one process")
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "native_learning")
    arguments = parser.parse_args()

    def train_and_score(run: tuple[str, str, int]) -> tuple[float, float]:
        env, path, seed = run
        run_dir = arguments.train_dir / f"{env}_{path}_{seed}"
        flags = [f"--env={env}", f"--seed={seed}", f"--native={PATHS[path]}", f"--train_for_env_steps={FRAMES[env]}"]
        run_command("train", run_dir, *flags, "--serial_mode", "--preset=basic")
        during, after = mean_over_training(run_dir, FRAMES[env]), fmean(evaluate(run_dir, EPISODES))
        print(f"{env}, {path}, seed {seed}: {during:,.0f} during training, {after:,.0f} after it", flush=True)
        return during, after

    runs = list(itertools.product(FRAMES, PATHS, arguments.seeds))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        scores = dict(zip(runs, pool.map(train_and_score, runs), strict=True))

    rows = []
    for env, path in itertools.product(FRAMES, PATHS):
        during, after = zip(*(scores[env, path, seed] for seed in arguments.seeds), strict=True)
        means = [with_standard_error(values, 0) for values in (during, after)]
        each = " / ".join(f"{score:,.0f}" for score in after)
        rows.append([f"`{env}`, {FRAMES[env]:,}", path, *means, each])
    header = ["Env and steps", "Path", "Mean reward during training", "Score after it", "Each seed's score"]
    write_section("native_learning", table(header, rows))


if __name__ == "__main__":
    main()
