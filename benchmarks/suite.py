"""Train five seeds on each of Gymnasium's small envs, with the defaults and with one recipe, and count the solved ones.

    python benchmarks/suite.py

It needs gymnasium[box2d]. A run that is finished in --train_dir is only scored.
"""

import argparse
from pathlib import Path
from statistics import median

from reporting import ROOT, describe_machine, table, write_section

import sf_core

# Steps, and the score that counts as solved.
ENVS = {
    "CartPole-v1": (50_000, 495),
    "Acrobot-v1": (200_000, -80),
    "Pendulum-v1": (100_000, -175),
    "MountainCar-v0": (500_000, -115),
    "MountainCarContinuous-v0": (200_000, 88),
    "LunarLander-v3": (500_000, 240),
}
RECIPES = {"Defaults": None, "Recipe": ROOT / "docs" / "small_envs.toml"}
SEEDS, EPISODES = range(1, 6), 100


def train_and_score(env: str, seed: int, config: Path | None, run_dir: Path) -> float:
    sf_core.train(env, seed=seed, config=config, train_for_env_steps=ENVS[env][0], experiment_dir=run_dir, quiet=True)
    return sf_core.evaluate(run_dir, EPISODES, seed=0, deterministic=True, num_envs_per_worker=50).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "suite")
    arguments, rows = parser.parse_args(), []
    for env, (steps, solved) in ENVS.items():
        rows.append(row := [f"`{env}`", f"{steps:,}", solved])
        for name, config in RECIPES.items():
            folder = arguments.train_dir / env / name
            scores = [train_and_score(env, seed, config, folder / str(seed)) for seed in SEEDS]
            print(env, name, *(f"{score:.1f}" for score in scores), flush=True)
            seconds = {each["run"]: each["value"] for each in sf_core.load_curves(folder, tags="perf/seconds")}
            passed = sum(score >= solved for score in scores)
            row.append(f"{passed} of {len(scores)}: {round(median(scores))} in {median(seconds.values()):.0f} s")
    write_section("suite", table(["Env", "Steps", "Solved at", *RECIPES], rows), f"On {describe_machine()}.")


if __name__ == "__main__":
    main()
