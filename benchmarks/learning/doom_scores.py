"""Train the default Doom agent on several seeds, score each over 100 episodes, and draw the learning curves.

    python -m benchmarks doom_scores

A seed that is already trained in --train_dir is only scored.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.reporting import ROOT, draw_curves, reward_curve, table, with_standard_error, write_section

ENV = "doom_health_gathering_supreme"
EPISODES = 100


def train_and_score(train_dir: Path, seed: int) -> tuple[list[float], list[float]]:
    """The reward and the true objective of each episode."""
    run = [f"--train_dir={train_dir}", f"--experiment=seed{seed}", f"--seed={seed}"]
    subprocess.run([sys.executable, "-m", "sf_examples.train_vizdoom", f"--env={ENV}", *run], check=True)
    enjoy = [sys.executable, "-m", "sf_examples.enjoy_vizdoom", "--no_render", f"--max_num_episodes={EPISODES}", *run]
    output = subprocess.run(enjoy, check=True, stdout=subprocess.PIPE, text=True).stdout
    episodes = re.findall(r"^Episode \d+: reward (\S+), true_objective (\S+),", output, re.MULTILINE)
    return [float(reward) for reward, _ in episodes], [float(objective) for _, objective in episodes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "doom_scores")
    arguments = parser.parse_args()

    rows, means, curves = [], [], {}
    for seed in arguments.seeds:
        rewards, objectives = train_and_score(arguments.train_dir, seed)
        curve = curves[f"seed {seed}"] = reward_curve(arguments.train_dir / f"seed{seed}")
        reached = next((f"{point.env_steps / 1e6:.2f}M" for point in curve if point.value >= 20), "never")
        means.append(statistics.fmean(rewards))
        rows.append([seed, with_standard_error(rewards, 1), f"{statistics.fmean(objectives):.1f}", reached])

    header = ["Seed", "Reward ± standard error", "True objective", "Frames to a training reward of 20"]
    rows.append(["Mean", f"**{statistics.fmean(means):.1f}**", "", ""])
    write_section("doom_scores", table(header, rows), draw_curves("doom_learning_curves.png", {ENV: curves}))


if __name__ == "__main__":
    main()
