"""Time the default settings to a good score on Gymnasium's small envs, and write the table into the docs.

    python benchmarks/classic_control.py

Keep the machine otherwise idle.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sf_core

TARGETS = {"CartPole-v1": 475, "Pendulum-v1": -200, "Acrobot-v1": -100}
SEEDS = (1, 2, 3)
GIVE_UP_SECONDS = 180


def train_to_target(env: str, seed: str, train_dir: str) -> None:
    def stop_at_target(run) -> None:
        if run.mean() is not None and run.mean() >= TARGETS[env]:
            run.stop()

    sf_core.train(env, seed=seed, train_dir=train_dir, callback=stop_at_target, train_for_seconds=GIVE_UP_SECONDS)


def main() -> None:
    from reporting import describe_machine, evaluate, reward_curve, table, write_section

    rows = []
    for env, target in TARGETS.items():
        results = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as train_dir:
                began = time.monotonic()  # a process of its own, so that imports and start-up count
                subprocess.run([sys.executable, __file__, env, str(seed), train_dir], check=True, capture_output=True)
                seconds, run_dir = time.monotonic() - began, Path(train_dir, "default_experiment")
                shown = f"{seconds:.0f}" if seconds < GIVE_UP_SECONDS else "never"
                frames, rewards = reward_curve(run_dir)[-1].env_steps, evaluate(run_dir, 100)
            results.append((shown, f"{frames / 1000:.0f}k", f"{sum(rewards) / len(rewards):.0f}"))
            print(env, seed, *results[-1], flush=True)
        rows.append([f"`{env}`", target, *(" / ".join(column) for column in zip(*results, strict=True))])
    header = ["Env", "Stops at a reward of", "Seconds, launch to exit", "Frames", "Then, over 100 `eval` episodes"]
    write_section("classic_control", table(header, rows), f"On {describe_machine()}.")


if __name__ == "__main__":
    train_to_target(*sys.argv[1:]) if sys.argv[1:] else main()
