"""Our speed and time to a score on a simulator of 4,096 drones, against rsl_rl's. It takes about 20 minutes on a CPU.

python -m benchmarks simulators [--device=gpu]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import linear_regression, median

import torch

import sf_core
from benchmarks.gpu import drones
from benchmarks.peers.contenders import python_of
from benchmarks.peers.workloads import DRONES, LEGGED_LAYERS, RSL_RL, as_in_rsl_rl
from benchmarks.reporting import ROOT, describe_machine, script_result, table, train_afresh, write_section
from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import SECONDS_TAG, read_curve

COPIES = 4096
BATCH = 24 * COPIES
SEEDS = (1, 2, 3)
MODELS = {"64, 64": ([64, 64], 12), "512, 256, 128": (LEGGED_LAYERS, 3)}  # Each has its layers, and updates to time.
UPDATES = 30  # By then rsl_rl's score has levelled off.
SCORE_EVERY = 2
BUDGETS = range(1_000_000, 10_000_000, 1_000_000)


def rsl_rl(device: str, **work: object) -> list[dict[str, float]]:
    work |= {"copies": COPIES, "device": "cuda:0" if device == "gpu" else "cpu"}
    return script_result(str(python_of(RSL_RL, device)), "rsl_rl_training.py", json.dumps(work))["points"]


def speeds(run_dir: Path, device: str, seed: int, layers: list[int], updates: int) -> tuple[float, float]:
    """Return our steps per second and rsl_rl's. The first update of each is left out."""
    flags = *as_in_rsl_rl(COPIES, layers), f"--summary_every_env_steps={BATCH}", "--score_episodes=0"
    compiles = "--compile=on" if device == "cpu" else "--compile=off"  # A run of any real length would.
    train_afresh(run_dir, DRONES, updates * BATCH, seed, f"--device={device}", compiles, *flags)
    ours = read_curve(RunFolder(run_dir).summaries, SECONDS_TAG)
    theirs = rsl_rl(device, seed=seed, layers=layers, updates=updates, score_every=0)
    return (
        linear_regression([point.value for point in ours], [point.env_steps for point in ours]).slope,
        linear_regression([point["seconds"] for point in theirs], [point["steps"] for point in theirs]).slope,
    )


def race(run_dir: Path, device: str, seed: int) -> list[float]:
    """Return rsl_rl's best score with its steps and seconds, and the same for our least budget that matches it."""
    points = rsl_rl(device, seed=seed, layers=None, updates=UPDATES, score_every=SCORE_EVERY)
    best = max(points, key=lambda point: point["score"])
    for budget in BUDGETS:
        with tempfile.TemporaryDirectory() as cache:  # Every run pays for its compilation.
            os.environ["XDG_CACHE_HOME"] = cache
            seconds = train_afresh(run_dir, DRONES, budget, seed, f"--device={device}")
        if (score := score_of(run_dir)) >= best["score"]:
            break
    return [best["score"], best["steps"], best["seconds"], score, budget, seconds]


def score_of(run_dir: Path) -> float:
    policy = sf_core.load_policy(run_dir)
    return drones.score(lambda obs: torch.from_numpy(policy.act(obs, deterministic=True)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    device = parser.parse_args().device
    os.environ["PYTHONPATH"] = str(ROOT)
    speed_rows = []
    race_rows = []
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        for name, (layers, updates) in MODELS.items():
            pairs = [speeds(run_dir, device, seed, layers, updates) for seed in SEEDS]
            ratios = sorted(ours / theirs for ours, theirs in pairs)
            medians = (f"{median(each):,.0f}" for each in zip(*pairs, strict=True))
            speed_rows.append([name, *medians, f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"])
            print(speed_rows[-1], flush=True)
        for seed in SEEDS:
            race_rows.append([seed, *(f"{figure:,.0f}" for figure in race(run_dir, device, seed))])
            print(race_rows[-1], flush=True)
    write_section(
        f"simulators_{device}",
        table(["Layers", "sample-forge, steps/s", "rsl_rl, steps/s", "Ratio"], speed_rows),
        table(
            ["Seed", "rsl_rl's score", "Its steps", "Its seconds", "Our score", "Our steps", "Our seconds"], race_rows
        ),
        f"On {describe_machine()}.",
    )


if __name__ == "__main__":
    main()
