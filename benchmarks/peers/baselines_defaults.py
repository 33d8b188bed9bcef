"""Train and score Stable-Baselines3's PPO with its own defaults. `suite.py` runs this in its virtual environment.

    python baselines_defaults.py ENV STEPS SEED EPISODES

It has no memory and no action masks. A Dict is flattened for it. So is MiniGrid's image, which is too small for its
convnet.
"""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

sys.path.append(str(Path(__file__).parents[2]))  # Some of the envs are the benchmarks' own.


def make_env(name: str) -> gym.Env:
    env = gym.make(name)
    if name.startswith("minigrid:"):
        env = gym.wrappers.FilterObservation(env, ["image"])
    return gym.wrappers.FlattenObservation(env) if isinstance(env.observation_space, gym.spaces.Dict) else env


def main(name: str, steps: int, seed: int, episodes: int) -> None:
    agent = PPO("MlpPolicy", make_env(name), seed=seed, device="cpu").learn(steps)
    seconds = time.time() - psutil.Process().create_time()
    score, _ = evaluate_policy(agent, make_vec_env(lambda: make_env(name), 25, seed=0), episodes)
    print(json.dumps({"score": float(score), "seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
