"""Time one of Stable-Baselines3's calls at a size, for `benchmarks features`. It runs in its virtual environment.

The result is the best of up to four runs, with a single thread and with PyTorch's default number in turn.
"""

import gc
import json
import sys
import timeit
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "features"))

import envs  # noqa: F401  (it registers Sensors-v0)
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

POLE = "CartPole-v1"
CALLS = 200


def like_our_default(env: str) -> PPO:
    return PPO("MlpPolicy", make_vec_env(env, 16, seed=1), n_steps=128, batch_size=256, seed=1)


def act_on_keys(keys: int):
    agent = PPO("MultiInputPolicy", env := gym.make("Sensors-v0", keys=keys))
    obs, _ = env.reset(seed=0)
    return lambda: agent.predict(obs), CALLS


def act_on_batch(rows: int):
    agent = PPO("MlpPolicy", POLE)
    obs = np.random.default_rng(0).standard_normal((rows, 4), np.float32).squeeze()
    return lambda: agent.predict(obs), CALLS


def collect(keys: int):
    agent = PPO("MultiInputPolicy", playing := make_vec_env(lambda: gym.make("Sensors-v0", keys=keys), 8))

    def play() -> None:
        obs = playing.reset()
        steps = []
        for _ in range(20_480 // 8):
            actions, _ = agent.predict(obs)
            steps.append((obs, actions, *(result := playing.step(actions))))
            obs = result[0]

    return play, 1


def evaluate_pole(episodes: int):
    """Its agent must balance as long as ours does, for the same number of steps."""
    if not Path("balancing.zip").exists():
        like_our_default(POLE).learn(80_000).save("balancing")

    def play() -> None:
        score, _ = evaluate_policy(PPO.load("balancing"), make_vec_env(POLE, 4, seed=0), episodes)
        assert score > 475, score

    return play, 1


def evaluate_sensors(episodes: int):
    def make() -> gym.Env:
        return gym.make("Sensors-v0", keys=5)

    PPO("MultiInputPolicy", make()).save("sensors")
    return lambda: evaluate_policy(PPO.load("sensors"), make_vec_env(make, 4), episodes, deterministic=False), 1


def train(steps: int):
    return lambda: like_our_default(POLE).learn(steps), 1


if __name__ == "__main__":
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    call, count = globals()[sys.argv[1]](int(sys.argv[2]))
    call()
    times = []
    for threads in (1, usual_threads) * 2:
        if len(times) >= 2 and sum(times) * count > 2:
            break
        torch.set_num_threads(threads)
        times.append(timeit.timeit(call, gc.enable, number=count) / count)
    print(json.dumps({"seconds": min(times)}))
