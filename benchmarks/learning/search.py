"""Search for 15 minutes on each of two envs, and compare the result with poor settings and with the defaults.

    python -m benchmarks search

Each env has a CPU of its own. It needs the search extra and gymnasium[box2d], and resumes if it is stopped.
"""

import argparse
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import sf_core
from benchmarks.reporting import ROOT, describe_machine, table, with_standard_error, write_section
from sf_core.processes.machine import Cpus

FRAMES = {"Pendulum-v1": 50_000, "LunarLander-v3": 150_000}
# Cautious values, as they are often copied from recipes for images.
POOR = "--learning_rate=1e-4", "--num_epochs=1", "--batch_size=1024", "--ppo_clip_ratio=0.1"
SEEDS, EPISODES = 5, 20


def measure(env: str, cpu: int, seconds: float, train_dir: Path) -> list[str]:
    os.sched_setaffinity(0, [cpu])
    folder, frames = train_dir / env, FRAMES[env]
    best = sf_core.search(env, search_seconds=seconds, train_for_env_steps=frames, train_dir=folder, preset="basic")
    common = f"--env={env}", f"--train_for_env_steps={frames}", f"--train_dir={folder}", f"--num_seeds={SEEDS}"
    evaluation = f"--eval_every_env_steps={frames}", f"--eval_episodes={EPISODES}", "--metric=eval/reward"
    scores = []
    for name, flags in {"poor": POOR, "defaults": (), "searched": (f"--config={best.config}",)}.items():
        if status := sf_core.main(["sweep", f"--experiment={name}", *common, *evaluation, *flags, "--preset=basic"]):
            raise SystemExit(status)
        last = {row["run"]: row["value"] for row in sf_core.load_curves(folder / name, tags="eval/reward")}
        scores.append(with_standard_error(list(last.values()), 0))
    states = Counter(trial["state"] for trial in best.trials)
    trials = f"{len(best.trials)} ({states['pruned']} pruned)"
    return [f"`{env}`, {frames:,}", *scores, f"{fmean(best.scores):,.0f}", trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=900, help="of each search")
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "search_benchmark")
    arguments, cpus = parser.parse_args(), Cpus.detect().allowed
    with ProcessPoolExecutor(len(cpus)) as pool:
        jobs = [
            pool.submit(measure, env, cpus[index % len(cpus)], arguments.seconds, arguments.train_dir)
            for index, env in enumerate(FRAMES)
        ]
    header = ["Env and steps", "Poor settings", "Basic recipe", "Searched", "The search's own estimate", "Trials"]
    method = f"Each search had {arguments.seconds / 60:g} minutes on one of {describe_machine()}."
    write_section("search", table(header, [job.result() for job in jobs]), method)


if __name__ == "__main__":
    main()
