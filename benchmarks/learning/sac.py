"""Score SAC after few steps, time it on Pendulum against two peers, and write the results into the manual.

    python -m benchmarks sac --baselines PYTHON

PYTHON is that of a virtual environment with stable-baselines3, sbx-rl and mujoco. Keep the machine otherwise idle. Each
result is kept in --train_dir, so the script can be stopped and started again, or run on a few --only rows at a time.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from statistics import median

import gymnasium as gym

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
    write_section,
)

# Steps, and the published score after as many: RL Zoo's SAC (at twice the steps), then CrossQ. CrossQ's are the
# medians of ten seeds on the -v4 envs, in results/baseline/crossq.csv of DAVIAN-Robotics/SimbaV2.
TASKS = {
    "Pendulum-v1": (10_000, "-157 (SAC, at 20,000)"),
    "HalfCheetah-v5": (100_000, "8,355"),
    "Hopper-v5": (100_000, "3,169"),
    "Walker2d-v5": (100_000, "4,726"),
}
BESIDE_BASELINES = "HalfCheetah-v5"
TOOLS = {"sf_core": "sample-forge", "sbx": "SBX", "stable_baselines3": "Stable-Baselines3"}
EPISODES = 20
SLOW_STEP_SECONDS, SLOW_STEPS = 0.02, 1600


def score_ours(env: str, seed: int, run_dir: Path) -> dict[str, float]:
    seconds = train_afresh(run_dir, env, TASKS[env][0], seed, "--algo=SAC")
    return {"score": sf_core.evaluate(run_dir, EPISODES, seed=0, deterministic=True).mean, "seconds": seconds}


class SlowCheetah(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("HalfCheetah-v5"))

    def step(self, action):
        time.sleep(SLOW_STEP_SECONDS)
        return super().step(action)


def time_slow_simulator(seed: int, run_dir: Path) -> dict[str, float]:
    """Seconds for as many steps of the env alone, and of training with every update from the first step on."""
    env, began = SlowCheetah(), time.monotonic()
    env.reset(seed=seed)
    for _ in range(SLOW_STEPS):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    alone = time.monotonic() - began
    place = {"train_dir": run_dir.parent, "experiment": run_dir.name, "restart_behavior": "overwrite", "quiet": True}
    flags = {"algo": "SAC", "seed": seed, "train_for_env_steps": SLOW_STEPS, "critic_warmup_env_steps": 0}
    result = sf_core.train(SlowCheetah, **flags, **place)
    return {"alone": alone, "training": result.env_steps / result.fps}


def contend(python: str, *arguments: object) -> dict[str, float]:
    return script_result(python, "sac_contenders.py", *arguments)


def cell(folder: Path, figure: str, unit: str = "") -> str:
    if not (results := kept_results(folder)):
        return NOT_RUN
    each = ", ".join(f"{result[figure]:,.0f}" for result in results)
    return f"{median(result[figure] for result in results):,.0f}{unit}" + f" ({each})" * (len(results) > 1)


def write_tables(train_dir: Path) -> None:
    rows = []
    for env, (steps, published) in TASKS.items():
        ours, peer = train_dir / env, train_dir / f"{env}-baselines"
        beside = f"{cell(peer, 'score')} in {cell(peer, 'seconds', ' s')}" if kept_results(peer) else NOT_RUN
        rows.append([f"`{env}`", f"{steps:,}", cell(ours, "score"), cell(ours, "seconds"), published, beside])
    header = ["Env", "Steps", "Score", "Seconds", "Published", "Stable-Baselines3's SAC"]
    update_table("sac_scores", header, rows, f"On {describe_machine()}.")
    races = {name: train_dir / f"race-{tool}" for tool, name in TOOLS.items()}
    rows = [[name, cell(folder, "seconds"), cell(folder, "steps")] for name, folder in races.items()]
    update_table("sac_race", ["Tool", "Seconds", "Steps"], rows, f"On {describe_machine()}.")
    if results := kept_results(train_dir / "slow"):
        alone, training = (median(result[name] for result in results) for name in ("alone", "training"))
        write_section(
            "sac_slow",
            f"With a pause of {1000 * SLOW_STEP_SECONDS:.0f} ms in each step of HalfCheetah, {SLOW_STEPS:,} steps take "
            f"{alone:.1f} s in the env alone and {training:.1f} s in training, not counting its start.",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "sac")
    parser.add_argument("--baselines", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--only", nargs="*", help="ids of envs, HalfCheetah-v5-baselines, race-TOOL or slow")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for seed in range(1, arguments.seeds + 1):
        runs = {env: functools.partial(score_ours, env, seed, arguments.train_dir / env / str(seed)) for env in TASKS}
        for tool in TOOLS:
            python = sys.executable if tool == "sf_core" else arguments.baselines
            runs[f"race-{tool}"] = functools.partial(contend, python, "race", tool, seed)
        runs["slow"] = functools.partial(time_slow_simulator, seed, arguments.train_dir / "slow" / str(seed))
        peer = "score", BESIDE_BASELINES, TASKS[BESIDE_BASELINES][0], seed, EPISODES
        runs[f"{BESIDE_BASELINES}-baselines"] = functools.partial(contend, arguments.baselines, *peer)
        for name in arguments.only or runs:
            remembered(arguments.train_dir / name / f"{seed}.json", runs[name])
    write_tables(arguments.train_dir)


if __name__ == "__main__":
    main()
