"""Train --preset=fast on doom_deadly_corridor with shaping and a curriculum, and without, and score it at skill 5.

    python -m benchmarks doom_corridor

It takes about 40 minutes.
"""

import argparse
import statistics
import time
from pathlib import Path

import sf_core
from benchmarks.reporting import ROOT, table, write_section

FRAMES = 3_000_000
EPISODES = 200
SHAPING = {"DAMAGECOUNT": 0.1, "HEALTH": 0.02, "POSITION_X": -0.009}


def raise_the_skill(run: sf_core.TrainingRun) -> None:
    run.call_envs("set_doom_skill", 1 if run.env_steps < 500_000 else 3 if run.env_steps < 1_000_000 else 5)


BOTH = "Shaping and the curriculum"
RECIPES: dict[str, dict] = {
    BOTH: {"reward_shaping": SHAPING, "callback": raise_the_skill},
    "Shaping alone": {"reward_shaping": SHAPING},
    "Neither": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "doom_corridor")
    arguments = parser.parse_args()

    rows = []
    minutes: dict[str, list[float]] = {name: [] for name in RECIPES}
    for name, recipe in RECIPES.items():
        scores = []
        for seed in arguments.seeds:
            place = {"train_dir": arguments.train_dir, "experiment": f"{name}/{seed}", "restart_behavior": "overwrite"}
            flags = {"preset": "fast", "seed": seed, "train_for_env_steps": FRAMES, "device": "cpu", "quiet": True}
            began = time.monotonic()
            run_dir = sf_core.train("doom_deadly_corridor", **recipe, **flags, **place).run_dir
            minutes[name].append((time.monotonic() - began) / 60)
            scores.append(sf_core.evaluate(run_dir, EPISODES, seed=0))
            print(f"{name}, seed {seed}: {scores[-1].success_rate:.0%}", flush=True)
        rates = ", ".join(f"{score.success_rate:.0%}" for score in scores)
        objective = statistics.fmean(episode["true_objective"] for score in scores for episode in score.episodes)
        rows.append([name, rates, f"{objective:.1f}"])

    took = f"A run with both took at most {max(minutes[BOTH]):.1f} minutes, start-up and its own scoring included."
    header = ["Training", "Episodes that reach the vest, by seed", "Mean true objective"]
    write_section("doom_corridor", table(header, rows), took)


if __name__ == "__main__":
    main()
