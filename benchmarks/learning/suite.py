"""Train on small envs from real packages with no flags but the budget, and write the scores into the manual.

    python -m benchmarks suite --baselines PYTHON

It needs gymnasium[box2d], gymnasium-robotics, minigrid, mujoco and popgym. PYTHON is that of a virtual environment
with those and stable-baselines3. Keep the machine otherwise idle. Each result is kept in --train_dir, so the script
can be stopped and started again, or run on a few --envs at a time. A cell with no result there stays as it is, if it
is from the same kind of machine.
"""

import argparse
import functools
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import sf_core
from benchmarks.reporting import (
    NOT_RUN,
    ROOT,
    describe_machine,
    kept_results,
    remembered,
    script_result,
    train_afresh,
    update_table,
)
from sf_core.results import score_text


class Task(NamedTuple):
    env: str
    steps: int
    solved: float  # the mean reward that counts as solved
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.env.rpartition(":")[2]


MEMORY = ("--use_rnn",)
SUITE = [
    Task("CartPole-v1", 50_000, 495),
    Task("Acrobot-v1", 200_000, -80),
    Task("Pendulum-v1", 100_000, -175),
    Task("MountainCar-v0", 500_000, -115),
    Task("MountainCarContinuous-v0", 200_000, 88),
    Task("LunarLander-v3", 500_000, 240),
    Task("BipedalWalker-v3", 3_000_000, 250),
    Task("Swimmer-v5", 1_000_000, 280),
    Task("minigrid:MiniGrid-DoorKey-8x8-v0", 1_000_000, 0.9),
    Task("minigrid:MiniGrid-MemoryS7-v0", 1_000_000, 0.9, MEMORY),
    Task("Taxi-v4", 1_000_000, 7),
    Task("popgym:popgym-RepeatPreviousEasy-v0", 2_000_000, 0.95, MEMORY),
    Task("gymnasium_robotics:PointMaze_UMaze-v3", 300_000, 200),
    Task("benchmarks.learning.other_units:TinyRewardPendulum-v1", 100_000, -175e-6),
    Task("benchmarks.learning.other_units:HugeObservationCartPole-v1", 50_000, 495),
]
# No setting was chosen on these. Keep it so.
HELD_OUT = [
    Task("LunarLanderContinuous-v3", 300_000, 200),
    Task("FrozenLake8x8-v1", 300_000, 0.85),
    Task("minigrid:MiniGrid-Unlock-v0", 200_000, 0.9),
    Task("popgym:popgym-PositionOnlyCartPoleEasy-v0", 200_000, 0.95, MEMORY),
]
DEFAULTS, BASIC, BASELINES = "The defaults", "`--preset=basic`", "Stable-Baselines3"
FOLDERS = {DEFAULTS: "defaults", BASIC: "basic", BASELINES: "baselines"}
EPISODES = 100
DIAGNOSES = ("No episode has ended", "No reward has been found", "The score has not risen")


def train_ours(task: Task, seed: int, run_dir: Path, *flags: str) -> dict[str, float]:
    seconds = train_afresh(run_dir, task.env, task.steps, seed, *flags, *task.flags)
    score = sf_core.evaluate(run_dir, EPISODES, seed=0, deterministic=True, env=task.env, num_envs_per_worker=25)
    diagnoses = sum(map((run_dir / "sf_log.txt").read_text().count, DIAGNOSES))
    return {"score": score.mean, "seconds": seconds, "diagnoses": diagnoses}


def train_baselines(task: Task, seed: int, python: str) -> dict[str, float]:
    return script_result(python, "baselines_defaults.py", task.env, task.steps, seed, EPISODES)


def cell(task: Task, folder: Path) -> str:
    if not (results := kept_results(folder)):
        return NOT_RUN
    passed = [result for result in results if result["score"] >= task.solved]
    warned = sum(bool(result.get("diagnoses")) for result in passed)
    score, seconds = (median(result[name] for result in results) for name in ("score", "seconds"))
    figures = f"{score_text(score, 2 if abs(task.solved) < 10 else 0)} in {seconds:.0f} s"
    return f"{len(passed)} of {len(results)}: {figures}" + f", {warned} warned" * bool(warned)


def write_table(section: str, tasks: list[Task], tools: list[str], train_dir: Path) -> None:
    rows = [
        [f"`{task.name}`" + ", with `--use_rnn`" * bool(task.flags), f"{task.steps:,}", task.solved]
        + [cell(task, train_dir / task.name / FOLDERS[tool]) for tool in tools]
        for task in tasks
    ]
    update_table(section, ["Env", "Steps", "Solved at", *tools], rows, f"On {describe_machine()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "suite")
    parser.add_argument("--baselines", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--envs", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--tools", nargs="*", default=FOLDERS.values(), choices=FOLDERS.values())
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    tables = {"suite": (SUITE, [DEFAULTS, BASELINES]), "held_out": (HELD_OUT, [DEFAULTS, BASIC])}
    runs = [(task, tool) for tasks, tools in tables.values() for task in tasks for tool in tools]
    for seed in range(1, arguments.seeds + 1):
        for task, tool in runs:
            run_dir = arguments.train_dir / task.name / FOLDERS[tool] / str(seed)
            ours = functools.partial(train_ours, task, seed, run_dir, *["--preset=basic"] * (tool == BASIC))
            theirs = functools.partial(train_baselines, task, seed, arguments.baselines)
            if FOLDERS[tool] in arguments.tools and any(part in task.name for part in arguments.envs):
                remembered(run_dir.with_suffix(".json"), theirs if tool == BASELINES else ours)
    for section, (tasks, tools) in tables.items():
        write_table(section, tasks, tools, arguments.train_dir)


if __name__ == "__main__":
    main()
