"""Train an agent, clone it, and train on from the clone. Write the three scores into the manual.

    python -m benchmarks cloning

Each result is kept in --train_dir, so the script can be stopped and started again, or run on one of its --envs.
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import sf_core
from benchmarks.reporting import NOT_RUN, ROOT, kept_results, remembered, run_command, update_table


class Task(NamedTuple):
    frames: int  # of the agent's training
    steps: int  # of its demonstrations
    flags: tuple[str, ...] = ()


TASKS = {"Hopper-v5": Task(1_000_000, 30_000), "doom_defend_the_center": Task(600_000, 15_000, ("--preset=fast",))}
FINE_TUNING_SHARE = 0.45  # of the agent's frames
EPISODES = 30


def measure(env: str, seed: int, folder: Path) -> dict[str, float]:
    task, (agent, clone, tuned, data) = TASKS[env], (folder / name for name in ("agent", "clone", "tuned", "data"))
    new, afresh = (f"--env={env}", f"--seed={seed}", *task.flags), "--restart_behavior=overwrite"
    run_command("train", agent, *new, f"--train_for_env_steps={task.frames}")
    if not data.exists():
        run_command("collect", agent, f"--save_to={data}", f"--steps={task.steps}", f"--seed={seed}")
    run_command("clone", clone, *new, f"--demonstrations={data}", afresh)
    budget = f"--train_for_env_steps={FINE_TUNING_SHARE * task.frames:.0f}"
    run_command("train", tuned, f"--warm_start={clone}", f"--seed={seed}", budget, afresh)
    return {
        run.name: sf_core.evaluate(run, EPISODES, seed=0, deterministic=False).mean for run in (agent, clone, tuned)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "cloning")
    parser.add_argument("--envs", nargs="*", default=TASKS, choices=TASKS)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for seed in range(1, arguments.seeds + 1):
        for env in arguments.envs:
            folder = arguments.train_dir / env / str(seed)
            remembered(folder.with_suffix(".json"), functools.partial(measure, env, seed, folder))
    rows = []
    for env, task in TASKS.items():
        results = kept_results(arguments.train_dir / env)
        scores = [
            ", ".join(f"{each[name]:,.1f}" for each in results) or NOT_RUN for name in ("agent", "clone", "tuned")
        ]
        rows.append([f"`{' '.join([env, *task.flags])}`", f"{task.frames:,}", f"{task.steps:,}", *scores])
    header = ["Env", "The agent's frames", "Steps recorded", "The agent", "Its clone", "PPO from the clone"]
    update_table("cloning", header, rows)


if __name__ == "__main__":
    main()
