"""One SAC run with a tool's own defaults. `sac.py` runs this in that tool's virtual environment.

python sac_contenders.py race TOOL SEED                   # on Pendulum, until the training score is reached
python sac_contenders.py score ENV STEPS SEED EPISODES    # Stable-Baselines3
"""

import importlib
import json
import sys
import tempfile
import time
from statistics import fmean

import psutil

GOAL, WINDOW, MOST_STEPS = -200, 5, 30_000  # the mean of the last WINDOW training episodes
EPISODE_STEPS = 200


def seconds_since_launch() -> float:
    return time.time() - psutil.Process().create_time()


def race(tool: str, seed: int) -> dict[str, float]:
    library, reached = importlib.import_module(tool), {}

    def goes_on(scores: list[float], steps: int) -> bool:
        if not reached and steps >= WINDOW * EPISODE_STEPS and scores and fmean(scores[-WINDOW:]) >= GOAL:
            reached.update(seconds=seconds_since_launch(), steps=steps)
        return not reached

    if tool == "sf_core":

        def follow(run) -> None:
            if not goes_on([run.mean()] if run.mean() else [], run.env_steps):
                run.stop()

        with tempfile.TemporaryDirectory() as folder:
            flags = {"train_dir": folder, "train_for_env_steps": MOST_STEPS, "quiet": True, "stats_avg": WINDOW}
            library.train("Pendulum-v1", algo="SAC", seed=seed, callback=follow, **flags)
    else:
        agent = library.SAC("MlpPolicy", "Pendulum-v1", seed=seed, device="cpu")
        agent.learn(MOST_STEPS, lambda *_: goes_on([each["r"] for each in agent.ep_info_buffer], agent.num_timesteps))
    if not reached:
        sys.exit(f"{tool} did not reach {GOAL} in {MOST_STEPS:,} steps.")
    return reached


def score(env: str, steps: int, seed: int, episodes: int) -> dict[str, float]:
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    agent = SAC("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
    seconds = seconds_since_launch()
    return {"score": float(evaluate_policy(agent, agent.get_env(), episodes)[0]), "seconds": seconds}


if __name__ == "__main__":
    mode, name, *numbers = sys.argv[1:]
    print(json.dumps({"race": race, "score": score}[mode](name, *map(int, numbers))))
